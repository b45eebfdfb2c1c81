package chaos

import (
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/xdplb/xdplb/lab/workload"
)

const firstRetransmission = time.Second

// A mishap is something that went wrong for a connection.
type mishap string

const (
	lostSYN      mishap = "new, needed a second SYN"
	failedNew    mishap = "new, failed"
	lostOften    mishap = "new, lost their SYNs more often than the network loses frames"
	broke        mishap = "established, broke"
	stalled      mishap = "established, stalled"
	translated   mishap = "new, its backend did not see the client's address"
	learnt       mishap = "established, learnt of its master's power cut"
	learntLate   mishap = "established, learnt of it late"
	neverLearnt  mishap = "established, never learnt of it"
	lostDatagram mishap = "UDP, lost a datagram"
	moved        mishap = "UDP, went to another backend"
)

// A finding is one mishap, and what the history has to say for it.
type finding struct {
	mishap mishap
	excuse excuse
	at     time.Time
	vip    netip.Addr
	client netip.AddrPort
	// waited says that the client was left waiting, rather than told anything.
	waited     bool
	began      time.Time
	connection fmt.Stringer
}

// A checker judges connections by what was done to a layout, and never by what its agents believed.
type checker struct {
	history
	layout
	twins *twins
	// owners has the member for each of the members' own addresses.
	owners map[netip.Addr]member
	// load is that of the VIP that is being judged.
	load record
}

// judge stops the load, and holds its records against what happened.
func (r *rig) judge(happened history) verdict {
	r.t.Helper()
	reports, twins := r.stop()
	c := checker{history: happened, layout: r.layout, twins: twins, owners: map[netip.Addr]member{}}
	for _, m := range r.layout.everyone().members() {
		for _, vip := range r.vips {
			c.owners[r.Nodes[m].AddrLike(vip)] = m
		}
	}
	return verdict{c, reports, c.check(reports), c.exposureOf(reports)}
}

// mastersOf returns those that a connection depends on. Until a backend has answered, that may be anyone.
func (c checker) mastersOf(path workload.Path) group {
	if path.Backend == "" {
		return c.everyone()
	}
	masters := only(memberNamed(path.Backend))
	if holder, translated := c.owners[path.Seen.Addr()]; translated {
		masters |= only(holder)
	}
	return masters
}

// check finds every mishap, in order of time.
func (c checker) check(reports reports) (findings []finding) {
	for vip, report := range reports {
		c.load = report
		note := func(path workload.Path, began time.Time, found ...finding) {
			for _, f := range found {
				f.vip, f.client, f.began = vip, path.Local, began
				if f.excuse == unexcused {
					f.excuse = c.excuseReuse(f)
				}
				findings = append(findings, f)
			}
		}
		for _, attempt := range report.Attempts {
			note(attempt.Path, attempt.Start, c.checkAttempt(attempt)...)
		}
		note(workload.Path{}, time.Time{}, c.checkChance(report.Attempts)...)
		for _, session := range report.Sessions {
			note(session.Path, session.OpenedAt, c.checkSession(session)...)
		}
		for _, flow := range report.Flows {
			note(workload.Path{}, time.Time{}, c.checkFlow(flow)...)
		}
	}
	slices.SortFunc(findings, func(a, b finding) int { return a.at.Compare(b.at) })
	if c.translates() {
		c.excuseCollisions(findings, reports)
	}
	return findings
}

func (c checker) checkAttempt(a workload.Attempt) []finding {
	switch {
	case !a.OK():
		return []finding{c.checkFailure(a)}
	case a.Seen.Addr() != a.Local.Addr() && !c.translates() && c.client != inPod:
		found := finding{mishap: translated, at: a.Start, connection: a}
		if c.port != 0 && c.mastersOf(a.Path) == only(memberNamed(a.Backend)) {
			found.excuse = excuseRelayed
		}
		return []finding{found}
	// A quicker second SYN follows a backend's answer from an old connection on that port.
	case a.RetransmittedSYN && a.Duration >= firstRetransmission:
		return []finding{{mishap: lostSYN, excuse: c.excuseLostSYN(a), at: a.Start, connection: a}}
	case a.Duration >= workload.StallTime:
		return []finding{c.checkStall(a, c.mastersOf(a.Path), a.Start, workload.Stall{From: a.Start, To: a.Start.Add(a.Duration)}, 0)}
	default:
		return nil
	}
}

