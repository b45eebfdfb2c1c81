package plan

import (
	"net/netip"
	"slices"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/loader/table"
)

// maxTableMembers is how many members and agentless backends a table holds together.
const maxTableMembers = 127

func makeTable(self table.Member, pictures []picture) table.Table {
	t := table.Table{Self: self.ID}
	if self.ID.IsValid() {
		t.Members = []table.Member{self}
	}
	// Members and this node's own services come first. The rest get the room that is left.
	spareServices := config.MaxServices
	for _, p := range pictures {
		spareServices -= len(p.config.Services)
		if p.attached && !slices.ContainsFunc(t.Links, func(link table.Link) bool { return link.Index == p.segment.Link.Index }) {
			t.Links = append(t.Links, p.segment.Link)
		}
		// Those that are Gone are included, so that their counters last.
		for _, m := range p.members {
			if p.active {
				admit(&t, m.member)
			}
		}
	}
	for _, p := range pictures {
		if p.client || p.attached && p.active {
			services := p.services()
			services = services[:min(len(services), len(p.config.Services)+spareServices)]
			spareServices -= len(services) - len(p.config.Services)
			t.VIPs = append(t.VIPs, makeEntry(&t, p, services))
		}
	}
	return t
}

// admit makes a machine one of the table's members, and reports whether there was room.
func admit(t *table.Table, member table.Member) bool {
	if slices.ContainsFunc(t.Members, func(m table.Member) bool { return m.ID == member.ID }) {
		return true
	}
	if len(t.Members) >= maxTableMembers {
		return false
	}
	t.Members = append(t.Members, member)
	return true
}

func makeEntry(t *table.Table, p picture, services []ServiceReport) table.VIP {
	entry := table.VIP{Address: p.config.Address, Link: p.segment.Link.Index, Holder: p.holder, ReplyVia: p.replyVia}
	entry.DropOtherPorts = p.attached && p.config.OtherPorts == config.OtherPortsDrop

	hasStation := map[table.MemberID]bool{}
	addStation := func(m machine) {
		if !hasStation[m.member.ID] && admit(t, m.member) {
			hasStation[m.member.ID] = true
			entry.Stations = append(entry.Stations, table.Station{
				Member: m.member.ID, Address: m.address, MAC: m.nextHop(), TunnelMTU: m.tunnelMTU, BothWays: m.way == bothWays{},
			})
		}
	}
	for _, m := range p.members {
		if m.takesPart() {
			addStation(m)
		}
	}
	for _, b := range p.agentless {
		if b.takesPart() && b.Status.listens() && b.way.refusal(b) == "" {
			addStation(b.machine)
		}
	}

	for _, described := range services {
		service := makeService(p, described)
		service.Backends = slices.DeleteFunc(service.Backends, func(b table.Backend) bool { return !hasStation[b.Member] })
		if service.Protocol == table.UDP {
			addUDPRoles(service.Backends, p.backends(service.PortID()), slices.Contains(p.seeking, service.Port))
		} else {
			service.Translating = opensFlows(service.Backends) || slices.Contains(p.translated, service.Port)
			service.LocalFirst = p.attached && p.config.PreferLocal
			service.Passing = slices.Contains(p.passing, netip.AddrPortFrom(p.config.Address, service.Port))
		}
		entry.Services = append(entry.Services, service)
	}
	return entry
}

func makeService(p picture, described ServiceReport) table.Service {
	own := localTarget{target: netip.AddrPortFrom(p.config.Address, described.Port)}
	if i := slices.IndexFunc(p.local, func(t localTarget) bool { return t.port == described.PortID() }); i >= 0 {
		own = p.local[i]
	}
	backends := p.backends(described.PortID())
	service := table.Service{
		Name:       described.Name,
		Port:       described.Port,
		Protocol:   described.Protocol,
		Target:     own.target,
		Redirected: own.redirected,
		Accepting:  p.attached && backends[0].ready(),
		Patient:    p.inDoubt,
	}
	if p.attached && p.policy().holderServesAll {
		service.Accepting = service.Accepting && p.holder
		service.Backends, service.Peers = rows(backends[:1]), dialledAtHolder(p.members, service.PortID())
	} else {
		service.Backends, service.Peers = rows(backends), dialled(backends, own.proven)
	}
	return service
}
