package loader

import (
	"encoding/binary"
	"hash/crc32"
	"net/netip"
	"slices"

	"github.com/gopacket/gopacket/layers"

	"github.com/xdplb/xdplb/loader/table"
)

// udpMemory is what datagrams leave behind. No flow lives long enough to end, or is crowded out.
type udpMemory struct {
	udpFlows       map[ends]UDPFlows     // each as it counts
	firstFragments map[uint64]notedPorts // by the highest 12 bits of the digest
}

type notedPorts struct {
	digest          uint64
	client, service uint16
}

func newUDPMemory() udpMemory { return udpMemory{map[ends]UDPFlows{}, map[uint64]notedPorts{}} }

// A piece says which part of which datagram a packet is.
type piece struct {
	fragment
	identification [2]uint16
}

// pastFragmentation moves on to the protocol of the whole datagram. IPv6's fragment header counts only as the first.
func (ip modelIP) pastFragmentation() (_ modelIP, p piece, usable bool) {
	switch {
	case ip.family == ipv4:
		p.identification[0] = binary.BigEndian.Uint16(ip.frame[ip.start+4:])
		if ip.protocol != ip.declaredProtocol() {
			p.fragment = laterFragment
		} else if ip.fragment {
			p.fragment = firstFragment
		}
		ip.protocol, ip.fragment = ip.declaredProtocol(), false
	case ip.protocol != layers.IPProtocolIPv6Fragment:
		ip, usable = ip.pastExtensions()
		return ip, p, usable && !ip.fragment
	case !ip.holds(fragmentHeaderSize):
		return ip, p, false
	default:
		p = piece{firstFragment, [2]uint16{ip.word(4), ip.word(6)}}
		if ip.word(2)/8 != 0 {
			p.fragment = laterFragment
		}
		ip.protocol, ip.body = layers.IPProtocol(ip.frame[ip.body]), ip.body+fragmentHeaderSize
	}
	return ip, p, true
}

// readUDP notes a first fragment's ports, and gives them to the later ones. One that has had no first gets zeros.
func (m *model) readUDP(ip modelIP) (c modelConnection, found bool) {
	ip, p, usable := ip.pastFragmentation()
	c = modelConnection{modelIP: ip, transport: table.UDP, piece: p.fragment}
	if usable && c.piece == whole && c.isError() {
		return c.readError()
	}
	if !usable || c.protocol != layers.IPProtocolUDP || c.piece != laterFragment && !c.holds(udpSize) {
		return c, false
	}

	digest := modelHash(netip.AddrPortFrom(c.source, p.identification[0]), netip.AddrPortFrom(c.destination, p.identification[1]))
	var ports notedPorts
	if c.piece != laterFragment {
		ports = notedPorts{digest, c.word(0), c.word(2)}
	} else if noted := m.firstFragments[digest>>52]; noted.digest == digest {
		ports = noted
	}
	if c.piece == firstFragment {
		m.firstFragments[digest>>52] = ports
	}
	c.ends = ends{netip.AddrPortFrom(c.source, ports.client), netip.AddrPortFrom(c.destination, ports.service)}
	return c, true
}

// isUDPReply is true of any later fragment, which has no port to tell by.
func (m *model) isUDPReply(ip modelIP) bool {
	ip, p, usable := ip.pastFragmentation()
	if !usable || ip.protocol != layers.IPProtocolUDP || !m.table.ServesUDP() {
		return false
	}
	return p.fragment == laterFragment || ip.holds(udpSize) && m.lists(table.UDP.At(netip.AddrPortFrom(ip.source, ip.word(0))))
}

func hintSalt(service table.Service) uint16 {
	if service.Protocol != table.UDP {
		return 0
	}
	var roles [128]byte
	for _, backend := range service.Backends {
		roles[indexOf(backend.Member.As4()[3])] = byte(backend.Roles)
	}
	return uint16(crc32.ChecksumIEEE(roles[:]))
}

func (m *model) hasUDPFlow(c modelConnection) bool { return m.udpFlows[c.ends] != UDPFlows{} }

func (m *model) takeDatagram(c modelConnection) effect {
	if !m.hasUDPFlow(c) {
		m.udpFlows[c.ends] = UDPFlows{New: 1}
		return unchanged(pass, c.frame, "accepted")
	}
	service, _ := m.service(c.dialled())
	row, flow := modelRow(service, modelSlot(c.remote, c.local)), UDPFlows{Lasting: 1}
	if first := slices.IndexFunc(row, func(host byte) bool { return backendOn(service, host).Roles&table.Taker != 0 }); first < 0 || row[first] != m.self() {
		flow.Displaced = 1
	}
	m.udpFlows[c.ends] = flow
	return unchanged(pass, c.frame, "delivered")
}

func (m *model) countUDPFlows() map[netip.AddrPort]UDPFlows {
	counts := map[netip.AddrPort]UDPFlows{}
	for ends, flow := range m.udpFlows {
		sum := counts[ends.local]
		counts[ends.local] = UDPFlows{sum.New + flow.New, sum.Lasting + flow.Lasting, sum.Displaced + flow.Displaced}
	}
	return counts
}