// checkStall is also given how long the wait before this one took, if that has just ended.
func (c checker) checkStall(connection fmt.Stringer, masters group, opened time.Time, stall workload.Stall, slowest time.Duration) finding {
	// TCP doubles its waits, so the last packet that was lost left at about half time.
	lastLoss := period{stall.From.Add(stall.To.Sub(stall.From) / 3), stall.To}
	// Loss spoils its idea of the round trip: a second there makes one wait three.
	if stall.To.Sub(stall.From) < 3*max(slowest, firstRetransmission)+slack && len(c.causing(lossy).during(around(stall.From, 0, 0))) > 0 {
		lastLoss.from = stall.From
	}
	found := finding{mishap: stalled, waited: true, excuse: excuseOwnerAway, at: lastLoss.from, connection: connection}
	if len(c.of(powerCut).among(masters).startingIn(period{opened, stall.To})) == 0 {
		found.excuse = c.excuseWait(masters, lastLoss)
	}
	if found.excuse == unexcused && c.twins.waitedToo(period{stall.From, stall.To}) && stall.To.Sub(stall.From) < longestFault {
		found.excuse = excuseNetwork
	}
	return found
}

func (c checker) checkFailure(a workload.Attempt) finding {
	life := around(a.Start, 0, a.Duration)
	found := finding{mishap: failedNew, waited: a.Failure == workload.Timeout, at: life.to, connection: a}
	switch a.Failure {
	case workload.Refused:
		found.excuse = c.excuseRefusal(life.to)
		// Its repeated SYNs went where the first did.
		if c.client != outside && len(c.of(killedBackend).startingIn(around(a.Start, slowestCheck+slack, a.Duration))) > 0 {
			found.excuse = excuseUnchecked
		}
	case workload.Reset, workload.Closed:
		switch {
		case slices.ContainsFunc(c.of(powerCut, killedBackend).startingIn(around(a.Start, failoverTime, a.Duration)), c.showsBy(life.to)):
			found.excuse = excuseOwnerDied
		// A kernel drops a handshake whose SYN+ACK it can't repeat.
		case len(c.of(badRoute).startingIn(life)) > 0:
			found.excuse = excuseObstructed
		case len(c.of(cablePull).during(period{a.Start.Add(firstRetransmission), life.to})) > 0 && a.Duration > firstRetransmission:
			found.excuse = excuseOwnerAway
		default:
			found.excuse = c.excuseBreak(c.mastersOf(a.Path), a.Start, life)
		}
	case workload.Unreachable:
		// The client has lost its neighbour, or the router its routes.
		found.excuse = c.excuseLoss(around(life.to, time.Second, 0))
	case workload.Timeout:
		found.at = a.Start
		switch {
		case !a.Local.IsValid():
			found.excuse = excuseRetransmissions(life, c.excuseLoss)
		// TCP takes three times as long as its handshake did to repeat a packet.
		case 4*a.Handshake > a.Duration:
			found.excuse = c.excuseWait(c.everyone(), around(a.Start.Add(a.Handshake), 0, *lateness))
		// It had sent its request, and so was idle.
		case len(c.of(powerCut).startingIn(around(a.Start.Add(a.Handshake), failoverTime, sharingTime+slack))) > 0:
			found.excuse = excuseUnshared
		default:
			found.excuse = excuseRetransmissions(life, func(p period) excuse { return c.excuseWait(c.everyone(), p) })
		}
	default:
	}
	return found
}
