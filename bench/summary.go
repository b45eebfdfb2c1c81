package main

import (
	"strings"

	"github.com/xdplb/xdplb/bench/report"
	"github.com/xdplb/xdplb/internal/kubeadmbench"
)

// summary is the table that the page opens with.
func summary(results report.Results) string {
	figure := func(measure report.Measure, who report.Contender, unit string) string {
		if found, measured := results.Find(measure, who); measured {
			return report.Number(found.Median) + unit
		}
		return report.NotMeasured
	}
	beside := func(peers ...string) string { return strings.Join(peers, "; ") }
	return report.Grid([]string{"", "xdplb", "beside it"}, [][]string{
		{"new connections fail after the holder's power cut, for", figure(outage, xdplb, " ms"), beside(
			"keepalived "+figure(outage, pairGuide, " ms")+", or "+figure(outage, pairFastest, " ms")+" at its fastest",
			"kube-vip "+figure(kubeadmbench.Outage, kubeadmbench.KubeVIP, " ms"))},
		{"connections to healthy masters that are lost", figure(bystandersLost, xdplb, "%"), "keepalived " + figure(bystandersLost, pairGuide, "%")},
		{"a packet costs the holder", figure(oneFlow, xdplb, " ns"), "Katran " + figure(oneFlow, katran, " ns")},
		{"and all machines together", figure(plainPath, xdplb, " ns") + ", or " + figure(burstPath, xdplb, " ns") + " in a burst", "Katran " + figure(plainPath, katran, " ns")},
		{"a download's speed, as a share of a direct one", figure(bulkShare, xdplb, ""), "HAProxy " + figure(bulkShare, haproxy, "")},
		{"memory", figure(idleRSS, xdplb, " MiB"), beside(
			"keepalived with HAProxy "+figure(idleRSS, pairGuide, " MiB"), "kube-vip "+figure(kubeadmbench.RSS, kubeadmbench.KubeVIP, " MiB"))},
		{"idle CPU, of one core", figure(idleCPU, xdplb, "%") + " on a standby, " + figure(mostIdleCPU, xdplb, "%") + " on the holder", beside(
			"keepalived with HAProxy "+figure(idleCPU, pairGuide, "%"), "kube-vip "+figure(kubeadmbench.IdleCPU, kubeadmbench.KubeVIP, "%"))},
	})
}
