package loader

import (
	"encoding/binary"
	"net/netip"
	"slices"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"

	"github.com/xdplb/xdplb/loader/table"
)

// Hosts are numbered, and the number ends each of their addresses.
const (
	hostVIP      = 10
	hostSelf     = 11 // The other members follow.
	hostClient   = 200
	hostRouter   = 201
	hostStranger = 202

	markRouted = 152
	markLast   = 191
	markTry    = 160
	markMiss   = 176
)

type family string

const (
	ipv4 family = "IPv4"
	ipv6 family = "IPv6"
)

var (
	families  = []family{ipv4, ipv6}
	broadcast = table.MAC{0xff, 0xff, 0xff, 0xff, 0xff, 0xff}
)

func (f family) address(host byte) netip.Addr {
	if f == ipv4 {
		return netip.AddrFrom4([4]byte{192, 0, 2, host})
	}
	return netip.AddrFrom16([16]byte{0x20, 0x01, 0x0d, 0xb8, 15: host})
}

func familyOf(address netip.Addr) family {
	return map[bool]family{true: ipv4, false: ipv6}[address.Is4()]
}

// prober is the source of path probes.
func (f family) prober() netip.Addr {
	return netip.MustParseAddr(map[family]string{ipv4: "192.0.0.8", ipv6: "100::1"}[f])
}

func (f family) endpoint(host byte, port uint16) netip.AddrPort {
	return netip.AddrPortFrom(f.address(host), port)
}

func (f family) headerSize() int {
	if f == ipv4 {
		return 20
	}
	return 40
}

const ethernetSize, fragmentHeaderSize = 14, 8

func mac(host byte) table.MAC         { return table.MAC{2, 0, 0, 0, 0, host} }
func member(host byte) table.MemberID { return table.MemberID{Addr: ipv4.address(host)} }

// A packet is an IP packet in its frame. Expected output is built anew from one, lengths and
// checksums included, and never patched from the input.
type packet struct {
	fromMAC, toMAC table.MAC
	from, to       netip.AddrPort
	ttl            uint8
	protocol       layers.IPProtocol

	syn, ack, rst, fin bool
	seq, ackSeq        uint32 // The first also identifies fragments.
	mss                uint16
	icmp               [2]uint8 // type and code
	payload            []byte

	options  int // IPv4 option words, or IPv6 extension headers
	fragment fragment
}

type fragment int

const (
	whole fragment = iota
	firstFragment
	laterFragment
)

// segment returns what a client sends to the VIP on an established connection.
func (f family) segment(clientPort, port uint16) packet {
	return packet{
		fromMAC: mac(hostRouter), toMAC: mac(hostSelf), ttl: 64, protocol: layers.IPProtocolTCP,
		from: f.endpoint(hostClient, clientPort), to: f.endpoint(hostVIP, port), ack: true, seq: 1, ackSeq: 1,
	}
}

func (p packet) asSYN() packet {
	p.syn, p.ack, p.ackSeq = true, false, 0
	return p
}

func (p packet) asUDP() packet {
	p.protocol, p.syn = layers.IPProtocolUDP, false
	return p
}

func (p packet) as(piece fragment) packet {
	p.fragment = piece
	return p
}

// reversed swaps the addresses and ports.
func (p packet) reversed() packet {
	p.from, p.to = p.to, p.from
	return p
}

func (p packet) opens() bool { return p.syn && !p.ack && !p.rst }

// sent returns the packet on its way between two hosts.
func (p packet) sent(from, to byte, ttl uint8) packet {
	p.fromMAC, p.toMAC, p.ttl = mac(from), mac(to), ttl
	return p
}

// mapped returns an IPv4 packet as an IPv6 one, between the ::ffff:a.b.c.d forms of its addresses.
func (p packet) mapped() packet {
	for _, end := range []*netip.AddrPort{&p.from, &p.to} {
		*end = netip.AddrPortFrom(netip.AddrFrom16(end.Addr().As16()), end.Port())
	}
	return p
}

// icmpError returns a router's complaint about the reply to a segment or a datagram.
func (f family) icmpError(about packet, icmpType uint8) packet {
	quoted := f.headerSize() + 8
	if f == ipv6 && about.fragment != whole {
		quoted += fragmentHeaderSize
	}
	return packet{
		fromMAC: mac(hostRouter), toMAC: mac(hostSelf), ttl: 255, protocol: f.icmp(), icmp: [2]uint8{icmpType},
		from: f.endpoint(hostRouter, 0), to: f.endpoint(hostVIP, 0),
		payload: append(make([]byte, 4), about.reversed().bytes()[ethernetSize:][:quoted]...),
	}
}

func (f family) tooBig(about packet) packet {
	return f.icmpError(about, map[family]uint8{ipv4: 3, ipv6: 2}[f])
}

func (f family) icmp() layers.IPProtocol {
	return map[family]layers.IPProtocol{ipv4: layers.IPProtocolICMPv4, ipv6: layers.IPProtocolICMPv6}[f]
}

func (p packet) bytes() []byte {
	ethernet := &layers.Ethernet{SrcMAC: p.fromMAC[:], DstMAC: p.toMAC[:]}
	var frame []byte
	if p.to.Addr().Is4() {
		ip := p.ipv4Header()
		ethernet.EthernetType = layers.EthernetTypeIPv4
		frame = serialize(ip, p.transport(ip))
	} else {
		ip, extensions := p.ipv6Headers()
		ethernet.EthernetType = layers.EthernetTypeIPv6
		frame = serialize(ip, extensions, p.transport(ip))
	}
	return serialize(ethernet, gopacket.Payload(frame))
}

