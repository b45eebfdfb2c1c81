package plan

import (
	"cmp"
	"net/netip"
	"slices"
	"time"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/loader/table"
)

func (p *Planner) makeTable(now time.Time) table.Table {
	t := table.Table{Self: p.self.ID, Members: []table.Member{{ID: p.self.ID, Instance: p.self.Instance}}}
	room := config.MaxServices
	for _, vip := range p.vips {
		room -= len(vip.config.Services)
	}

	for _, vip := range p.vips {
		if !vip.attached {
			continue
		}
		if !slices.ContainsFunc(t.Links, func(link table.Link) bool { return link.Index == vip.segment.Link.Index }) {
			t.Links = append(t.Links, vip.segment.Link)
		}
		if !vip.active {
			continue
		}
		services := vip.services()
		services = services[:min(len(services), len(vip.config.Services)+room)]
		room -= len(services) - len(vip.config.Services)
		t.VIPs = append(t.VIPs, vip.entry(p.participants(vip), services))
		t.Members = vip.addMembers(t.Members)
	}
	// Machines without an agent get the room that the members leave.
	for i := range t.VIPs {
		vip := p.vip(t.VIPs[i].Address)
		t.Members = vip.addMachines(&t.VIPs[i], t.Members)
		vip.markTranslating(now, &t.VIPs[i])
	}
	return t
}

// addMembers includes those that are Gone, so that their counters last.
func (v *vipState) addMembers(members []table.Member) []table.Member {
	for _, peer := range v.peers {
		if !peer.shadowed && !slices.ContainsFunc(members, func(m table.Member) bool { return m.ID == peer.id() }) {
			members = append(members, table.Member{ID: peer.id(), Instance: peer.record.report.Instance})
		}
	}
	return members
}

// A participant is a member, perhaps this one, as a source of backends.
type participant struct {
	report *Report
	vip    *VIPReport
	self   bool
	// agentAnswers says that its echoes tell of an agent, whether or not this node can follow it.
	agentAnswers bool
	verdict
	route
}

// participants lists this node first.
func (p *Planner) participants(v *vipState) []participant {
	all := make([]participant, 1, 1+len(v.peers))
	all[0] = participant{report: &p.report, vip: &v.own, self: true, verdict: verdict{reach: reachLive, agent: true}, route: route{path: PathDirect}}
	for _, peer := range v.peers {
		if !peer.shadowed {
			all = append(all, participant{&peer.record.report, peer.vip, false, peer.record.agentAnswers, peer.verdict, peer.route})
		}
	}
	return all
}

// services lists this node's own, then those that only others have. Any node may have to forward
// for those while a new config is rolled out.
func (v *vipState) services() []ServiceReport {
	services := slices.Clone(v.own.Services)
	for _, peer := range v.peers {
		for _, service := range peer.vip.Services {
			known := slices.ContainsFunc(services, func(s ServiceReport) bool { return s.Port == service.Port })
			if !known && peer.reach != reachGone && peer.vip.Active && !v.failoverOnly() {
				services = append(services, service)
			}
		}
	}
	slices.SortFunc(services[len(v.own.Services):], compareByPort)
	return services
}

func (v *vipState) entry(members []participant, services []ServiceReport) table.VIP {
	entry := table.VIP{Address: v.config.Address, Link: v.segment.Link.Index, Holder: v.claim.Held}
	entry.DropOtherPorts = v.config.OtherPorts == config.OtherPortsDrop
	members = slices.DeleteFunc(members, func(m participant) bool { return m.reach == reachGone || !m.vip.Active && !m.behind })
	for _, member := range members {
		station := table.Station{Member: member.report.ID, Address: member.vip.Address, MAC: member.vip.MAC}
		if member.path == PathNAT {
			station.MAC = cmp.Or(member.hop, station.MAC)
		}
		entry.Stations = append(entry.Stations, station)
	}

	for _, described := range services {
		own, _ := v.own.service(described.Port)
		service := table.Service{
			Name:       described.Name,
			Port:       described.Port,
			Target:     v.localTarget(described.Port),
			Redirected: v.redirected[described.Port] && !own.Retired,
			Accepting:  own.Status == StatusReady,
			Patient:    v.patient,
		}
		if v.failoverOnly() {
			service.Backends = backendsOf(members[:1], service.Port)
			service.Accepting = service.Accepting && v.claim.Held
			service.Peers = holderTarget(members, service.Port)
		} else {
			service.Backends = backendsOf(members, service.Port)
			service.Peers = peerTargets(members, service.Port, v.proven[service.Port])
		}
		entry.Services = append(entry.Services, service)
	}
	return entry
}

// localTarget is where the dataplane looks for this node's own listener.
func (v *vipState) localTarget(port uint16) netip.AddrPort {
	service, configured := v.service(port)
	if !configured {
		return netip.AddrPortFrom(v.config.Address, port)
	}
	if address, bound := v.boundTo(port); bound {
		return netip.AddrPortFrom(address, service.TargetPort)
	}
	// The VIP's other ports may be closed to this node's pods, or be other services'.
	elsewhere := v.redirected[port] || service.TargetPort != port
	if own := v.segment.Address; elsewhere && own.IsValid() && own.Is4() == v.config.Address.Is4() {
		return netip.AddrPortFrom(own, service.TargetPort)
	}
	return netip.AddrPortFrom(v.config.Address, service.TargetPort)
}

