// Package kubeadmbench names the figures that e2e/kubernetes measures on a real cluster, and that bench publishes.
package kubeadmbench

import "github.com/xdplb/xdplb/bench/report"

// The contenders.
const (
	XDPLB        report.Contender = "xdplb"
	KubeVIP      report.Contender = "kube-vip, defaults"
	KubeVIPQuick report.Contender = "kube-vip, 5/3/1 s"
)

// The measures.
const (
	Outage         report.Measure = "holder's power cut to the last failed connection, ms"
	WatchesOnDead  report.Measure = "watches lost with the dead master, % of all"
	WatchesOnOther report.Measure = "watches broken on healthy masters, % of all"
	RSS            report.Measure = "pod's RSS, MiB"
	IdleCPU        report.Measure = "pod's idle CPU, % of a core"
)

// Table shows them.
var Table = report.Table{
	Heading:    "on a kubeadm cluster",
	Contenders: []report.Contender{XDPLB, KubeVIP, KubeVIPQuick},
	Rows:       []report.Row{{Measure: Outage}, {Measure: WatchesOnDead}, {Measure: WatchesOnOther}, {Measure: RSS}, {Measure: IdleCPU}},
}
