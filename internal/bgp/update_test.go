package bgp

import (
	"net/netip"
	"testing"

	wire "github.com/osrg/gobgp/v4/pkg/packet/bgp"

	"github.com/xdplb/xdplb/loader/table"
)

func TestTheNextHopIsOneThatTheRouterCanReach(t *testing.T) {
	address := netip.MustParseAddr
	dual := table.Link{IPv4: address("10.2.1.11"), IPv6: address("fd02::11")}
	for name, c := range map[string]struct {
		link               table.Link
		local, vip, want   string
		multihop, extended bool
	}{
		"the link's second subnet":     {link: dual, local: "10.3.1.11", vip: "10.9.0.10", want: "10.3.1.11"},
		"its second IPv6 subnet":       {link: dual, local: "fd03::11", vip: "fd09::10", want: "fd03::11"},
		"the other family":             {link: dual, local: "10.3.1.11", vip: "fd09::10", want: "fd02::11"},
		"unnumbered":                   {link: dual, local: "fe80::11", vip: "10.9.0.10", want: "fe80::11", extended: true},
		"a distant router":             {link: dual, local: "10.255.0.1", vip: "10.9.0.10", want: "10.2.1.11", multihop: true},
		"a distant one, and only IPv4": {link: ownLink, local: "fdff::1", vip: "10.9.0.10", want: "10.2.1.11", multihop: true, extended: true},
	} {
		e := encoder{local: address(c.local), adjacent: !c.multihop}
		e.families, e.extendedNextHop = []wire.Family{wire.RF_IPv4_UC, wire.RF_IPv6_UC}, c.extended
		if hop, problem := e.nextHop(Route{VIP: address(c.vip), Link: c.link}); hop != address(c.want) || problem != (Problem{}) {
			t.Errorf("%s: got %v and %q, want %s", name, hop, problem, c.want)
		}
	}
}
