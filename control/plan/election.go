package plan

import (
	"cmp"
	"time"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/loader/table"
)

// An election has no vote. Each member decides only whether it holds the VIP itself, and errs towards
// holding: two holders forward alike, while none is an outage. So a holder lets go only when it
// sees a better claim, never because it expects one.
type election struct {
	claim         Claim
	highestTerm   uint64
	lastAnnouncer table.MAC
	// entitledSince is when this node's present reason to take over arose, if it has one.
	entitledSince time.Time
}

// rules are what the rest of the node allows its election.
type rules struct {
	mayHold, mayClaim bool
	// pause is for how long an anchored holder's agent may have been silent, and still get the VIP back from a stand-in.
	pause time.Duration
}

// A bid is a member's case for holding a VIP. The zero bid has no claim, and is no match for a candidate's.
type bid struct {
	id        table.MemberID
	candidate bool
	fitness   int
	priority  config.Priority
	claim     Claim
	anchored  bool
}

func bidOf(member *Report, vip *VIPReport) bid {
	return bid{member.ID, vip.Candidate, vip.Fitness, member.Priority, vip.Claim, vip.Anchored}
}

// anchoredFitness outweighs a drain, and so any priority. As fitness it binds members of every version.
const anchoredFitness = 2

// claimIn returns this node's report with its present claim. A stand-in is never anchored: the connections
// of the holder that it stands in for are older, and more.
func (e *election) claimIn(report VIPReport, tied, anchored bool) *VIPReport {
	report.Claim, report.Tied = e.claim, e.claim.Held && tied
	report.Anchored = report.Tied && anchored && !e.claim.StandIn
	if report.Anchored {
		report.Fitness += anchoredFitness
	}
	return &report
}

// beats reports whether b's member should rather hold the VIP than the other.
func (b bid) beats(other bid) bool {
	// A later term began on evidence of the earlier holder's death, whose connections were then reset.
	var succession int
	if b.anchored && other.anchored {
		succession = cmp.Compare(b.claim.Term, other.claim.Term)
	}
	return cmp.Or(
		compareBool(b.candidate, other.candidate),
		succession,
		cmp.Compare(b.fitness, other.fitness),
		cmp.Compare(b.priority, other.priority),
		compareBool(b.claim.Held, other.claim.Held),
		cmp.Compare(b.claim.Term, other.claim.Term),
		compareBool(!b.claim.StandIn, !other.claim.StandIn),
		other.id.Compare(b.id),
	) > 0
}

func compareBool(a, b bool) int {
	switch {
	case a == b:
		return 0
	case a:
		return 1
	default:
		return -1
	}
}

// bids returns the best of all members that have an agent, and of those that claim the VIP.
func (ps *peers) bids() (best, holder bid) {
	for _, p := range ps.all {
		if !p.current {
			continue
		}
		b := bidOf(p.record.report, p.vip)
		if b.beats(best) {
			best = b
		}
		if b.claim.Held && (!holder.claim.Held || b.beats(holder)) {
			holder = b
		}
	}
	return best, holder
}

func (e *election) run(now time.Time, self bid, members *peers, allowed rules) {
	for _, p := range members.all {
		e.highestTerm = max(e.highestTerm, p.vip.Claim.Term)
	}
	best, holder := members.bids()

	// Only its echoes are lost, so it can go on serving its connections, which nobody else can.
	anchoredElsewhere := members.any(func(p *peer) bool { return p.showsLife && p.vip.Anchored })
	// An anchored holder lets go only for a claim that it knows to be the latest.
	doubtsRival := self.anchored && members.any((*peer).holdsOnOldWord)
	outbid := e.claim.Held && holder.claim.Held && holder.beats(self) && !doubtsRival

	var wait time.Duration
	var entitled bool
	if !e.claim.Held && self.candidate && allowed.mayClaim && !anchoredElsewhere {
		wait, entitled = e.entitlement(now, self, best, holder, members)
	}
	if !entitled {
		e.entitledSince = time.Time{}
	} else if e.entitledSince.IsZero() {
		e.entitledSince = now
	}

	switch {
	case !allowed.mayHold, outbid, e.claim.StandIn && anchoredElsewhere:
		e.claim = Claim{}
	case entitled && now.Sub(e.entitledSince) >= wait:
		e.claim = Claim{Held: true, Term: e.highestTerm, StandIn: true}
	}
	if e.claim.StandIn {
		e.confirm(now, members, allowed.pause)
	}
}

// entitlement says whether a candidate should take the VIP, and for how long that must have been so.
func (e *election) entitlement(now time.Time, self, best, holder bid, members *peers) (wait time.Duration, entitled bool) {
	isBest := !best.beats(self)
	if holder.claim.Held {
		if holder.candidate && self.fitness <= holder.fitness {
			wait = stableFor // It is ahead by priority alone.
		}
		return wait, isBest
	}

	// A holder that owns the VIP's connections keeps it while its agent restarts. After anybody else's
	// announcement it does so only on paper, because it can't win the neighbours back.
	var restarting, displaced bool
	for _, p := range members.all {
		if p.isRestartingHolder(now) {
			disputed := e.lastAnnouncer != p.vip.MAC && e.lastAnnouncer != table.MAC{}
			restarting, displaced = restarting || !disputed, displaced || disputed
		}
	}
	if isBest {
		return 0, !restarting
	}
	// The best candidate may have missed that announcement, and be waiting still.
	return exchangeTime, displaced && !restarting
}

func (p *peer) holdsOnOldWord() bool { return p.holdsWithAgent() && p.behind }

func (p *peer) isRestartingHolder(now time.Time) bool {
	claims := p.vip.Claim.Held && p.hasFlows() && !p.record.leftUnheard(now)
	return claims && now.Sub(p.record.agentSeen) < restartGrace
}

// hidesClaim reports whether it may hold the VIP, or keep it while its agent restarts, and this node lacks the report that
// says so. An adopted table names the members, and not which of them has the VIP.
func (p *peer) hidesClaim(now time.Time) bool {
	mayRestart := p.isLive() && !p.record.agentAnswers && now.Sub(p.record.agentSeen) < restartGrace
	return p.isUnreported() || mayRestart && (p.record.report.Revision == 0 || p.record.leftUnheard(now))
}

// confirm starts a new term once no earlier holder can come back. A node that hears few members
// is more likely the one that is cut off, and should not displace their holder when it returns.
func (e *election) confirm(now time.Time, members *peers, pause time.Duration) {
	mayComeBack := members.any(func(p *peer) bool {
		// A machine that wakes answers echoes before its agent has renewed the lease.
		waking := p.isLive() && p.vip.Anchored && now.Sub(p.record.agentSeen) < pause
		return p.vip.Claim.Held && (p.current || p.isSuspect() || waking)
	})
	if heard, silent := members.headcount(); !mayComeBack && heard >= silent {
		e.highestTerm++
		e.claim = Claim{Held: true, Term: e.highestTerm}
	}
}
