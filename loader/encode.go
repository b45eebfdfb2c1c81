package loader

import (
	"errors"
	"fmt"
	"hash/crc32"
	"net/netip"

	"github.com/xdplb/xdplb/loader/table"
)

// noLink is the link of a VIP that no attached program serves.
const noLink = 0xff

// encode fills in all of a zeroed table but its services' row sets and lanes.
func (l layout) encode(t table.Table, raw *bpfTable) error {
	raw.Self, raw.NatPorts = uint8(max(l.nodes.index(t.Self), 0)), encodePorts(t.NATPorts)
	for i, key := range t.TunnelKeys {
		raw.TunnelKeys[i] = bpfTunnelKey{Mixing: key.Mixing, Pads: key.Pads}
	}
	for _, link := range t.Links {
		raw.Links[l.links.index(link.Index)] = bpfLink{
			Ifindex: uint32(link.Index),
			Mac:     encodeMAC(link.MAC),
			Ipv4:    encodeAddress(link.IPv4),
			Ipv6:    encodeAddress(link.IPv6),
		}
	}
	for _, member := range t.Members {
		if !isPlain(member.ID.Addr) {
			return fmt.Errorf("member %s: %w", member.ID, errNotPlain)
		}
		raw.Nodes[l.nodes.index(member.ID)] = bpfNode{Id: encodeAddress(member.ID.Addr), Instance: uint64(member.Instance)}
	}
	// An unused entry has the address ::, which a packet can name.
	for i := range raw.Vips {
		raw.Vips[i].Link = noLink
	}
	for _, vip := range t.VIPs {
		if err := l.encodeVIP(vip, raw); err != nil {
			return fmt.Errorf("VIP %s: %w", vip.Address, err)
		}
	}
	return l.encodeBuckets(raw)
}

func (l layout) encodeVIP(vip table.VIP, raw *bpfTable) error {
	if !isPlain(vip.Address) {
		return errNotPlain
	}
	index := l.vips.index(vip.Address)
	entry := &raw.Vips[index]
	entry.Address, entry.Holder, entry.DropOtherPorts = encodeAddress(vip.Address), vip.Holder, vip.DropOtherPorts
	if link := l.links.index(vip.Link); link >= 0 {
		entry.Link = uint8(link)
	}
	for _, station := range vip.Stations {
		node := l.nodes.index(station.Member)
		if node < 0 {
			return fmt.Errorf("station %s is not a member", station.Member)
		}
		entry.Stations[node] = bpfStation{Mac: encodeMAC(station.MAC), Address: encodeAddress(station.Address), TunnelMtu: uint16(station.TunnelMTU)}
		entry.BothWays[node] = station.BothWays
	}
	entry.LeastTunnelMtu, entry.LeastReplyMtu = uint16(vip.LeastTunnelMTU()), uint16(vip.LeastReplyMTU())
	entry.ReplyVia = bpfStation{Mac: encodeMAC(vip.ReplyVia.MAC), Address: encodeAddress(vip.ReplyVia.Address), TunnelMtu: uint16(vip.ReplyVia.MTU)}

	for _, service := range vip.Services {
		if err := checkFamilies(vip.Address, service); err != nil {
			return err
		}
		dialled := service.PortID().On(vip.Address)
		encoded := &raw.Services[l.services.index(dialled)]
		*encoded = bpfService{
			Key:         uint32(newServiceKey(index, dialled.Port)),
			Name:        encodeName(service.Name),
			Accepting:   service.Accepting,
			Patient:     service.Patient,
			Translating: service.Translating,
			Redirected:  service.Redirected,
			LocalFirst:  service.LocalFirst,
			Passing:     service.Passing,
			Overflows:   len(service.Backends) > table.RowLength,
			Steered:     service.Target != dialled.AddrPort(),
			Target:      encodeEndpoint(service.Target),
			PeerCount:   uint32(min(len(service.Peers), len(encoded.Peers))),
		}
		for i := range encoded.PeerCount {
			encoded.Peers[i] = encodeEndpoint(service.Peers[i])
		}
		for _, backend := range service.Backends {
			node := l.nodes.index(backend.Member)
			if node < 0 || entry.Stations[node] == (bpfStation{}) {
				return fmt.Errorf("backend %s has no station", backend.Member)
			}
			encoded.Roles[node], encoded.NatPorts[node] = uint8(backend.Roles), swapPort(backend.NATPort)
			encoded.Weights[node] = uint16(backend.Weight)
		}
		if dialled.IsUDP() {
			raw.ServesUdp, encoded.HintSalt = true, uint16(crc32.ChecksumIEEE(encoded.Roles[:]))
		}
	}
	return nil
}

var errNotPlain = errors.New("the address is unspecified, has a zone or is IPv4 in IPv6 form")

// isPlain reports whether the next agent will read the address back as it is.
func isPlain(address netip.Addr) bool { return encodeAddress(address).decode() == address }

// checkFamilies refuses an IPv6 address where the dataplane would use only its last four bytes.
func checkFamilies(vip netip.Addr, service table.Service) error {
	for _, endpoint := range append([]netip.AddrPort{service.Target}, service.Peers...) {
		if vip.Is4() && endpoint.Addr().Unmap().Is6() {
			return fmt.Errorf("port %d can't lead to %s, which is IPv6", service.Port, endpoint)
		}
	}
	return nil
}

func (l layout) encodeBuckets(raw *bpfTable) (err error) {
	vips, services := map[int]uint64{}, map[int]uint64{}
	for i, address := range l.vips {
		if address.IsValid() {
			vips[i] = foldAddress(address)
		}
	}
	for i := range raw.Services {
		if key := raw.Services[i].Key; key != 0 {
			services[i] = uint64(key)
		}
	}
	if raw.VipSeed, err = fillBuckets(raw.VipBuckets[:], bpfLimitVIP_BUCKET_BITS, vips); err != nil {
		return err
	}
	raw.ServiceSeed, err = fillBuckets(raw.ServiceBuckets[:], bpfLimitSERVICE_BUCKET_BITS, services)
	return err
}
