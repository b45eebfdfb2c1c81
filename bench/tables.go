package main

import "github.com/xdplb/xdplb/bench/report"

const (
	xdplb       report.Contender = "xdplb"
	xdplbNAT    report.Contender = "xdplb NAT"
	xdplbTunnel report.Contender = "xdplb tunnel"
	xdplbFast   report.Contender = "xdplb at 3 ms"
	katran      report.Contender = "Katran"
	direct      report.Contender = "direct"
	haproxy     report.Contender = "HAProxy"
	nftables    report.Contender = "nftables NAT"
	mirror      report.Contender = "bare XDP_TX"
	pairGuide   report.Contender = "keepalived, guide"
	pairFastest report.Contender = "keepalived, fastest"
)

// flat is how much dearer a larger table may make a packet.
const flat = 1.25

func row(measure report.Measure, targets ...report.Target) report.Row {
	return report.Row{Measure: measure, Targets: targets}
}

// ownRow is a row in which only xdplb has a figure.
func ownRow(measure report.Measure, targets ...report.Target) report.Row {
	return report.Row{Measure: measure, Targets: targets, Only: []report.Contender{xdplb}}
}

func timesKatran(measure report.Measure, times float64) report.Target {
	return report.Faster(xdplb, times, katran, measure)
}

var forwardingTable = report.Table{
	Heading:    "ns a packet, above an empty program",
	Contenders: []report.Contender{xdplb, katran},
	Rows: []report.Row{
		row(oneFlow, timesKatran(oneFlow, 10)),
		row(millionFlows, timesKatran(millionFlows, 30), report.Within(xdplb, flat, oneFlow)),
		row(synFlood, timesKatran(synFlood, 5)),
		row(notForVIP, timesKatran(notForVIP, 8)),
		row(ipv6Flow, report.Within(xdplb, 1.5, oneFlow)),
		ownRow(manyBackends, report.Within(xdplb, flat, millionFlows)),
		ownRow(manyServices, report.Within(xdplb, flat, millionFlows)),
		ownRow(wrappedFlow, timesKatran(oneFlow, 4)),
		ownRow(wrappedMillion, timesKatran(millionFlows, 12)),
		ownRow(natRequest, timesKatran(oneFlow, 2)),
		ownRow(natReply, timesKatran(oneFlow, 2)),
		ownRow(hintedFlow),
		ownRow(udpFlow),
		ownRow(ownSegment),
		ownRow(walkOn),
		ownRow(backendMiss),
		ownRow(ownerLookup),
		ownRow(ownerBurst),
		row(unwrapping),
		ownRow(unwrappingBurst),
		ownRow(udpOwner),
		ownRow(steeredOwner),
		ownRow(translatedOwner),
		ownRow(behindXDP),
		ownRow(udpBehindXDP),
		ownRow(steeredBehindXDP),
		ownRow(translatedBehindXDP),
		row(wrapperCost),
	},
}

var wholePathTable = report.Table{
	Heading:    "ns a packet, on all machines together",
	Contenders: []report.Contender{xdplb, katran},
	Rows: []report.Row{
		row(plainPath, report.Share(xdplb, 0.6, katran)),
		row(burstPath, report.Share(xdplb, 0.6, katran)),
		ownRow(hintedPath, report.Within(xdplb, 1.25, plainPath)),
		row(tunnelPath, report.Share(xdplb, 1, katran)),
		row(tunnelBurstPath, report.Share(xdplb, 1, katran)),
		ownRow(udpPath, report.Within(xdplb, 1.5, plainPath)),
		ownRow(steeredPath, report.Within(xdplb, 1.5, plainPath)),
		ownRow(translatedPath, report.Within(xdplb, 1.5, plainPath)),
	},
}

var liveTable = report.Table{
	Heading:    "live frames on one core",
	Contenders: []report.Contender{xdplb, nftables, mirror},
	Rows:       []report.Row{row(liveRate), row(liveLoss)},
}

var balancers = []report.Contender{xdplb, xdplbTunnel, xdplbNAT, nftables, haproxy}

func ofTheTunnel(target report.Target) report.Target {
	target.Text += " through the tunnel"
	return target
}

