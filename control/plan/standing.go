package plan

import (
	"cmp"
	"net/netip"
	"slices"
	"time"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/loader/table"
)

// standing is whether this node takes part in a VIP, or leaves it to a stranger.
type standing struct {
	// active means that no stranger was in the way, and the VIP is in the table.
	active      bool
	activeSince time.Time
	strangers   []table.MAC
	// leftovers are the dataplanes without an agent that answered for the VIP then, and of whose claim nothing was known.
	leftovers     []table.MAC
	leftoverSince time.Time
	// incumbent means that an earlier agent put it there.
	incumbent bool
}

// survey makes a passive node active once the way is clear.
func (s *standing) survey(at *moment, from origin, members *peers, discovered bool) {
	occupants, surveyed := at.Occupants[from.config.Address]
	s.strangers, s.leftovers = nil, nil
	for _, occupant := range occupants {
		explains := func(p *peer) bool { return p.reach == reachLive && p.vip.explains(occupant.MAC) }
		// A report from an adopted table says nothing of a claim.
		unheard := members.any(func(p *peer) bool { return explains(p) && p.record.report.Revision == 0 })
		own := slices.Contains(at.IdleAnswerers[from.config.Address], occupant.MAC)
		switch {
		case own, members.any(explains) && !unheard:
		case occupant.Orphaned, unheard:
			s.leftovers = append(s.leftovers, occupant.MAC)
		default:
			s.strangers = append(s.strangers, occupant.MAC)
		}
	}

	switch {
	case from.config.OnConflict == config.ConflictClaim:
		s.active = discovered
	case from.segment.VIPIsAddress:
	case !from.canSurvey():
		s.active = discovered
	default:
		s.active = surveyed && len(s.strangers) == 0 && !s.defersToLeftover(at.now, from.policy())
	}
	if s.active {
		s.activeSince, s.strangers = at.now, nil
	}
}

func (o origin) canSurvey() bool {
	return o.config.Announce && o.config.AnnounceBy.NeedsSubnet() && !o.segment.Remote
}

// defersToLeftover gives a restarting holder the time that its members would, where no other could deliver its connections.
func (s *standing) defersToLeftover(now time.Time, allowed policy) bool {
	if len(s.leftovers) == 0 {
		return false
	}
	s.leftoverSince = cmp.Or(s.leftoverSince, now)
	return !allowed.forwards() && now.Sub(s.leftoverSince) < restartGrace
}

// mayHideHolder is the same question for an active node, which can only hold back its claim.
func (ps *peers) mayHideHolder(now time.Time) bool {
	isUnknown := func(p *peer) bool { return p.hidesClaim(now) }
	// Any other has yielded to a known claim. Only one with an agent can succeed a holder that has just fallen silent.
	maySucceed := ps.any((*peer).isUnreported)
	return ps.any(isUnknown) && !ps.any(func(p *peer) bool {
		return p.vip.Claim.Held && !isUnknown(p) && (p.isLive() || p.isSuspect() && !maySucceed)
	})
}

// mayAnswerFor is true until a survey finds no member on the VIP. One that has died since it answered may have a successor.
func (ps *peers) mayAnswerFor(at *moment, vip netip.Addr) bool {
	occupants, surveyed := at.Occupants[vip]
	return !surveyed || slices.ContainsFunc(occupants, func(o Occupant) bool {
		return ps.any(func(p *peer) bool { return p.vip.explains(o.MAC) })
	})
}

// pruneLeftovers drops those that a live member has explained, and all once their agents have had time to restart.
func (s *standing) pruneLeftovers(now time.Time, members *peers) {
	graceIsOver := s.active && now.Sub(cmp.Or(s.leftoverSince, s.activeSince)) >= restartGrace
	s.leftovers = slices.DeleteFunc(s.leftovers, func(mac table.MAC) bool {
		return graceIsOver || members.any(func(p *peer) bool { return p.isLive() && p.vip.explains(mac) })
	})
}

// awaitsAgent reports whether a leftover may yet turn out to be a member whose agent was only restarting.
func (s *standing) awaitsAgent() bool { return len(s.leftovers) > 0 }
