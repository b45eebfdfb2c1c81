package main

import "github.com/xdplb/xdplb/bench/report"

const (
	plainPath       report.Measure = "TCP, first choice"
	burstPath       report.Measure = "TCP, in a burst"
	tunnelBurstPath report.Measure = "TCP, wrapped and unwrapped in a burst"
	hintedPath      report.Measure = "TCP, off its first choice"
	tunnelPath      report.Measure = "TCP, wrapped and unwrapped"
	udpPath         report.Measure = "UDP"
	steeredPath     report.Measure = "a target port"
	translatedPath  report.Measure = "a target port that netfilter translates"
)

// wholePaths has every program that a client's packet meets on its way to a socket.
var wholePaths = []struct {
	measure report.Measure
	who     report.Contender
	legs    []report.Measure
}{
	{plainPath, xdplb, []report.Measure{oneFlow, ownerLookup, behindXDP}},
	{hintedPath, xdplb, []report.Measure{hintedFlow, ownerLookup, behindXDP}},
	{tunnelPath, xdplb, []report.Measure{wrappedFlow, unwrapping, behindXDP}},
	{burstPath, xdplb, []report.Measure{oneFlow, ownerBurst, behindXDP}},
	{tunnelBurstPath, xdplb, []report.Measure{wrappedFlow, unwrappingBurst, behindXDP}},
	{udpPath, xdplb, []report.Measure{udpFlow, udpOwner, udpBehindXDP}},
	{steeredPath, xdplb, []report.Measure{oneFlow, steeredOwner, steeredBehindXDP}},
	{translatedPath, xdplb, []report.Measure{oneFlow, translatedOwner, translatedBehindXDP}},

	{plainPath, katran, []report.Measure{oneFlow}},
	{tunnelPath, katran, []report.Measure{oneFlow, unwrapping}},
	{burstPath, katran, []report.Measure{oneFlow}},
	{tunnelBurstPath, katran, []report.Measure{oneFlow, unwrapping}},
}
