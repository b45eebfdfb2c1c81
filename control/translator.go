package control

import (
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/control/host"
	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/control/remote"
	"github.com/xdplb/xdplb/loader/table"
)

// A translator gathers what the planner needs for NAT: the state of the backends that have no agent,
// the MACs that lead to machines that are no neighbours, and the source ports.
type translator struct {
	*node
	checks *remote.Watcher
	finder *host.HopFinder
	wanted map[netip.Addr]table.Ifindex
	// inherited has an adopted table's agentless backends. They stand in while a name can't be looked up.
	inherited map[netip.AddrPort][]netip.Addr

	listed map[netip.AddrPort][]plan.BackendView
	hops   map[netip.Addr]table.MAC
	ports  table.NATPorts
}

func newTranslator(n *node) translator {
	return translator{node: n, checks: remote.NewWatcher(n.metrics.ObserveCheck), finder: host.NewHopFinder()}
}

func (t *translator) adopt(adopted table.Table) {
	t.inherited = map[netip.AddrPort][]netip.Addr{}
	for _, vip := range adopted.VIPs {
		for _, service := range vip.Services {
			key := netip.AddrPortFrom(vip.Address, service.Port)
			for _, backend := range service.Backends {
				if backend.Member == adopted.Self && backend.Roles&table.Fallback != 0 || slices.Contains(adopted.Members, table.Member{ID: backend.Member}) {
					t.inherited[key] = append(t.inherited[key], backend.Member.Addr)
				}
			}
		}
	}
}

// addresses returns those of the machines that a service lists.
func (t *translator) addresses(service netip.AddrPort) []netip.Addr {
	if t.peers.Complete {
		t.inherited = nil
	}
	addresses := slices.Concat(t.peers.Backends[service], t.inherited[service])
	slices.SortFunc(addresses, netip.Addr.Compare)
	return slices.Compact(addresses)
}

// unlisted returns the services that name their backends, but not this node.
func (t *translator) unlisted(network host.Network) map[netip.AddrPort]bool {
	unlisted := map[netip.AddrPort]bool{}
	for _, vip := range t.settings.config.VIPs {
		for _, service := range vip.Services {
			key := netip.AddrPortFrom(vip.Address, service.Port)
			listed := len(service.Backends) == 0 || slices.ContainsFunc(t.addresses(key), network.Has)
			// Just after a reload the resolver has yet to say whom the list means.
			_, resolved := t.peers.Backends[key]
			named := slices.ContainsFunc(service.Backends, func(backend config.Peer) bool { return backend.Name != "" })
			undecided := !resolved || named && !t.peers.Complete
			unlisted[key] = !listed && (!undecided || !t.takesConnections(key))
		}
	}
	return unlisted
}

// takesConnections reports whether the committed table offers this node a service's new connections.
func (t *translator) takesConnections(key netip.AddrPort) bool {
	vip, _ := t.committed.VIP(key.Addr())
	service, _ := vip.Service(key.Port())
	return slices.ContainsFunc(service.Backends, func(b table.Backend) bool { return b.Member == t.committed.Self && b.Roles&table.Fallback != 0 })
}

// review judges the listed backends, and returns those that have just become Gone.
func (t *translator) review(network host.Network) (dead []netip.AddrPort) {
	var err error
	if t.ports, err = host.NATPorts(); !t.committed.Translates() {
		err = nil
	}
	t.problems.set("NAT ports", err)

	t.listed = map[netip.AddrPort][]plan.BackendView{}
	return t.checks.Review(time.Now(), t.settings.config.GoneAfter, func(judge remote.Judge) {
		for _, vip := range t.settings.config.VIPs {
			for _, service := range vip.Services {
				key := netip.AddrPortFrom(vip.Address, service.Port)
				for _, address := range t.addresses(key) {
					if len(service.Backends) > 0 && !network.Has(address) {
						t.listed[key] = append(t.listed[key], judge(service, address))
					}
				}
			}
		}
	})
}

// findHops asks for the way to the listed backends, and to the members that are on other subnets.
func (t *translator) findHops(sites host.Sites, views []plan.VIPView) {
	wanted := map[netip.Addr]table.Ifindex{}
	// A machine that VIPs on several interfaces list goes with the one on its subnet, or else the first.
	for _, service := range slices.SortedFunc(maps.Keys(t.listed), netip.AddrPort.Compare) {
		site, located := sites[service.Addr()]
		for _, backend := range t.listed[service] {
			if address := backend.Member.Addr; located && (wanted[address] == 0 || site.Interface.OnLink(address)) {
				wanted[address] = site.Link.Index
			}
		}
	}
	for _, view := range views {
		for _, member := range view.Members {
			// A member of a family that the interface lacks is taken for a neighbour.
			site, ok := sites[view.Address]
			if ok && !member.Self && member.Address.Is4() == site.Address.Is4() && !site.Interface.InAddressPrefix(member.Address) {
				wanted[member.Address] = site.Link.Index
			}
		}
	}
	if !maps.Equal(wanted, t.wanted) {
		t.wanted = wanted
		t.finder.Wanted.Put(wanted)
	}
}

func (t *translator) takeHops(found host.Hops) {
	t.hops = found.MACs
	t.problems.set("routes", found.Err)
}
