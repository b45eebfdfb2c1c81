package plan

import (
	"net/netip"
	"slices"

	"github.com/xdplb/xdplb/loader/table"
)

// A picture is one VIP as this node sees it at one step, as plain values. The table is a function of the
// pictures alone, so it is made anew exactly when one of them differs from the last.
type picture struct {
	frame
	members    []machine // this node first; none on a client
	agentless  []backend
	local      []localTarget
	translated []uint16 // ports that may have flows
	seeking    []uint16 // UDP ports
	passing    []netip.AddrPort
}

type frame struct {
	origin
	client, attached, active, holder, inDoubt bool
	replyVia                                  table.Tunnel
}

func (p picture) equal(other picture) bool {
	sameBackends := slices.Equal(p.members, other.members) && slices.Equal(p.agentless, other.agentless)
	samePorts := slices.Equal(p.translated, other.translated) && slices.Equal(p.seeking, other.seeking) && slices.Equal(p.passing, other.passing)
	return p.frame == other.frame && sameBackends && slices.Equal(p.local, other.local) && samePorts
}

// services lists this node's own, then those that only others have. Any node may have to forward
// for those while a new config is rolled out.
func (p picture) services() (services []ServiceReport) {
	if p.client {
		for _, service := range p.config.Services {
			services = append(services, ServiceReport{Name: service.Name, Port: service.Port, Protocol: service.Protocol})
		}
		return services
	}
	services = slices.Clone(p.members[0].vip.Services)
	if p.policy().holderServesAll {
		return services
	}
	own := len(services)
	for _, m := range p.members[1:] {
		for _, service := range m.vip.Services {
			known := slices.ContainsFunc(services, func(s ServiceReport) bool { return s.PortID() == service.PortID() })
			if !known && m.reach != reachGone && !m.passive() {
				services = append(services, service)
			}
		}
	}
	slices.SortFunc(services[own:], compareByPort)
	return services
}

// backends returns a service's, this node's own first. A member that lacks the service has an idle one.
func (p picture) backends(port table.PortID) []backend {
	backends := make([]backend, 0, len(p.members))
	for _, m := range p.members {
		service, _ := m.vip.service(port)
		backends = append(backends, backend{m, service})
	}
	for _, b := range p.agentless {
		if b.PortID() == port {
			backends = append(backends, b)
		}
	}
	return backends
}
