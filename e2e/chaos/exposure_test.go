package chaos

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/xdplb/xdplb/lab/workload"
)

// A share says how many had to work.
type share struct{ exposed, all int }

func (s *share) count(why excuse) {
	s.all++
	if why == unexcused {
		s.exposed++
	}
}

// enough asks for a quarter.
func (s share) enough() bool { return 4*s.exposed >= s.all }

// exposure is how much of the load would have had no excuse for a mishap.
type exposure struct{ attempts, sessions, datagrams share }

func (c checker) exposureOf(reports reports) (e exposure) {
	for _, report := range reports {
		c.entries = report.entries
		for _, attempt := range report.Attempts {
			e.attempts.count(c.excuseLostSYN(attempt))
		}
		for _, session := range report.Sessions {
			e.sessions.count(c.excuseBreakHalfway(session))
		}
		for _, flow := range report.Flows {
			for _, d := range flow.Datagrams {
				e.datagrams.count(c.excuseLostDatagram(d.SentAt))
			}
		}
	}
	return e
}

// excuseBreakHalfway supposes a reset in the middle of a session's life.
func (c checker) excuseBreakHalfway(s workload.Session) excuse {
	s.BrokeAt, s.Stalls = s.OpenedAt.Add(cmp.Or(s.BrokeAt, s.ClosedAt).Sub(s.OpenedAt)/2), nil
	s.Outcome, s.Twin.Outcome = workload.Outcome{Failure: workload.Reset}, workload.Outcome{}
	return c.excuseEnd(s)
}

func (e exposure) enough() bool {
	return e.attempts.enough() && e.sessions.enough() && e.datagrams.enough()
}

func (e exposure) String() string {
	lines := []string{
		fmt.Sprintf("%d\tnew connections, %d of them when no loss would have been excused", e.attempts.all, e.attempts.exposed),
		fmt.Sprintf("%d\tlong-lived connections, %d of them with no excuse for a reset halfway", e.sessions.all, e.sessions.exposed),
	}
	if e.datagrams.all > 0 {
		lines = append(lines, fmt.Sprintf("%d\tdatagrams, %d of them when no loss would have been excused", e.datagrams.all, e.datagrams.exposed))
	}
	return strings.Join(lines, "\n")
}
