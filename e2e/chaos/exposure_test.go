package chaos

import (
	"fmt"
	"strings"
	"time"

	"github.com/xdplb/xdplb/lab/workload"
)

const earlyAge = 3 * time.Second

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
		c.load = report
		for _, attempt := range report.Attempts {
			e.attempts.count(c.excuseLostSYN(attempt))
		}
		for _, session := range report.Sessions {
			e.sessions.count(c.excuseEarlyBreak(session))
		}
		for _, flow := range report.Flows {
			for _, d := range flow.Datagrams {
				e.datagrams.count(c.excuseLostDatagram(d.SentAt))
			}
		}
	}
	return e
}

// excuseEarlyBreak supposes a reset soon after a session was opened. Most never get old where the holder serves them all.
func (c checker) excuseEarlyBreak(s workload.Session) excuse {
	s.BrokeAt, s.Stalls = s.OpenedAt.Add(earlyAge), nil
	s.Outcome, s.Twin.Outcome = workload.Outcome{Failure: workload.Reset}, workload.Outcome{}
	return c.excuseEnd(s)
}

func (e exposure) enough() bool {
	return e.attempts.enough() && e.sessions.enough() && e.datagrams.enough()
}

func (e exposure) String() string {
	lines := []string{
		fmt.Sprintf("%d\tnew connections, %d of them when no loss would have been excused", e.attempts.all, e.attempts.exposed),
		fmt.Sprintf("%d\tlong-lived connections, %d of them with no excuse for a reset after %v", e.sessions.all, e.sessions.exposed, earlyAge),
	}
	if e.datagrams.all > 0 {
		lines = append(lines, fmt.Sprintf("%d\tdatagrams, %d of them when no loss would have been excused", e.datagrams.all, e.datagrams.exposed))
	}
	return strings.Join(lines, "\n")
}
