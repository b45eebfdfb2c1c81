package loader

import (
	"net/netip"

	"github.com/xdplb/xdplb/loader/table"
)

// decode is the inverse of encode. Lists come back ordered by their keys.
func (l layout) decode(raw *bpfTable) table.Table {
	t := table.Table{Self: l.nodes[int(raw.Self)%len(l.nodes)], NATPorts: raw.NatPorts.decode()}
	for i, key := range raw.TunnelKeys {
		t.TunnelKeys[i] = key.decode()
	}
	for _, i := range sortedEntries(l.links, func(a, b table.Ifindex) int { return int(a - b) }) {
		link := &raw.Links[i]
		t.Links = append(t.Links, table.Link{Index: l.links[i], MAC: link.Mac.decode(), IPv4: link.Ipv4.decode(), IPv6: link.Ipv6.decode()})
	}
	nodes := sortedEntries(l.nodes, table.MemberID.Compare)
	for _, i := range nodes {
		t.Members = append(t.Members, table.Member{ID: l.nodes[i], Instance: table.Instance(raw.Nodes[i].Instance)})
	}
	for _, i := range sortedEntries(l.vips, netip.Addr.Compare) {
		t.VIPs = append(t.VIPs, l.decodeVIP(raw, i, nodes))
	}
	return t
}

func (k *bpfTunnelKey) decode() table.TunnelKey {
	return table.TunnelKey{Mixing: k.Mixing, Pads: k.Pads}
}

func (l layout) decodeVIP(raw *bpfTable, index int, nodes []int) table.VIP {
	entry := &raw.Vips[index]
	vip := table.VIP{Address: l.vips[index], Holder: entry.Holder, DropOtherPorts: entry.DropOtherPorts}
	vip.ReplyVia = table.Tunnel{Address: entry.ReplyVia.Address.decode(), MAC: entry.ReplyVia.Mac.decode(), MTU: table.MTU(entry.ReplyVia.TunnelMtu)}
	if int(entry.Link) < len(l.links) {
		vip.Link = l.links[entry.Link]
	}
	for _, node := range nodes {
		if station := entry.Stations[node]; station != (bpfStation{}) {
			vip.Stations = append(vip.Stations, table.Station{
				Member: l.nodes[node], Address: station.Address.decode(), MAC: station.Mac.decode(),
				TunnelMTU: table.MTU(station.TunnelMtu), BothWays: entry.BothWays[node],
			})
		}
	}
	for _, i := range sortedEntries(l.services, table.ServiceID.Compare) {
		if l.services[i].VIP == vip.Address {
			vip.Services = append(vip.Services, l.decodeService(&raw.Services[i], nodes))
		}
	}
	return vip
}

func (l layout) decodeService(raw *bpfService, nodes []int) table.Service {
	port := serviceKey(raw.Key).port()
	service := table.Service{
		Name:        decodeName(raw.Name[:]),
		Port:        port.Number,
		Protocol:    port.Protocol,
		Target:      raw.Target.decode(),
		Redirected:  raw.Redirected,
		Accepting:   raw.Accepting,
		Patient:     raw.Patient,
		Translating: raw.Translating,
		LocalFirst:  raw.LocalFirst,
		Passing:     raw.Passing,
	}
	for _, node := range nodes {
		if roles := table.Roles(raw.Roles[node]); roles != 0 {
			service.Backends = append(service.Backends, table.Backend{
				Member: l.nodes[node], Roles: roles, NATPort: swapPort(raw.NatPorts[node]), Weight: table.Weight(raw.Weights[node]),
			})
		}
	}
	for _, peer := range raw.Peers[:min(int(raw.PeerCount), len(raw.Peers))] {
		service.Peers = append(service.Peers, peer.decode())
	}
	return service
}