func (p packet) ipv4Header() *layers.IPv4 {
	ip := &layers.IPv4{Version: 4, Id: uint16(p.seq), TTL: p.ttl, Protocol: p.protocol, SrcIP: p.from.Addr().AsSlice(), DstIP: p.to.Addr().AsSlice()}
	ip.Options = slices.Repeat([]layers.IPv4Option{{OptionType: 1, OptionLength: 1}}, 4*p.options)
	switch p.fragment {
	case firstFragment:
		ip.Flags = layers.IPv4MoreFragments
	case laterFragment:
		ip.FragOffset = 1
	default:
		ip.Flags = layers.IPv4DontFragment
	}
	return ip
}

func (p packet) ipv6Headers() (ip *layers.IPv6, extensions gopacket.Payload) {
	next := p.protocol
	prepend := func(kind layers.IPProtocol, rest ...byte) {
		extensions, next = slices.Concat([]byte{byte(next)}, rest, extensions), kind
	}
	switch p.fragment {
	case firstFragment:
		prepend(layers.IPProtocolIPv6Fragment, binary.BigEndian.AppendUint32([]byte{0, 0, 1}, p.seq)...)
	case laterFragment:
		prepend(layers.IPProtocolIPv6Fragment, binary.BigEndian.AppendUint32([]byte{0, 0, 8}, p.seq)...)
	default:
	}
	for range p.options {
		prepend(layers.IPProtocolIPv6Destination, append([]byte{1, 1, 12}, make([]byte, 12)...)...)
	}
	return &layers.IPv6{Version: 6, HopLimit: p.ttl, NextHeader: next, SrcIP: p.from.Addr().AsSlice(), DstIP: p.to.Addr().AsSlice()}, extensions
}

func (p packet) transport(ip gopacket.NetworkLayer) gopacket.Payload {
	var header interface {
		gopacket.SerializableLayer
		SetNetworkLayerForChecksum(gopacket.NetworkLayer) error
	}
	switch p.protocol {
	case layers.IPProtocolICMPv4:
		// The layer includes the four bytes after the checksum, of which only an MTU is ever set.
		icmp := &layers.ICMPv4{TypeCode: layers.CreateICMPv4TypeCode(p.icmp[0], p.icmp[1]), Seq: binary.BigEndian.Uint16(p.payload[2:])}
		return serialize(icmp, gopacket.Payload(p.payload[4:]))
	case layers.IPProtocolICMPv6:
		header = &layers.ICMPv6{TypeCode: layers.CreateICMPv6TypeCode(p.icmp[0], p.icmp[1])}
	case layers.IPProtocolUDP:
		header = &layers.UDP{SrcPort: layers.UDPPort(p.from.Port()), DstPort: layers.UDPPort(p.to.Port())}
	default:
		tcp := &layers.TCP{
			SrcPort: layers.TCPPort(p.from.Port()), DstPort: layers.TCPPort(p.to.Port()),
			SYN: p.syn, ACK: p.ack, RST: p.rst, FIN: p.fin, Seq: p.seq, Ack: p.ackSeq, Window: 1000,
		}
		if p.mss != 0 {
			tcp.Options = []layers.TCPOption{{OptionType: layers.TCPOptionKindMSS, OptionData: binary.BigEndian.AppendUint16(nil, p.mss)}}
		}
		header = tcp
	}
	if err := header.SetNetworkLayerForChecksum(ip); err != nil {
		panic(err)
	}
	return serialize(header, gopacket.Payload(p.payload))
}

func serialize(parts ...gopacket.SerializableLayer) []byte {
	buffer := gopacket.NewSerializeBuffer()
	if err := gopacket.SerializeLayers(buffer, gopacket.SerializeOptions{FixLengths: true, ComputeChecksums: true}, parts...); err != nil {
		panic(err)
	}
	return buffer.Bytes()
}

func arpFrame(operation uint16, sender byte, senderIP netip.Addr, to, targetMAC table.MAC, targetIP netip.Addr) []byte {
	from := mac(sender)
	return serialize(
		&layers.Ethernet{SrcMAC: from[:], DstMAC: to[:], EthernetType: layers.EthernetTypeARP},
		&layers.ARP{
			AddrType: layers.LinkTypeEthernet, Protocol: layers.EthernetTypeIPv4, Operation: operation,
			SourceHwAddress: from[:], SourceProtAddress: senderIP.AsSlice(),
			DstHwAddress: targetMAC[:], DstProtAddress: targetIP.AsSlice(),
		})
}

// unpadded returns an IP frame as a virtual link carries it, without Ethernet's padding.
func unpadded(frame []byte) []byte {
	if ip, isIP := readFrame(frame); isIP {
		return frame[:ip.declaredEnd()]
	}
	return frame
}

func tagged(frame []byte) []byte {
	return slices.Insert(slices.Clone(frame), 12, 0x81, 0x00, 0, 5)
}

// prioritised tags a frame with the highest priority, and no VLAN.
func prioritised(frame []byte) []byte {
	return slices.Insert(slices.Clone(frame), 12, 0x81, 0x00, 0xe0, 0)
}
