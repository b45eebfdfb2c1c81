package plan

import (
	"slices"
	"time"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/loader/table"
)

// introductionLimit is how long a joiner waits for members that do not acknowledge it.
const introductionLimit = 3 * time.Second

// standing is how far this node has come in joining a VIP. It only moves forward.
type standing struct {
	// active means that no stranger was in the way, and the VIP is in the table.
	active      bool
	activeSince time.Time
	// introduced means that every member knows this one, so none would reset its connections. Only
	// then does it take any, or hold the VIP.
	introduced bool
	strangers  []table.MAC
}

func (v *vipState) updateStanding(now time.Time, r *roster, seen Observations) {
	if !v.active {
		v.active, v.activeSince = v.wayIsClear(seen), now
		if v.active && len(v.peers) > 0 {
			v.bePatient(now) // Others may be starting to serve just now.
		}
		return // The table goes in first, a step ahead of any claim.
	}
	if !v.introduced {
		waiting := slices.ContainsFunc(v.peers, func(p *peer) bool {
			return p.reach == reachSuspect || p.agent && !p.hearsUs
		})
		// The members of a full cluster are not slow to acknowledge a joiner: they refuse it.
		v.introduced = !waiting || now.Sub(v.activeSince) >= introductionLimit && !r.full()
	}
}

func (v *vipState) wayIsClear(seen Observations) bool {
	occupants, surveyed := seen.Occupants[v.config.Address]
	v.strangers = nil
	for _, occupant := range occupants {
		member := slices.ContainsFunc(v.peers, func(p *peer) bool { return p.reach == reachLive && p.vip.explains(occupant.MAC) })
		own := slices.Contains(seen.IdleAnswerers[v.config.Address], occupant.MAC)
		if !member && !own && !occupant.Orphaned {
			v.strangers = append(v.strangers, occupant.MAC)
		}
	}

	discovered := !v.searching()
	switch {
	case v.config.OnConflict == config.ConflictClaim:
		return discovered
	case v.segment.VIPIsAddress:
		return false
	case !v.config.Announce || v.segment.Remote:
		return discovered
	default:
		return surveyed && len(v.strangers) == 0
	}
}
