package host

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/loader/table"
)

func ethernet(index table.Ifindex, name string, carrier bool, prefixes ...string) Interface {
	device := Interface{Index: index, Name: name, MAC: table.MAC{2, 0, 0, 0, 0, byte(index)}, Ethernet: true, Carrier: carrier}
	for _, prefix := range prefixes {
		text, temporary := strings.CutSuffix(prefix, " temporary")
		device.Addresses = append(device.Addresses, Address{netip.MustParsePrefix(text), !temporary})
		device.addSubnet(netip.MustParsePrefix(text))
	}
	return device
}

func TestLocate(t *testing.T) {
	network := Network{
		ethernet(2, "unplugged", false, "10.0.0.9/24"),
		ethernet(3, "lan", true, "192.168.1.5/24", "10.0.0.10/32", "10.0.0.11/24", "fd00::beef/64 temporary", "fd00::11/64"),
		ethernet(4, "bare", true),
		{Index: 5, Name: "tunnel", Addresses: []Address{{netip.MustParsePrefix("198.51.100.1/24"), true}}},
	}
	for _, tc := range []struct {
		vip, named string
		earlier    table.Ifindex
		want       string
	}{
		{vip: "10.0.0.10", want: "lan 10.0.0.11"}, // Neither the VIP itself nor the first address.
		{vip: "10.0.0.10", earlier: 2, want: "unplugged 10.0.0.9"},
		{vip: "fd00::10", want: "lan fd00::11"},
		{vip: "fd01::10", named: "unplugged", want: "unplugged 10.0.0.9"},
		{vip: "198.51.100.10", want: "no interface has a subnet"},
		{vip: "198.51.100.10", named: "tunnel", want: "not Ethernet"},
		{vip: "10.0.0.10", named: "bare", want: "no address of its own"},
		{vip: "10.0.0.10", named: "eth9", want: `one of "unplugged" (10.0.0.9/24), "lan"`},
		{vip: "10.0.0.255", want: "network or broadcast"},
		{vip: "fd00::", want: "network or broadcast"},
	} {
		vip := netip.MustParseAddr(tc.vip)
		previous := table.Table{VIPs: []table.VIP{{Address: vip, Link: tc.earlier}}}
		sites, problems := network.Locate(config.Config{VIPs: []config.VIP{{Address: vip, Interface: tc.named}}}, previous)
		if got := fmt.Sprint(sites[vip].Interface.Name, " ", sites[vip].Address, problems); !strings.Contains(got, tc.want) {
			t.Errorf("%+v: got %s", tc, got)
		}
	}
}

func TestOnlyAnAddressInNoSubnetGuessesAtItsNeighbours(t *testing.T) {
	for _, tc := range []struct {
		own, other string
		want       bool
	}{
		{"10.0.0.11/24", "10.0.0.12", true},
		{"10.0.0.11/24", "10.0.1.12", false},
		{"10.0.0.11/32", "10.0.1.12", true},
		{"10.0.0.11/32", "10.1.0.12", false},
		{"fd00::11/128", "fd00::12", true},
		{"fd00::11/128", "fd01::12", false},
	} {
		if got := ethernet(2, "lan", true, tc.own).MayNeighbour(netip.MustParseAddr(tc.other)); got != tc.want {
			t.Errorf("%+v: got %t", tc, got)
		}
	}
}
