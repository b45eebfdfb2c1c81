package chaos

import "fmt"

// notices counts the clients whose master lost power, and those that were told after more than resetTime, or never.
type notices struct{ all, late, held int }

func tallyNotices(findings []finding) (n notices) {
	for _, f := range findings {
		if f.mishap == learnt || f.mishap == learntLate {
			n.all++
			if f.excuse == excuseInTime || f.excuse == unexcused {
				n.held++
			}
		}
		if f.mishap == learntLate {
			n.late++
		}
	}
	return n
}

func (n notices) lateShare() float64 { return float64(n.late) / float64(max(n.all, 1)) }

func (n notices) String() string {
	return fmt.Sprintf("%d of %d clients (%.1f%%) were told of their master's power cut late, or never; %d had a deadline", n.late, n.all, 100*n.lateShare(), n.held)
}
