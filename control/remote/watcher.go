// Package remote judges backends on other machines by health checks alone, where no agent there can
// speak for them.
//
// Deprecated: The agent no longer uses it. Run the Checks of a plan.Plan with a health.Pool, and give the
// planner their Verdicts.
package remote

import (
	"net/netip"
	"time"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/control/health"
	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/loader/table"
)

// A Watcher keeps the checks running from one review to the next.
type Watcher struct {
	checks  *health.Pool
	outages map[netip.AddrPort]outage // by target
}

type outage struct {
	since time.Time
	gone  bool
}

// NewWatcher returns a watcher that tells onLatency how long each check took.
func NewWatcher(onLatency func(time.Duration)) *Watcher {
	return &Watcher{checks: health.NewPool(onLatency)}
}

// Changed signals that a review would find something new.
func (w *Watcher) Changed() <-chan struct{} { return w.checks.Changed() }

// Close ends all checks.
func (w *Watcher) Close() { w.checks.Close() }

// A Judge returns the state of a service's backend on a machine, and has it checked from now on.
type Judge func(config.Service, netip.Addr) plan.BackendView

// Review lets ask judge backends, and stops checking all others. It returns those that have just become Gone.
func (w *Watcher) Review(now time.Time, goneAfter time.Duration, ask func(Judge)) (dead []netip.AddrPort) {
	r := review{
		now: now, goneAfter: goneAfter, verdicts: w.checks.Verdicts(), before: w.outages,
		subjects: map[health.Subject]struct{}{}, outages: map[netip.AddrPort]outage{},
	}
	ask(r.judge)
	w.checks.Watch(r.subjects)
	w.outages = r.outages
	return r.dead
}

type review struct {
	now       time.Time
	goneAfter time.Duration
	verdicts  map[health.Subject]health.Status
	before    map[netip.AddrPort]outage

	subjects map[health.Subject]struct{}
	outages  map[netip.AddrPort]outage
	dead     []netip.AddrPort
}

func (r *review) judge(service config.Service, address netip.Addr) plan.BackendView {
	target := netip.AddrPortFrom(address, service.TargetPort)
	subject := health.Subject{Check: service.Check, Target: netip.AddrPortFrom(address, service.Check.Port)}
	r.subjects[subject] = struct{}{}

	verdict, checked := r.verdicts[subject]
	backend := plan.BackendView{Member: table.MemberID{Addr: address}, Reason: verdict.Reason, Listening: checked && verdict.Listening()}
	switch {
	case !checked:
		backend.State, backend.Reason = table.StateSuspect, plan.ReasonUnchecked
	case verdict.Healthy:
		backend.State = table.StateReady
	case !verdict.Unreachable:
		backend.State = table.StateDraining
	case verdict.Silent():
		backend.State = r.age(target, service.Check.Timeout) // Two SYNs were lost, and that lies between them.
	default:
		backend.State = r.age(target, 0)
	}
	return backend
}

// age tells whether an unreachable backend is Suspect or Gone, and notes the moment that it dies.
func (r *review) age(target netip.AddrPort, noticedAfter time.Duration) table.State {
	before, ongoing := r.before[target]
	if !ongoing {
		before.since = r.now.Add(-noticedAfter)
	}
	gone := r.now.Sub(before.since) >= r.goneAfter
	r.outages[target] = outage{before.since, gone}
	if !gone {
		return table.StateSuspect
	}
	if !before.gone {
		r.dead = append(r.dead, target)
	}
	return table.StateGone
}
