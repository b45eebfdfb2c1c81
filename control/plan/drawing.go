package plan

import (
	"cmp"
	"time"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/loader/table"
)

// drawing is whether this node announces a VIP that has no holder. Every node that can forward does, whatever
// its own backends do. One that is drained or stopping withdraws, but only once it knows of another that stays.
type drawing struct {
	draws bool
	// leaving counts the rounds since it was drained or began to stop.
	leaving rounds
	// recalled says that it is drained, and that the routers lost the VIP once it had withdrawn.
	recalled bool
	// confirmed is when its routes and attachment were last known to be in place.
	confirmed time.Time
}

// An intent is how much a member wants to go on drawing. The greater stays.
type intent int

const (
	intentStop intent = iota
	intentDrain
	intentServe
)

func intentOf(member *Report) intent {
	switch {
	case member.Stopping:
		return intentStop
	case member.Drained:
		return intentDrain
	default:
		return intentServe
	}
}

// confirms reports whether the routes and the attachment can be relied on. A passing question about them, as
// after a restart, must not make the routers move every connection twice.
func (d *drawing) confirms(now time.Time, from Segment) bool {
	if !from.Unconfirmed || d.confirmed.IsZero() {
		d.confirmed = now
	}
	return now.Sub(d.confirmed) < answerLimit
}

// step decides, and reports whether the decision is final. A tied node has connections that no other could
// deliver, so it goes on drawing while its agent restarts.
func (d *drawing) step(at *moment, self *Report, able, tied bool, members *peers) (final bool) {
	own := intentOf(self)
	if own == intentServe || !d.draws {
		d.leaving = 0
	} else if at.isFullRound() {
		d.leaving++
	}

	d.recalled = d.recalled && own != intentServe
	switch {
	case !able, own == intentServe, d.recalled:
		d.draws = able
	case !d.draws:
		d.draws = own == intentDrain && !members.any(func(p *peer) bool { return p.draws() && intentOf(p.record.report) >= own })
	case own == intentStop && tied, !members.any(func(p *peer) bool { return p.outstays(self.ID, own) }):
		// It stays.
	case d.leaving < members.roundsToJudge():
		// Two that leave at once must not each count on the other. By then an echo has shown any later report.
		return false
	default:
		d.draws = !members.any(func(p *peer) bool { return p.outstays(self.ID, own) && !p.behind })
		return !d.draws
	}
	return true
}

func (p *peer) draws() bool { return p.current && p.vip.Announced }

// outstays reports whether it will go on drawing rather than a member that is leaving.
func (p *peer) outstays(other table.MemberID, others intent) bool {
	own := intentOf(p.record.report)
	return p.draws() && own != intentStop && cmp.Or(cmp.Compare(own, others), other.Compare(p.id())) > 0
}

func (p *peer) awaitsPath() bool { return p.isLive() && p.vip.Active && p.paths.way == untested{} }

// needsOutbidding reports whether its route may stay although it is dead. A router may not heed BFD while it waits for
// an agent to restart, so that one can't wait for a verdict.
func (p *peer) needsOutbidding() bool {
	return p.reach == reachGone || p.isSuspect() && p.answered && !p.record.agentAnswers
}

// mayHaveAnnounced goes by its report. One from an adopted table does not say.
func (p *peer) mayHaveAnnounced() bool { return p.vip.Announced || p.record.report.Revision == 0 }

// wasLatelySilent lasts, so that a member which comes and goes does not make the routes do so.
func (p *peer) wasLatelySilent(now time.Time) bool { return now.Sub(p.record.lastSilent) < stableFor }

// isReplaced reports whether the machine has rebooted, and given the routers a new route in place of this one's.
func (ps *peers) isReplaced(p *peer) bool {
	return p.shadowed && ps.any(func(other *peer) bool { return other.id() == p.id() && !other.shadowed && other.vip.Announced })
}

// isBlind reports whether a member without an agent may draw clients, and send them on to one that has fallen silent since.
func (ps *peers) isBlind(now time.Time, p *peer, routeLifetime time.Duration) bool {
	return p.isLive() && !p.record.agentAnswers && p.mayHaveAnnounced() && now.Sub(p.record.agentSeen) < routeLifetime &&
		ps.any(func(other *peer) bool {
			return other != p && other.wasLatelySilent(now) && other.record.lastAlive.After(p.record.agentSeen)
		})
}

// preferenceOf lets no node that hears a minority gain by its silence, or all traffic would go to the side without a quorum.
// Where connections are tied to a node, a living member's route is never outbid.
func (ps *peers) preferenceOf(now time.Time, own config.Priority, routeLifetime time.Duration, tied bool) (preference Preference) {
	heard, silent := ps.headcount()
	mayGain := heard >= silent
	isBlind := func(p *peer) bool { return mayGain && !tied && ps.isBlind(now, p, routeLifetime) }
	outbidsBlind := ps.any(isBlind)

	var (
		higher   []config.Priority
		outlived []table.MemberID
	)
	for _, p := range ps.all {
		dead := mayGain && p.needsOutbidding()
		// To outbid a blind member, this node must not give way to the silent ones either.
		passedOver := dead || outbidsBlind && (isBlind(p) || p.wasLatelySilent(now))
		switch priority := p.record.report.Priority; {
		case dead && p.mayHaveAnnounced() && now.Sub(p.record.lastAlive) < routeLifetime && !ps.isReplaced(p):
			outlived = appendNew(outlived, p.id())
		case !passedOver && !p.shadowed && priority > own:
			higher = appendNew(higher, priority)
		}
	}
	preference = Preference{Rank: uint8(len(higher)), Outlived: uint8(len(outlived))}
	// There are few origins, and the best is kept for outbidding a member that dies with this one.
	if outbidsBlind {
		preference.Outlived = max(preference.Outlived, 1)
	}
	return preference
}
