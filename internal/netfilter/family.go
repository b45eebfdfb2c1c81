package netfilter

import (
	"net/netip"
	"slices"

	"github.com/google/nftables"
)

// A family is IPv4 or IPv6.
type family struct {
	table *nftables.Table
	// The files that say whether br_netfilter is on, and which legacy tables are loaded.
	bridgeSwitch, legacyTables string
	// These are offsets in its header.
	ttl, source, destination uint32
}

var (
	ipv4 = &family{
		table:        &nftables.Table{Family: nftables.TableFamilyIPv4, Name: tableName},
		bridgeSwitch: "/proc/sys/net/bridge/bridge-nf-call-iptables", legacyTables: "/proc/net/ip_tables_names", ttl: 8, source: 12, destination: 16,
	}
	ipv6 = &family{
		table:        &nftables.Table{Family: nftables.TableFamilyIPv6, Name: tableName},
		bridgeSwitch: "/proc/sys/net/bridge/bridge-nf-call-ip6tables", legacyTables: "/proc/net/ip6_tables_names", ttl: 7, source: 8, destination: 24,
	}
)

func familyOf(address netip.Addr) *family {
	if address.Is4() {
		return ipv4
	}
	return ipv6
}

// among returns the VIPs of the family.
func (f *family) among(vips []VIP) []VIP {
	return slices.DeleteFunc(slices.Clone(vips), func(vip VIP) bool { return familyOf(vip.Address) != f })
}
