package reconcile

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"reflect"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/xdplb/xdplb/control/admin"
	"github.com/xdplb/xdplb/control/backend"
	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/internal/agent"
	"github.com/xdplb/xdplb/internal/netfilter"
	"github.com/xdplb/xdplb/internal/relay"
	"github.com/xdplb/xdplb/loader"
	"github.com/xdplb/xdplb/loader/table"
)

// Delivery keeps the last stretch of a connection's way, from the dataplane through the host's netfilter to
// a backend: xdplb's nftables table, and the relay.
type Delivery struct {
	rules *netfilter.Keeper
	relay *relay.Relay

	// The loop's latest.
	vips   []netfilter.VIP
	routes relay.Routes
	census backend.Census
}

// NewDelivery returns a reconciler that changes nothing until a plan is Settled.
func NewDelivery(node Node) *Delivery {
	return &Delivery{rules: netfilter.NewKeeper(node.Log, node.Journal.Repaired), relay: relay.New(node.Tables.Dataplane)}
}

// Run works until ctx ends.
func (d *Delivery) Run(ctx context.Context) error {
	var both errgroup.Group
	both.Go(func() error { return d.rules.Run(ctx) })
	both.Go(func() error { return d.relay.Run(ctx) })
	return both.Wait()
}

// Follow hands both parts what the table now needs of them, and ends the relayed connections to dead backends.
func (d *Delivery) Follow(state *agent.State) {
	d.census = state.Backends.Census
	if !state.Plan.Settled {
		return
	}
	vips, routes := planDelivery(state.Plan.Table, state.Plan.Report)
	for i := range vips {
		vips[i].OnBridge = state.Sites[vips[i].Address].Interface.Kind == "bridge"
	}
	if !reflect.DeepEqual(vips, d.vips) || !reflect.DeepEqual(routes, d.routes) {
		d.vips, d.routes = vips, routes
		d.rules.VIPs.Put(vips)
		d.relay.Routes.Put(routes)
	}
	for _, death := range state.Plan.Deaths {
		d.relay.Abandon(death.Targets)
	}
}

func planDelivery(t table.Table, own plan.Report) (vips []netfilter.VIP, routes relay.Routes) {
	routes = relay.Routes{}
	for _, vip := range t.VIPs {
		filtered := netfilter.VIP{Address: vip.Address, DropOtherPorts: vip.DropOtherPorts}
		for _, service := range vip.Services {
			id, steerTo := service.PortID().On(vip.Address), service.Target
			if !id.IsUDP() {
				local := localBackend(service, reportOn(own, id))
				routes[id.AddrPort()], steerTo = relayRoute(vip, service, local), local.address
			}

			entry := netfilter.Service{Port: id.Port, Redirected: service.Redirected}
			if service.Target != id.AddrPort() && !service.Redirected {
				entry.SteerTo = steerTo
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

func reportOn(own plan.Report, id table.ServiceID) plan.ServiceReport {
	for _, vip := range own.VIPs {
		for _, service := range vip.Services {
			if service.PortID().On(vip.VIP) == id {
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
	case elsewhere && slices.ContainsFunc(vip.Services, func(other table.Service) bool { return other.Target == dialled && other.Protocol == table.TCP }):
		return relay.Route{} // Another service's backend listens there, and that one's local clients come this way.
	case !service.Accepting && len(service.Peers) > 0:
		return relay.Route{Divert: true, Backends: service.Peers}
	case local.listens && local.address != dialled:
		return relay.Route{Divert: elsewhere, Backends: []netip.AddrPort{local.address}}
	default:
		return relay.Route{} // The stack serves or refuses it.
	}
}

// Describe says what either part can't do.
func (d *Delivery) Describe(status *admin.Status) {
	status.Relayed = d.relay.Open()
	status.Warn(d.relay.Problem(), d.rules.Problem())
	if d.census.Incomplete != nil {
		status.Warn(fmt.Errorf("connections that netfilter translates are not counted, and their clients are not told if this node dies, because %w: load it", d.census.Incomplete))
	}
	if d.census.Translated > 0 && !loader.AsksConntrack() {
		status.Warn(errors.New("netfilter redirects a service's connections here, and unless this node is the holder they fail, " +
			"because its dataplane can't ask conntrack: " + netfilter.ConntrackRemedy))
	}
}
