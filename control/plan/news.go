package plan

import (
	"cmp"
	"net/netip"
	"slices"

	"github.com/xdplb/xdplb/loader/table"
)

// news is what has changed among a VIP's members since the last settled step.
type news struct {
	deaths []Death
	// arrived says that a member has become live or active, and returned that either may have taken the other for Gone.
	arrived, returned bool
	// changed says that neighbours may have lost track of the holder.
	changed bool
}

// A sighting is a member at one step.
type sighting struct {
	presence
	gone bool
	// estranged says that the silence has been long enough for it to take this node for Gone. A node that was cut
	// off has had no witness, and so has not done the same.
	estranged bool
}

// presence is what matters of a member to the holder's neighbours. Passing from Suspect to Gone changes
// nothing for them: they were told when it fell silent.
type presence struct {
	id                     table.MemberID
	live, rebooted, active bool
	claims                 bool
	// abandoned says that its dataplane may be answering for the VIP without an agent.
	abandoned bool
	// yields says that its lease has run out too. Only then does an announcement stop it.
	yields bool
}

func (p *peer) sighting(t timers) sighting {
	claims := p.vip.Claim.Held
	abandoned := (claims || p.behind) && !p.current
	estranged := p.misses >= t.rounds(t.goneAfter/2) // Its rounds and this node's need not be as long.
	return sighting{gone: p.reach == reachGone, estranged: estranged, presence: presence{
		id: p.id(), live: p.reach == reachLive, rebooted: p.superseded, active: p.vip.Active,
		claims: claims, abandoned: abandoned, yields: abandoned && !p.record.agentAnswers,
	}}
}

// review compares the peers with how they were when it was last called.
func (ps *peers) review(vip, ownAddress netip.Addr, t timers) (found news) {
	for _, p := range ps.all {
		before, now := p.reviewed, p.sighting(t)
		p.reviewed = now
		p.notePorts()

		found.changed = found.changed || now.presence != before.presence
		if now.live && (!before.live || now.active != before.active) {
			found.arrived = true
			found.returned = found.returned || before.gone || before.estranged
		}
		if now.gone && !before.gone {
			found.deaths = append(found.deaths, ps.deathOf(p, vip))
		}
		// Its connections through the VIP go on, but not those to an address that it has lost.
		lost := before.id.Addr
		if lost.IsValid() && lost != ownAddress && !ps.includes(lost) && before.id != now.id {
			found.deaths = append(found.deaths, Death{VIP: vip, Targets: p.targets(lost)})
		}
	}
	return found
}

func (ps *peers) deathOf(dead *peer, vip netip.Addr) Death {
	death := Death{VIP: vip, Instance: dead.record.report.Instance}
	// Behind a new instance there may be the same kernel, or new connections already.
	if i := slices.IndexFunc(ps.all, func(p *peer) bool { return p.id() == dead.id() && p.reach == reachLive }); i >= 0 {
		ps.all[i].dialledPorts = appendNew(ps.all[i].dialledPorts, dead.dialledPorts...)
	} else {
		death.Targets = dead.targets(netip.Addr{})
	}
	return death
}

// notePorts remembers where it has been dialled. Those connections outlast a service that it drops, and it
// can't count them, since they do not go through the VIP.
func (p *peer) notePorts() {
	for _, service := range p.vip.Services {
		if service.Target.Addr() == p.vip.Address && !slices.Contains(p.dialledPorts, service.Target.Port()) {
			p.dialledPorts = append(p.dialledPorts, service.Target.Port())
		}
	}
}

// targets returns where its backends have been dialled or, given an address, were dialled while it had that.
func (p *peer) targets(former netip.Addr) (targets []netip.AddrPort) {
	for _, port := range p.dialledPorts {
		targets = append(targets, netip.AddrPortFrom(cmp.Or(former, p.vip.Address), port))
	}
	for _, service := range p.vip.Services {
		if boundElsewhere := service.Target.IsValid() && service.Target.Addr() != p.vip.Address; boundElsewhere {
			targets = append(targets, netip.AddrPortFrom(cmp.Or(former, service.Target.Addr()), service.Target.Port()))
		}
	}
	return targets
}
