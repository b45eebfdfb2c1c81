package plan

import (
	"time"

	"github.com/xdplb/xdplb/control/config"
)

// assertions say when the holder's hook may move a provider's address. Here two holders do harm: the provider
// follows the last call, so one from a node that is cut off, or about to let go, takes the VIP from the right one.
type assertions struct {
	// sureSince is when this node last became the undisputed holder. It is zero while it is not.
	sureSince time.Time
	// due is when to call next. It is zero until the first call since then.
	due    time.Time
	serial uint64
	// unwitnessed counts the rounds for which the holder has had no witness.
	unwitnessed rounds
	// unmovedSince is when this node became a holder whose hook has yet to succeed, or zero.
	unmovedSince time.Time
}

// unsettle makes the holder wait, and then call again.
func (a *assertions) unsettle() { a.sureSince, a.due = time.Time{}, time.Time{} }

func (a *assertions) countUnwitnessed(at *moment, unwitnessed bool) {
	if !unwitnessed {
		a.unwitnessed = 0
	} else if at.Round {
		a.unwitnessed++
	}
}

func (a *assertions) awaitMove(now time.Time, waiting bool) {
	if !waiting {
		a.unmovedSince = time.Time{}
	} else if a.unmovedSince.IsZero() {
		a.unmovedSince = now
	}
}

// givesUp reports whether another member should have its turn, since the fault may be with this node's hook.
func (a *assertions) givesUp(now time.Time, hook config.Notify) bool {
	return !a.unmovedSince.IsZero() && now.Sub(a.unmovedSince) >= hook.Timeout+stableFor
}

// step is for an undisputed holder. It raises the serial if a call is due, and reports whether the node may call.
func (a *assertions) step(now time.Time, hook config.Notify) bool {
	if a.sureSince.IsZero() {
		a.sureSince = now
	}
	switch {
	case now.Sub(a.sureSince) < exchangeTime:
		return false
	case a.due.IsZero():
		// The last holder's call may still be under way, and arrive after this one. It has ended by the next.
		a.due = now.Add(min(hook.Timeout+exchangeTime, hook.Interval))
		a.serial++
	case !now.Before(a.due):
		a.due = now.Add(hook.Interval)
		a.serial++
	}
	return true
}

// disputes reports whether a member claims the VIP and is known to be there. One that can't be heard directly
// counts only against a stand-in, or two that can't talk would both keep silent.
func (ps *peers) disputes(own Claim) bool {
	return ps.any(func(p *peer) bool {
		heardOf := p.showsLife || p.isSuspect() && ps.any(func(witness *peer) bool { return witness.vouchesFor(p) })
		return p.holdsWithAgent() || own.StandIn && p.vip.Claim.Held && !p.vip.Claim.StandIn && heardOf
	})
}
