package table

import (
	"net/netip"
	"slices"
)

// An MTU is the size of the largest IP packet that something carries.
type MTU uint16

// TunnelOverhead is what wrapping adds to a packet on its way to an address.
func TunnelOverhead(to netip.Addr) MTU {
	const ipv4, ipv6, udp, tunnelHeader = 20, 40, 8, 24
	if to.Is4() {
		return ipv4 + udp + tunnelHeader
	}
	return ipv6 + udp + tunnelHeader
}

// A Tunnel leads to another member's own address. The MAC is that member's or a router's.
type Tunnel struct {
	Address netip.Addr `json:"address"`
	MAC     MAC        `json:"mac"`
	MTU     MTU        `json:"mtu"`
}

// A TunnelKey is struct tunnel_key in bpf/tables.h. The zero value is no key.
type TunnelKey struct {
	Mixing [2]uint64  `json:"-"`
	Pads   [22]uint32 `json:"-"`
}

// String keeps the key out of logs.
func (TunnelKey) String() string { return "(secret)" }

// LeastTunnelMTU returns that of the narrowest tunnel to a station, or zero if there is none.
func (v VIP) LeastTunnelMTU() (least MTU) {
	for _, station := range v.Stations {
		if station.TunnelMTU != 0 && (least == 0 || station.TunnelMTU < least) {
			least = station.TunnelMTU
		}
	}
	return least
}

// Station returns a member's.
func (v VIP) Station(member MemberID) (Station, bool) {
	if i := slices.IndexFunc(v.Stations, func(s Station) bool { return s.Member == member }); i >= 0 {
		return v.Stations[i], true
	}
	return Station{}, false
}

// Tunnels reports whether this node wraps any of the VIP's packets.
func (v VIP) Tunnels() bool { return v.LeastTunnelMTU() != 0 || v.ReplyVia != Tunnel{} }

// LeastReplyMTU is LeastTunnelMTU among the stations that are BothWays. This node's replies may have to take one of
// those once it is not the holder.
func (v VIP) LeastReplyMTU() MTU {
	v.Stations = slices.DeleteFunc(slices.Clone(v.Stations), func(s Station) bool { return !s.BothWays })
	return v.LeastTunnelMTU()
}

// Tunnels reports whether this node wraps any packets.
func (t Table) Tunnels() bool { return slices.ContainsFunc(t.VIPs, VIP.Tunnels) }
