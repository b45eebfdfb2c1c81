package signs

import (
	"time"

	"github.com/xdplb/xdplb/loader/table"
)

// nobody is a MAC that no machine has: locally administered, and "xlb" after that.
var nobody = table.MAC{0x02, 'x', 'l', 'b', 0, 0}

const (
	// controlQuestions are enough that a proxy shows even if half of the exchanges are lost.
	controlQuestions = 16
	// strayReplies may come during a control without being answers to it: the kernel asks questions too.
	strayReplies = 1
	// maxInFlight bounds how many earlier questions may still be answered during a control.
	maxInFlight = 4
	// A control lasts for two round trips, within these bounds.
	minControlTime, maxControlTime = 20 * time.Millisecond, 200 * time.Millisecond

	// trustTime is long because switches flood the control questions. distrustTime is short because a machine
	// that answers a backlog of questions at once looks like a proxy.
	trustTime, distrustTime = 10 * time.Second, time.Second

	// pairTime is less than the second that the kernel leaves between its own questions.
	pairTime = 500 * time.Millisecond
	// confirmations is how many questions follow a reply that stands alone.
	confirmations = 3
)

// A proxyTest tells a machine's own ARP replies and neighbour advertisements from those of a proxy, which goes on
// answering when the machine is dead. The replies may be alike to the last bit, so it goes by what draws them:
//
//   - A switch that intercepts questions answers one that is sent to nobody's MAC, which a machine ignores.
//   - A router that answers with its own MAC reports an echo whose hop limit is 1, which a machine accepts.
//   - A switch that intercepts only broadcasts answers the kernel's questions and not these. So a reply counts
//     only if it closely follows another.
type proxyTest struct {
	// unanswered counts the questions since the last reply.
	unanswered int
	lastReply  time.Time

	// controlEnds is zero unless a control is under way. It fails with more replies than are excused.
	controlEnds      time.Time
	replies, excused int

	trustedUntil, distrustedUntil time.Time
	// lastControl is when the latest began. routed is for good, because routers ration their errors.
	lastControl time.Time
	routed      bool
}

// A reaction is what to do about a reply.
type reaction int

const (
	ignore  reaction = iota
	believe          // it is a sign of life
	confirm          // ask the machine again at once
	control          // send the control questions
)

func (p *proxyTest) inControl() bool { return !p.controlEnds.IsZero() }

func (p *proxyTest) distrusts(now time.Time) bool { return p.routed || now.Before(p.distrustedUntil) }

// admitsQuestion reports whether an answer would be of use, and if so expects one.
func (p *proxyTest) admitsQuestion(now time.Time) bool {
	if p.inControl() || p.distrusts(now) {
		return false
	}
	p.unanswered++
	return true
}

// judge takes in a reply that arrived at a time, about roundTrip after its question.
func (p *proxyTest) judge(now, arrived time.Time, roundTrip time.Duration) reaction {
	paired := arrived.Sub(p.lastReply) < pairTime
	inFlight := min(max(p.unanswered-1, 0), maxInFlight)
	p.lastReply, p.unanswered = arrived, 0

	switch {
	case p.inControl():
		p.replies++
		return ignore
	case p.distrusts(now):
		return ignore
	case !now.Before(p.trustedUntil):
		p.lastControl, p.controlEnds = now, now.Add(min(max(2*roundTrip, minControlTime), maxControlTime))
		p.replies, p.excused = 0, strayReplies+inFlight
		return control
	case paired:
		return believe
	default:
		return confirm
	}
}

// conclude ends a control whose time is up.
func (p *proxyTest) conclude(now time.Time) reaction {
	if !p.inControl() || now.Before(p.controlEnds) {
		return ignore
	}
	p.controlEnds = time.Time{}
	if p.routed || p.replies > p.excused {
		p.distrustedUntil = now.Add(distrustTime)
		return ignore
	}
	p.trustedUntil = now.Add(trustTime)
	return confirm
}

// noteRouter takes in a router's error, which counts if a control may have drawn it.
func (p *proxyTest) noteRouter(arrived time.Time) {
	if arrived.Sub(p.lastControl) < time.Second {
		p.routed = true
	}
}
