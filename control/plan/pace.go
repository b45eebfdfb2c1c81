package plan

import (
	"slices"
	"time"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/loader/table"
)

// A Pace says how the next rounds may differ from a planned one every RoundInterval. A caller that ignores it
// loses only time and CPU.
type Pace struct {
	// CalmUntil is zero unless nothing is under way. Until then a round needs no planning if each of the Echoes
	// is answered as before, and there is no other news.
	CalmUntil time.Time
	Echoes    []Endpoint

	// Holder is the member that holds every VIP, if its heartbeats may be relied on. It may be this node, whose
	// echoes should then be heartbeats.
	Holder table.Instance
	// MayRest says that a round every CalmLimit is enough while the Holder's heartbeats are calm.
	MayRest bool
	// Hurry asks for the next round after HurriedInterval, because the Holder may have died.
	Hurry bool
}

// pacing is the history behind the Pace.
type pacing struct {
	// stirred is when something last changed, or was under way.
	stirred time.Time
	// As of the last step.
	calm, hurry bool
	revision    Revision
	roster      uint64
}

// passRound counts a round, and those that a calm has let go unplanned. It passes over no test of the paths.
func (p *Planner) passRound(at *moment) {
	if p.pacing.calm {
		unplanned := p.timers().rounds(at.now.Sub(p.lastPlanned)) - 1
		p.round += max(min(unplanned, p.roundsBeforeTest()), 0)
	}
	at.round, at.hurried = p.round, p.pacing.hurry && at.HolderSilent
	p.lastPlanned, p.lastRound = at.now, at.now
	if at.isFullRound() {
		p.round++
	}
}

func (p *Planner) roundsBeforeTest() rounds { return (pathRounds - p.round%pathRounds) % pathRounds }

// pace ends a step.
func (p *Planner) pace(at *moment, plan *Plan) (pace Pace) {
	changed := p.revision != p.pacing.revision || p.roster.edition != p.pacing.roster
	if changed || !p.isStill(at, plan) {
		p.pacing.stirred = at.now
	}
	p.pacing.revision, p.pacing.roster = p.revision, p.roster.edition

	holder := p.soleHolder(at.now)
	switch {
	case holder != nil:
		pace.Holder = holder.record.report.Instance
	case p.everyVIP(func(v *vip) bool { return v.election.claim.Held }):
		pace.Holder = p.self.Instance
	}
	// An alarm begins a hurry. The holder's next answer or heartbeat ends it, and so does its third miss.
	if at.Round {
		p.pacing.hurry = at.HolderSilent && (!at.hurried || holder != nil && holder.misses > 0)
	}
	p.pacing.hurry = p.pacing.hurry && holder != nil
	pace.Hurry = p.pacing.hurry

	p.pacing.calm = !pace.Hurry && at.now.Sub(p.pacing.stirred) >= exchangeTime
	if !p.pacing.calm {
		return pace
	}
	pace.CalmUntil, pace.MayRest = p.calmUntil(), holder != nil && !p.mayDialOthers()
	for _, v := range p.vips {
		for _, peer := range v.peers.all {
			pace.Echoes = appendNew(pace.Echoes, peer.echoEndpoint(v.segment))
		}
	}
	return pace
}

// calmUntil has the planner take each round that tests the paths, the next for its results, and any that has to announce.
func (p *Planner) calmUntil() time.Time {
	round, quiet := p.timers().round, p.roundsBeforeTest()
	if justTested := quiet == pathRounds-1; justTested {
		quiet = 0
	}
	until := p.lastPlanned.Add(min(time.Duration(quiet)*round+round/2, CalmLimit))
	for _, v := range p.vips {
		for _, due := range [...]time.Time{v.reminders.due, v.assertions.due} {
			if !due.IsZero() && due.Before(until) {
				until = due
			}
		}
	}
	return until
}

func (p *Planner) everyVIP(is func(*vip) bool) bool {
	return !slices.ContainsFunc(p.vips, func(v *vip) bool { return !is(v) })
}

// soleHolder returns the other member that holds every VIP, if it may be judged in a hurry.
func (p *Planner) soleHolder(now time.Time) (holder *peer) {
	for _, v := range p.vips {
		hasSteadyLink := v.segment.Carrier && !now.Before(v.own.linkSettlesAt)
		if !v.timers.mayHurry() || !hasSteadyLink || v.election.claim.Held || !v.config.AnnounceBy.NeedsSubnet() {
			return nil
		}
		i := slices.IndexFunc(v.peers.all, (*peer).holdsWithAgent)
		if i < 0 || slices.ContainsFunc(v.peers.all[i+1:], (*peer).holdsWithAgent) {
			return nil
		}
		claimant := v.peers.all[i]
		if !claimant.bearsHurry(v.timers) || holder != nil && holder.record != claimant.record {
			return nil
		}
		if holder == nil || claimant.misses > holder.misses {
			holder = claimant
		}
	}
	return holder
}

// bearsHurry reports whether a hasty verdict on a holder would do no harm: its answers have time to arrive, and to take
// it for Suspect would cost no connection or UDP flow.
func (p *peer) bearsHurry(t timers) bool {
	servesUDP := slices.ContainsFunc(p.vip.Services, func(s ServiceReport) bool { return s.Protocol == table.UDP })
	return !p.vip.Tied && !servesUDP && p.slowest <= t.hurriedRound()/2
}

// mayDialOthers reports whether this node's own clients may need another standby. The holder can't see whether they reach it.
func (p *Planner) mayDialOthers() bool {
	return slices.ContainsFunc(p.report.VIPs, func(vip VIPReport) bool {
		return slices.ContainsFunc(vip.Services, func(s ServiceReport) bool { return s.Status != StatusReady })
	})
}

// isStill reports whether nothing is under way that counts rounds, or that could not wait for CalmLimit.
func (p *Planner) isStill(at *moment, plan *Plan) bool {
	asking := len(plan.Queries)+len(plan.WitnessesOn)+len(plan.Sync) > 0
	return plan.Settled && !asking && !at.Stopping && p.everyVIP(func(v *vip) bool { return v.isStill(at.now) })
}

func (v *vip) isStill(now time.Time) bool {
	inPlace := v.attached && v.standing.active && v.segment.Carrier && !v.segment.Unconfirmed && !now.Before(v.own.linkSettlesAt)
	decided := len(v.doubts) == 0 && v.election.entitledSince.IsZero() && v.drawing.leaving == 0
	awaitsCall := v.config.AnnounceBy == config.AnnounceByNotify && v.election.claim.Held && (v.assertions.due.IsZero() || !v.announcing)
	announced := !v.reminders.owesDefence && !awaitsCall && !v.roundabout.overdue
	return !v.client && inPlace && decided && announced && !v.peers.any(func(p *peer) bool { return !p.isStill() })
}

func (p *peer) isStill() bool {
	answers := p.isLive() && p.misses == 0 && p.lag == 0
	return answers && p.current && !p.behind && p.hearsUs && p.paths.isDecided()
}

func (f *pathFinder) isDecided() bool {
	for _, test := range f.tests {
		if test.inDoubt() {
			return false
		}
	}
	_, gauged := f.openTunnel()
	return !gauged || f.gauge.tooLarge == 0 && !f.gauge.test.inDoubt()
}
