package source

import (
	"net/netip"
	"reflect"
	"testing"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/control/host"
	"github.com/xdplb/xdplb/control/peers"
	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/internal/agent"
	"github.com/xdplb/xdplb/loader/table"
)

func TestListings(t *testing.T) {
	service := netip.MustParseAddrPort("10.0.0.10:6443")
	own, other, otherFamily := netip.MustParseAddr("10.0.0.11"), netip.MustParseAddr("10.0.0.12"), netip.MustParseAddr("fd00::12")
	network := host.Network{{Addresses: []host.Address{{Prefix: netip.PrefixFrom(own, 24)}}}}
	named, literal := []config.Peer{{Name: "masters"}}, []config.Peer{{Address: other}}
	meaning := func(addresses ...netip.Addr) map[netip.AddrPort][]netip.Addr {
		return map[netip.AddrPort][]netip.Addr{service: addresses}
	}

	for name, c := range map[string]struct {
		role     config.Role
		backends []config.Peer
		resolved peers.List
		want     plan.Listing
	}{
		"the last config's list": {config.RoleMember, literal, peers.List{Complete: true}, plan.Listing{}},
		"during a lookup":        {config.RoleMember, named, peers.List{Backends: meaning()}, plan.Listing{}},
		"after it": {
			config.RoleMember, named, peers.List{Backends: meaning(own, other), Complete: true},
			plan.Listing{Addresses: []netip.Addr{other}, IncludesSelf: true, Complete: true},
		},
		"addresses, while a peer's name fails": {
			config.RoleMember, literal, peers.List{Backends: meaning(other)}, plan.Listing{Addresses: []netip.Addr{other}, Complete: true},
		},
		"a member's peers": {config.RoleMember, nil, peers.List{Addresses: []netip.Addr{other}, Complete: true}, plan.Listing{}},
		"a client's peers": {
			config.RoleClient, nil, peers.List{Addresses: []netip.Addr{other, otherFamily}, Complete: true},
			plan.Listing{Addresses: []netip.Addr{other}, Complete: true},
		},
	} {
		vip := config.VIP{Address: service.Addr(), Services: []config.Service{{Port: service.Port(), Backends: c.backends}}}
		settings := agent.Settings{Config: config.Config{Role: c.role, VIPs: []config.VIP{vip}}}
		facts := agent.Facts{Settings: &settings, Resolved: c.resolved, Place: agent.Place{Network: network}}
		got := listings(&facts)[table.TCP.At(service)]
		if !reflect.DeepEqual(got, c.want) {
			t.Errorf("%s: %+v, want %+v", name, got, c.want)
		}
	}
}
