package control

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"github.com/xdplb/xdplb/control/backend"
	"github.com/xdplb/xdplb/control/host"
	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/internal/netfilter"
	"github.com/xdplb/xdplb/internal/relay"
	"github.com/xdplb/xdplb/loader"
	"github.com/xdplb/xdplb/loader/table"
)

// delivery is the last stretch of a connection's way, from the dataplane through the host's netfilter to
// a backend. Both of its parts follow the table, beside the loop.
type delivery struct {
	rules *netfilter.Keeper
	relay *relay.Relay
}

func newDelivery(n *node, onRepair func(what string)) delivery {
	return delivery{rules: netfilter.NewKeeper(n.log, onRepair), relay: relay.New(n.dataplane)}
}

func (d delivery) follow(t table.Table, own plan.Report, sites host.Sites) {
	vips, routes := planDelivery(t, own)
	for i := range vips {
		vips[i].OnBridge = sites[vips[i].Address].Interface.Kind == "bridge"
	}
	d.rules.VIPs.Put(vips)
	d.relay.Routes.Put(routes)
}

func planDelivery(t table.Table, own plan.Report) (vips []netfilter.VIP, routes relay.Routes) {
	routes = relay.Routes{}
	for _, vip := range t.VIPs {
		filtered := netfilter.VIP{Address: vip.Address, DropOtherPorts: vip.DropOtherPorts}
		for _, service := range vip.Services {
			dialled := netip.AddrPortFrom(vip.Address, service.Port)
			local := localBackend(service, reportOn(own, dialled))
			routes[dialled] = relayRoute(vip, service, local)

			entry := netfilter.Service{Port: service.Port}
			if service.Target != dialled && !service.Redirected {
				entry.SteerTo = local.address
			}
			filtered.Services = append(filtered.Services, entry)
		}
		vips = append(vips, filtered)
	}
	return vips, routes
}

type ownBackend struct {
	address netip.AddrPort
	listens bool
}

// localBackend prefers the address that other members reach the backend at. A translated connection's
// socket at the VIP could be taken for that of another service's connection.
func localBackend(service table.Service, report plan.ServiceReport) ownBackend {
	return ownBackend{
		address: cmp.Or(report.Target, service.Target),
		listens: report.Status == plan.StatusReady || report.Status == plan.StatusListening,
	}
}

func reportOn(own plan.Report, dialled netip.AddrPort) plan.ServiceReport {
	for _, vip := range own.VIPs {
		for _, service := range vip.Services {
			if netip.AddrPortFrom(vip.VIP, service.Port) == dialled {
				return service
			}
		}
	}
	return plan.ServiceReport{}
}

// relayRoute sends a connection where the connect hook would have.
func relayRoute(vip table.VIP, service table.Service, local ownBackend) relay.Route {
	dialled := netip.AddrPortFrom(vip.Address, service.Port)
	elsewhere := service.Target != dialled
	switch {
	case elsewhere && slices.ContainsFunc(vip.Services, func(other table.Service) bool { return other.Target == dialled }):
		return relay.Route{} // Another service's backend listens there, and that one's local clients come this way.
	case !service.Accepting && len(service.Peers) > 0:
		return relay.Route{Divert: true, Backends: service.Peers}
	case local.listens && local.address != dialled:
		return relay.Route{Divert: elsewhere, Backends: []netip.AddrPort{local.address}}
	default:
		return relay.Route{} // The stack serves or refuses it.
	}
}

func (d delivery) warnings(census backend.Census) []string {
	found := problems{}
	found.set("rules", d.rules.Problem())
	found.set("relay", d.relay.Problem())
	warnings := found.warnings()
	if census.Incomplete != nil {
		warnings = append(warnings, fmt.Sprintf("connections that netfilter translates are not counted, and their clients are not told if this node dies, because %v: load it", census.Incomplete))
	}
	if census.Translated > 0 && !loader.AsksConntrack() {
		warnings = append(warnings, "netfilter redirects a service's connections here, and unless this node is the holder they fail, "+
			"because its dataplane can't ask conntrack: "+netfilter.ConntrackRemedy)
	}
	return warnings
}
