package chaos

import (
	"cmp"
	"time"

	"github.com/xdplb/xdplb/lab/workload"
)

func (c checker) checkSession(s workload.Session) (findings []finding) {
	masters := c.mastersOf(s.Path)
	for i, stall := range s.Stalls {
		var slowest time.Duration
		if i > 0 && stall.From.Sub(s.Stalls[i-1].To) < healingTime {
			slowest = s.Stalls[i-1].To.Sub(s.Stalls[i-1].From)
		}
		findings = append(findings, c.checkStall(s, masters, s.OpenedAt, stall, slowest))
	}
	if s.OK() {
		return findings
	}

	found := finding{mishap: broke, excuse: c.excuseEnd(s), waited: s.Failure == workload.Timeout, at: s.BrokeAt, connection: s}
	if wait, waited := lastWait(s); waited {
		// The manual allows its client to wait so long for the news, and longer while the holder is in doubt.
		if last := &findings[len(findings)-1]; wait.length() < resetTime || c.doubted(wait, incident{}) {
			last.excuse = cmp.Or(last.excuse, found.excuse)
		}
		if found.waited {
			found.at = wait.from
		}
	}
	findings = append(findings, found)

	// Under NAT an idle client behind a stateful firewall, as this one, finds out when it next sends.
	if cuts := c.of(powerCut).among(masters).startingIn(period{s.OpenedAt, s.BrokeAt}); len(cuts) > 0 && (s.Busy || !c.translates()) {
		findings = append(findings, c.checkNotice(s, cuts[0]))
	}
	return findings
}

// excuseEnd covers a session that broke.
func (c checker) excuseEnd(s workload.Session) excuse {
	owner, masters := memberNamed(s.Backend), c.mastersOf(s.Path)
	switch {
	case !s.Twin.OK() && !s.Twin.OpenedAt.IsZero():
		return excuseTwinBroke
	case len(c.of(powerCut, killedBackend).at(owner).startingIn(period{s.DialledAt, cmp.Or(s.Twin.OpenedAt, s.BrokeAt)})) > 0:
		return excuseTwinTooLate
	case len(c.of(powerCut).among(masters&^only(owner)).startingIn(period{s.OpenedAt, s.BrokeAt})) > 0:
		return excuseHolderDied
	// A relic on the new holder hides its reset.
	case s.Failure == workload.Reset || s.Failure == workload.Closed || c.throughHolder() && c.hasRelic(s.Local, s.OpenedAt):
		return c.excuseBreak(masters, s.OpenedAt, period{c.lastSeenToWork(s), s.BrokeAt})
	default:
		return unexcused
	}
}

// lastWait returns the stall that ended with the session, if one did.
func lastWait(s workload.Session) (wait period, waited bool) {
	if last := len(s.Stalls) - 1; last >= 0 && !s.Stalls[last].To.Before(s.BrokeAt.Add(-slack)) {
		return period{s.Stalls[last].From, s.BrokeAt}, true
	}
	return period{}, false
}

// lastSeenToWork is a time at which a session that broke was surely whole.
func (c checker) lastSeenToWork(s workload.Session) time.Time {
	switch wait, waited := lastWait(s); {
	case waited:
		return wait.from.Add(-traffic.PingInterval)
	case !c.throughHolder():
		return s.BrokeAt
	case s.Busy:
		return later(s.OpenedAt, s.BrokeAt.Add(-workload.StallTime))
	default:
		return s.OpenedAt // Idle clients may not be told.
	}
}

// checkNotice judges how soon a client learnt of its master's power cut.
func (c checker) checkNotice(s workload.Session, cut incident) finding {
	deadline, why := c.resetDeadline(s, cut)
	found := finding{mishap: learntLate, excuse: why, at: cut.onset.to.Add(resetTime), connection: s}
	// One whose request got through has nothing to repeat.
	wait, waited := lastWait(s)
	sends := !waited || wait.from.After(cut.onset.to)
	switch {
	// Whatever came between, its own packets must have drawn a reset by the end of the run.
	case s.Failure == workload.Timeout && sends:
		found.mishap, found.excuse = neverLearnt, unexcused
	case why == unexcused && s.BrokeAt.Before(deadline):
		found.mishap, found.excuse = learnt, excuseInTime
	case s.BrokeAt.Before(found.at) && why != unexcused:
		found.mishap = learnt
	}
	return found
}
