package plan

import (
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
	// incumbent means that an earlier agent put it there.
	incumbent bool
}

// survey makes a passive node active once the way is clear.
func (s *standing) survey(at *moment, from origin, members *peers, discovered bool) {
	occupants, surveyed := at.Occupants[from.config.Address]
	s.strangers = nil
	for _, occupant := range occupants {
		member := members.any(func(p *peer) bool { return p.reach == reachLive && p.vip.explains(occupant.MAC) })
		own := slices.Contains(at.IdleAnswerers[from.config.Address], occupant.MAC)
		if !member && !own && !occupant.Orphaned {
			s.strangers = append(s.strangers, occupant.MAC)
		}
	}

	switch {
	case from.config.OnConflict == config.ConflictClaim:
		s.active = discovered
	case from.segment.VIPIsAddress:
	case !from.config.Announce || !from.config.AnnounceBy.NeedsSubnet() || from.segment.Remote:
		s.active = discovered
	default:
		s.active = surveyed && len(s.strangers) == 0
	}
	if s.active {
		s.activeSince, s.strangers = at.now, nil
	}
}