var trafficTable = report.Table{
	Heading:    "share of a direct connection",
	Contenders: balancers,
	Rows: []report.Row{
		row(bulkShare, report.AtLeast(xdplb, 0.95)),
		row(uploadShare, ofTheTunnel(report.AtLeast(xdplbTunnel, 0.85))),
		row(requestShare, report.AtLeast(xdplb, 0.85)),
		row(connectionShare, report.AtLeast(xdplb, 0.95)),
	},
}

var latencyTable = report.Table{
	Heading:    "above a direct connection",
	Contenders: balancers,
	Rows:       []report.Row{row(addedP50, report.Below(xdplb, nftables)), row(addedP99, report.Below(xdplb, nftables))},
}

var ratesTable = report.Table{
	Heading:    "as measured",
	Contenders: append([]report.Contender{direct}, balancers...),
	Rows:       []report.Row{row(bulkRate), row(uploadRate), row(requestRate), row(connectionRate), row(roundTrip)},
}

var failoverTable = report.Table{
	Heading:    "after the holder's power cut",
	Contenders: []report.Contender{xdplb, xdplbFast, pairGuide, pairFastest},
	Rows: []report.Row{
		row(outage, report.AtMost(xdplb, 45), report.AtMost(xdplbFast, 10), report.Below(xdplbFast, pairFastest)),
		row(bystandersLost, report.Never(xdplb), report.Never(xdplbFast)),
		row(failedAttempts),
		{Measure: lastReset, Only: []report.Contender{xdplb, xdplbFast}},
	},
}

var withBFD = []report.Contender{frrBFD, birdBFD}

var routedTable = report.Table{
	Heading:    "after a master's power cut; and while idle",
	Contenders: []report.Contender{frrBFD, birdBFD, frrAlone},
	Rows: []report.Row{
		row(outage, report.AtMost(frrBFD, 250), report.AtMost(birdBFD, 250)),
		{Measure: routerNotices, Only: withBFD},
		{Measure: beyondRouter, Targets: []report.Target{report.AtMost(frrBFD, 50), report.AtMost(birdBFD, 50)}, Only: withBFD},
		row(bystandersLost, report.Never(frrBFD), report.Never(birdBFD), report.Never(frrAlone)),
		row(failedAttempts),
		row(lastReset),
		{Measure: idleRSS, Targets: []report.Target{report.AtMost(frrBFD, 25)}, Only: []report.Contender{frrBFD}},
		{Measure: idleCPU, Only: []report.Contender{frrBFD}},
	},
}

var footprintTable = report.Table{
	Heading:    "each of 3 masters",
	Contenders: []report.Contender{xdplb, pairGuide},
	Rows: []report.Row{
		row(idleRSS, report.AtMost(xdplb, 25)),
		row(idleCPU, report.Below(xdplb, pairGuide)),
		row(meanIdleCPU, report.Below(xdplb, pairGuide)),
		row(mostIdleCPU),
	},
}

var startTable = report.Table{
	Heading:    "12 agents started at once",
	Contenders: []report.Contender{idleMachine, busyMachine},
	Rows:       []report.Row{row(allReady, report.AtMost(idleMachine, 3), report.AtMost(busyMachine, 3)), row(startCPU)},
}

var sharesTable = report.Table{
	Heading:    "over clusters of consecutive addresses",
	Contenders: []report.Contender{xdplb},
	Rows:       []report.Row{row(shareDeviation), row(slotsDisturbed, report.Never(xdplb))},
}

// scaleTable judges growth between the two larger sizes, where fixed costs hide less of it.
func scaleTable(sizes []size, extent func(size) int) report.Table {
	middle, largest := sizes[1], sizes[2]
	linear := report.Linear(middle.name, largest.name, float64(extent(largest))/float64(extent(middle)))
	prompt := report.AtMost(largest.name, 10)
	return report.Table{
		Contenders: []report.Contender{sizes[0].name, middle.name, largest.name},
		Rows: []report.Row{
			row(scaleRSS, linear), row(scaleCPU, linear),
			row(ownTables, prompt), row(peerTables, prompt), row(newRows, prompt),
		},
	}
}
