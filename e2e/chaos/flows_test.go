package chaos

import (
	"cmp"
	"slices"
	"time"

	"github.com/xdplb/xdplb/lab/workload"
)

// checkFlow finds the datagrams that were lost, and those that went to another backend than the one before.
func (c checker) checkFlow(flow workload.Flow) (findings []finding) {
	var (
		last workload.Datagram
		// visited are those that may remember it. A reply may be all that was lost.
		visited group
	)
	for _, d := range flow.Datagrams {
		found := finding{at: d.SentAt, connection: flow}
		switch {
		case d.Backend == "":
			found.mishap, found.excuse = lostDatagram, c.excuseLostDatagram(d.SentAt)
			visited |= c.mayHaveSwallowed(d.SentAt)
		case last.Backend != "" && d.Backend != last.Backend:
			between, to := period{last.SentAt, d.SentAt}, memberNamed(d.Backend)
			found.mishap, found.excuse = moved, cmp.Or(c.excuseMove(memberNamed(last.Backend), between), c.excuseArrival(to, visited, between))
		}
		if found.mishap != "" {
			findings = append(findings, found)
		}
		if d.Backend != "" {
			last, visited = d, visited|only(memberNamed(d.Backend))
		}
	}
	return findings
}

func (c checker) excuseLostDatagram(at time.Time) excuse {
	// Its flows go back to it at once, while its kernel is still looking for its neighbours.
	if len(c.of(cablePull, frozenMachine).endingIn(around(at, returnTime, *lateness))) > 0 {
		return excuseOwnerAway
	}
	return cmp.Or(c.excuseLossAt(at), c.excuseRefusal(at))
}

// excuseMove looks for a reason to leave the backend, at some time between its last answer and another's.
func (c checker) excuseMove(from member, between period) excuse {
	if c.unintroduced(between) {
		return excuseUnintroduced
	}
	c.history = c.during(period{between.from.Add(-healingTime), between.to.Add(*lateness)})
	switch {
	case len(c.causing(silent|notServing|obstructed).at(from)) > 0:
		return excuseBackendOut
	case slices.ContainsFunc(c.of(partition), func(i incident) bool { return i.parts(only(from)) }),
		len(c.causing(lossy|misheard)) > 0:
		return excuseBackendUnheard
	default:
		return unexcused
	}
}

// mayHaveSwallowed returns the backends that may have got a datagram, and not answered.
func (c checker) mayHaveSwallowed(sent time.Time) group {
	c.history = c.during(around(sent, 0, *lateness))
	if len(c.causing(lossy)) > 0 {
		return c.backends
	}
	return c.causing(silent|obstructed, killedBackend).victims()
}

// excuseArrival looks for a reason to leave a sound backend for that one.
func (c checker) excuseArrival(to member, visited group, between period) excuse {
	switch {
	case len(c.of(frozenMachine).at(to).endingIn(around(between.to, *lateness, 0))) > 0:
		return excuseOldTable
	// The order in which backends are asked changes with the holder, and with the state of any.
	case visited.has(to) && (c.moved(between) || len(c.during(between.reachingBack(healingTime))) > 0):
		return excuseReturned
	default:
		return unexcused
	}
}
