package agent

import (
	"time"

	"github.com/xdplb/xdplb/control/liveness"
	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/loader"
	"github.com/xdplb/xdplb/loader/table"
)

// A gait is how the next round follows the last.
type gait int

const (
	// steady rounds come every plan.RoundInterval. In a calm most of them are quiet: they only repeat the echoes.
	steady gait = iota
	// hurried rounds come sooner, to judge a holder whose heartbeats have stopped.
	hurried
	// resting puts the next round off, for as long as the holder's heartbeats are calm.
	resting
)

// A pacer carries out the plan's Pace.
type pacer struct {
	self     table.Instance
	watchdog Watchdog

	pace plan.Pace // the latest
	gait gait
	// watched is the holder whose heartbeats the watchdog follows, or zero.
	watched table.Instance
	// alarmed says that the next round is the watchdog's doing, and rested that a rest has come before it.
	alarmed, rested bool
	// quietUntil is when the last quiet round was.
	quietUntil time.Time
}

// explain tells the planner why a step's round has come, if it is one.
func (p *pacer) explain(seen *plan.Observations, settings *Settings) {
	seen.QuietUntil, seen.Early = p.quietUntil, seen.Round && (p.alarmed || p.gait == hurried)
	if seen.Early {
		seen.HolderSilent = p.watch(settings, false) == loader.NoHeartbeat
	}
}

// follow takes in a step's pace. Only a full round begins a watch or a rest, so one lies between any two alarms.
func (p *pacer) follow(pace plan.Pace, seen plan.Observations, settings *Settings) {
	p.pace = pace
	if seen.Round {
		p.alarmed, p.rested = false, false
	}
	switch {
	case seen.Early, pace.Holder == 0, pace.Holder == p.self, p.watchdog == nil:
		p.watched = 0
	case seen.Round && (pace.MayRest || p.watched != pace.Holder):
		heard := p.watch(settings, pace.MayRest)
		p.rested = pace.MayRest && heard == loader.CalmHeartbeat
		switch {
		case heard != loader.NoHeartbeat:
			p.watched = pace.Holder
		case p.watched != pace.Holder: // Otherwise the alarm is on its way.
			p.watched = 0
		}
	}
	switch {
	case pace.Hurry:
		p.gait = hurried
	case p.rested && pace.MayRest && (seen.Round || p.gait == resting):
		p.gait = resting
	default:
		p.gait = steady
	}
}

func (p *pacer) watch(settings *Settings, untilStirred bool) loader.Heartbeat {
	return p.watchdog.Watch(p.pace.Holder, plan.HeartbeatPatience(settings.Config), untilStirred)
}

// signature makes a holder's echoes heartbeats.
func (p *pacer) signature() liveness.Signature {
	if p.pace.Holder != p.self {
		return liveness.Signature{}
	}
	return liveness.Signature{Instance: p.self, Calm: !p.pace.CalmUntil.IsZero()}
}

// passQuietly takes a round without planning, if it finds nothing new.
func (a *Agent) passQuietly(now time.Time, facts Facts) (quiet bool, err error) {
	p := &a.pacer
	if p.alarmed || p.rested || !now.Before(p.pace.CalmUntil) || facts.Edition != a.state.Edition {
		return false, nil
	}
	if rivals, err := a.parts.Kernel.Rivals(); len(rivals) > 0 || err != nil {
		return false, err
	}
	a.parts.Prober.Sign(p.signature())
	if quiet, err = a.parts.Prober.Repeat(p.pace.Echoes); quiet {
		p.quietUntil = now
	}
	return quiet, err
}

// NextRound returns the interval to keep from the last round on. While the agent is resting, a shorter one does as well.
func (a *Agent) NextRound() (interval time.Duration, isResting bool) {
	switch a.pacer.gait {
	case hurried:
		return plan.HurriedInterval(a.settings.Config), false
	case resting:
		return plan.CalmLimit, true
	default:
		return plan.RoundInterval(a.settings.Config), false
	}
}

// Alarm takes in the Watchdog's, and reports whether a round is due at once. One that is left from an earlier watch
// calls for none.
func (a *Agent) Alarm() (round bool) {
	a.pacer.alarmed = a.pacer.watched != 0
	return a.pacer.alarmed
}
