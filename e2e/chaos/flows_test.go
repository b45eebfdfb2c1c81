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
			visited |= c.of(badRoute).during(around(d.SentAt, 0, *lateness)).victims()
		case last.Backend != "" && d.Backend != last.Backend:
			found.mishap, found.excuse = moved, c.excuseMove(memberNamed(last.Backend), period{last.SentAt, d.SentAt})
			if found.excuse == unexcused && len(c.of(frozenMachine).at(memberNamed(d.Backend)).endingIn(around(d.SentAt, *lateness, 0))) > 0 {
				found.excuse = excuseOldTable
			}
			// The order in which backends are asked changes with the state of any.
			if found.excuse == unexcused && visited.has(memberNamed(d.Backend)) && len(c.during(period{last.SentAt.Add(-healingTime), d.SentAt})) > 0 {
				found.excuse = excuseReturned
			}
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
