package chaos

import (
	"math"
	"net/netip"
	"slices"
	"time"

	"github.com/xdplb/xdplb/lab/workload"
)

// hasRelic reports whether an earlier connection from the port may have ended unknown to its master.
func (c checker) hasRelic(client netip.AddrPort, before time.Time) bool {
	isRelic := func(path workload.Path, outcome workload.Outcome, end time.Time) bool {
		// The holder resets a FIN too.
		return path.Local == client && end.Before(before) && outcome.Failure != workload.Refused &&
			(!outcome.OK() || c.excuseBreak(c.mastersOf(path), end, around(end, 0, goneAfter)) != unexcused)
	}
	return client.IsValid() &&
		(slices.ContainsFunc(c.load.Attempts, func(a workload.Attempt) bool { return isRelic(a.Path, a.Outcome, a.Start.Add(a.Duration)) }) ||
			slices.ContainsFunc(c.load.Sessions, func(s workload.Session) bool { return isRelic(s.Path, s.Outcome, s.ClosedAt) }))
}

// excuseReuse covers a connection that had to clear a relic first, as plain TCP has to. One on the holder also takes
// the place of the reset for a dead master's client, and the last release lets any swallow a connection.
func (c checker) excuseReuse(f finding) excuse {
	relevant := f.mishap == lostSYN || f.mishap == learntLate || f.mishap == neverLearnt || f.waited && c.released != 0
	if relevant && c.hasRelic(f.client, f.began) {
		return excuseReusedPort
	}
	return unexcused
}

// natPorts is how many NAT picks from.
const natPorts = 36_280

// expectedCollisions is how many of the SYNs should meet the socket of a connection which its holder had lost.
func (c checker) expectedCollisions(report workload.Report) (expected float64) {
	for _, lost := range report.Sessions.Broken() {
		lasts := report.Attempts.Since(lost.BrokeAt)
		if cuts := c.of(powerCut).at(memberNamed(lost.Backend)).startingIn(period{lost.OpenedAt, time.Now()}); len(cuts) > 0 {
			lasts = lasts.Between(lost.BrokeAt, cuts[0].onset.to)
		}
		for _, a := range lasts {
			if a.Backend == lost.Backend && a.Seen.Addr() == lost.Seen.Addr() {
				expected += 1.0 / natPorts
			}
		}
	}
	return expected
}

// excuseCollisions covers as many lost SYNs as chance allows. NAT picks ports at random, so nothing says which met a socket.
func (c checker) excuseCollisions(findings []finding, reports reports) {
	var expected float64
	for _, report := range reports {
		expected += c.expectedCollisions(report.Report)
	}
	allowance := mostByChance(expected)
	for i, f := range findings {
		if allowance > 0 && f.mishap == lostSYN && f.excuse == unexcused {
			findings[i].excuse = excuseNATPort
			allowance--
		}
	}
}

// mostByChance is four standard deviations above the expected count.
func mostByChance(expected float64) int { return int(math.Ceil(expected + 4*math.Sqrt(expected))) }