func backendsOf(members []participant, port uint16) (backends []table.Backend) {
	// When no backend is Ready, a drained one is still the last that should get new connections.
	spareDrained := slices.ContainsFunc(members, func(m participant) bool {
		service, _ := m.vip.service(port)
		return m.takesSYNs(service) && !m.report.Drained
	})
	// One that may be listening before it has joined its cluster is the next to last.
	spareJoining := slices.ContainsFunc(members, func(m participant) bool {
		service, _ := m.vip.service(port)
		return m.takesSYNs(service) && !m.report.Drained && !service.MayBeJoining
	})
	// A Suspect member could swallow a SYN that a live one would take. Without such a one there is nothing to lose.
	lastResort := !slices.ContainsFunc(members, func(m participant) bool {
		service, _ := m.vip.service(port)
		return m.takesSYNs(service)
	})
	// A member whose latest report is missing may have started to serve. It gets a place only if
	// that takes none from a member that does serve.
	room := table.RowLength
	for _, member := range members {
		if service, _ := member.vip.service(port); service.Status != StatusIdle {
			room--
		}
	}
	for _, member := range members {
		service, _ := member.vip.service(port)
		if service.Status == StatusIdle {
			if !member.behind || room <= 0 {
				continue
			}
			room--
		}
		roles := member.roles(service)
		if member.report.Drained && spareDrained || service.MayBeJoining && spareJoining {
			roles &^= table.Fallback
		}
		if lastResort && member.path == PathDirect && service.Status.listens() {
			roles |= table.Fallback
		}
		if backend, wanted := member.backend(service, roles); wanted {
			backends = append(backends, backend)
		}
	}
	return backends
}

// backend narrows a member's roles to those that its path allows.
func (m participant) backend(service ServiceReport, roles table.Roles) (backend table.Backend, wanted bool) {
	backend = table.Backend{Member: m.report.ID, Roles: roles}
	switch m.path {
	case PathDirect:
	case PathNAT:
		// Flows need no rows, so a member has a place in them only if it takes new ones.
		backend.Roles = 0
		if m.takesNAT(service) {
			backend.Roles, backend.NATPort = roles&(table.Ready|table.Fallback)|table.NAT, service.Target.Port()
		}
		if m.stillTried {
			backend.Roles |= table.MayOwn
		}
	case PathNone:
		backend.Roles = 0
	default:
		backend.Roles &^= table.Ready
		if m.routed() {
			backend.Roles = table.MayOwn // It is likely to swallow a try, so it comes last.
		}
	}
	return backend, backend.Roles != 0
}

// takesSYNs reports whether a new connection that this node sent to the member would find a listener.
func (m participant) takesSYNs(service ServiceReport) bool {
	blocked := m.path == PathNone || m.path == PathNAT && !m.takesNAT(service)
	return m.reach == reachLive && service.Status.listens() && !blocked
}

// takesNAT reports whether the backend listens at the member's station, where flows lead.
func (m participant) takesNAT(service ServiceReport) bool {
	return service.Status.listens() && service.Target.Addr() == m.vip.Address
}

func (m participant) roles(service ServiceReport) table.Roles {
	roles := table.MayOwn
	// One that may still be passive comes last, since it would swallow a try rather than send it back.
	if m.reach == reachLive && m.vip.Active {
		roles |= table.Live
		if service.Status != StatusIdle && !service.Retired && service.Reason != reasonUnlisted {
			roles |= table.Fallback
		}
		if m.agent && service.Status == StatusReady {
			roles |= table.Ready
		}
	}
	return roles
}

// peerTargets returns where this node's own clients go when its backend is not Ready. They go to the Ready
// peers, or else stay if it has ever been Ready. If it has not, it may be joining its cluster, and must not be
// sent to itself: they go to the peers that listen, and to those that may be joining only if it is as new.
func peerTargets(members []participant, port uint16, proven bool) []netip.AddrPort {
	var ready, settled, listening []netip.AddrPort
	for _, member := range members[1:] {
		service, _ := member.vip.service(port)
		if member.reach != reachLive || !service.Target.IsValid() || !service.Status.listens() {
			continue
		}
		listening = append(listening, service.Target)
		if !service.MayBeJoining {
			settled = append(settled, service.Target)
		}
		if member.roles(service)&table.Ready != 0 {
			ready = append(ready, service.Target)
		}
	}
	own, _ := members[0].vip.service(port)
	listens := own.Status == StatusListening
	switch {
	case len(ready) > 0, listens && proven:
		return ready
	case len(settled) > 0, listens && !own.MayBeJoining:
		return settled
	default:
		return listening
	}
}

// holderTarget sends this node's own clients where all others go.
func holderTarget(members []participant, port uint16) []netip.AddrPort {
	holder, held := holderOf(members)
	if !held || holder.self {
		return nil
	}
	if service, _ := holder.vip.service(port); service.Target.IsValid() {
		return []netip.AddrPort{service.Target}
	}
	return nil
}

// holderOf prefers this node's own claim, then one with an agent behind it.
func holderOf(members []participant) (holder participant, held bool) {
	for _, member := range members {
		if member.vip.Claim.Held && member.reach == reachLive && (!held || member.agent && !holder.agent) {
			holder, held = member, true
		}
	}
	return holder, held
}
