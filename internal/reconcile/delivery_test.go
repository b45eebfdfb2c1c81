package reconcile

import (
	"net/netip"
	"reflect"
	"testing"

	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/internal/relay"
	"github.com/xdplb/xdplb/loader/table"
)

func TestTheRelayTakesOnlyWhatWouldFail(t *testing.T) {
	at := netip.MustParseAddrPort
	dialled, own, peer := at("10.0.0.10:443"), at("10.0.0.11:6443"), at("10.0.0.12:6443")
	peers, elsewhere := []netip.AddrPort{peer}, at("10.0.0.10:6443")

	for name, c := range map[string]struct {
		service, other table.Service
		status         plan.Status
		divert         bool
		backend        netip.AddrPort
		steered        bool
	}{
		"Ready":                   {service: table.Service{Target: dialled, Accepting: true, Peers: peers}, status: plan.StatusReady, backend: own},
		"not Ready":               {service: table.Service{Target: dialled, Peers: peers}, status: plan.StatusListening, divert: true, backend: peer},
		"the last that listens":   {service: table.Service{Target: dialled}, status: plan.StatusListening, backend: own},
		"on another port":         {service: table.Service{Target: elsewhere, Accepting: true}, status: plan.StatusReady, divert: true, backend: own, steered: true},
		"on another port, closed": {service: table.Service{Target: elsewhere}, status: plan.StatusIdle, steered: true},
		"redirected":              {service: table.Service{Target: own, Accepting: true, Redirected: true}, status: plan.StatusReady, divert: true, backend: own},
		"another's target": {
			service: table.Service{Target: elsewhere, Accepting: true}, other: table.Service{Port: 80, Target: dialled},
			status: plan.StatusReady, steered: true,
		},
	} {
		c.service.Port = dialled.Port()
		vips, routes := planDelivery(
			table.Table{VIPs: []table.VIP{{Address: dialled.Addr(), Services: []table.Service{c.service, c.other}}}},
			plan.Report{VIPs: []plan.VIPReport{{VIP: dialled.Addr(), Services: []plan.ServiceReport{{Port: dialled.Port(), Status: c.status, Target: own}}}}})

		want := relay.Route{Divert: c.divert}
		if c.backend.IsValid() {
			want.Backends = []netip.AddrPort{c.backend}
		}
		if got := routes[dialled]; !reflect.DeepEqual(got, want) {
			t.Errorf("%s: the route is %+v, want %+v", name, got, want)
		}
		if to := vips[0].Services[0].SteerTo; to.IsValid() != c.steered || c.steered && to != own {
			t.Errorf("%s: netfilter steers it to %v", name, to)
		}
	}
}
