package main

import (
	"net/netip"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"

	"github.com/xdplb/xdplb/internal/tunnel"
	"github.com/xdplb/xdplb/lab/fleet"
	"github.com/xdplb/xdplb/loader/stopwatch"
	"github.com/xdplb/xdplb/loader/table"
)

const (
	forwardLink table.Ifindex = 1
	forwardPort uint16        = 0x4000 // the first of 64, which differ in the low bits of the high byte
	// The services on these ports have their listener at forwardPort. Netfilter translates the second.
	steeredPort, translatedPort uint16 = 0x3000, 0x3100

	forwardTry, forwardMiss = 160, 176 // marks; see docs/development/wire.md

	manyFlows = 1 << 20

	// Offsets in an IPv4 frame.
	sourceAddressAt, destinationAddressAt = 26, 30
	sourcePortAt, destinationPortAt       = 34, 36
	sequenceAt, acknowledgementAt         = 38, 42
)

var (
	forwardVIP4    = netip.MustParseAddr("192.0.2.200")
	forwardVIP6    = netip.MustParseAddr("2001:db8::200")
	forwardClient4 = netip.MustParseAddrPort("10.0.0.1:20000") // connected to the first service
	forwardClient6 = netip.MustParseAddrPort("[2001:db8:1::1]:20000")
	forwardSelf    = forwardMAC(1)
	forwardRouter  = forwardMAC(99)
)

func forwardMAC(host byte) table.MAC   { return table.MAC{2, 0, 0, 0, 0, host} }
func forwardHost(host byte) netip.Addr { return netip.AddrFrom4([4]byte{192, 0, 2, host}) }

// A forwardView is what a node knows. The first holds the VIP, and its backends are all the others.
type forwardView struct {
	vip      netip.Addr
	self     byte // less one
	services uint16
	backends byte
	nat      bool
	tunnel   table.MTU
	// variety adds a UDP service and two with a target port.
	variety bool
}

func (v forwardView) table(link table.Ifindex) table.Table {
	self := 1 + v.self
	t := table.Table{Links: []table.Link{{Index: link, MAC: forwardMAC(self), IPv4: forwardHost(self)}}, NATPorts: table.AllNATPorts}
	vip := table.VIP{Address: v.vip, Link: link, Holder: self == 1}
	var backends, takers []table.Backend
	for host := byte(1); host <= 1+v.backends; host++ {
		id := table.MemberID{Addr: forwardHost(host)}
		t.Members = append(t.Members, table.Member{ID: id})
		vip.Stations = append(vip.Stations, table.Station{Member: id, Address: id.Addr, MAC: forwardMAC(host), TunnelMTU: v.tunnel})
		backend := table.Backend{Member: id, Roles: table.Ready | table.Fallback | table.Live | table.MayOwn}
		if v.nat {
			backend.Roles, backend.NATPort = table.Ready|table.Fallback|table.NAT, forwardPort
		}
		backends, takers = append(backends, backend), append(takers, table.Backend{Member: id, Roles: table.Taker})
	}
	for i := range v.services {
		port := forwardPort + i<<8
		vip.Services = append(vip.Services, table.Service{
			Port: port, Target: netip.AddrPortFrom(v.vip, port), Backends: backends[1:], Translating: v.nat,
		})
	}
	if target := netip.AddrPortFrom(v.vip, forwardPort); v.variety {
		vip.Services = append(vip.Services,
			table.Service{Port: forwardPort, Protocol: table.UDP, Target: netip.AddrPortFrom(forwardHost(self), forwardPort), Backends: takers[1:]},
			table.Service{Port: steeredPort, Target: target, Backends: backends[1:]},
			table.Service{Port: translatedPort, Target: target, Backends: backends[1:]})
	}
	t.Self, t.VIPs, t.TunnelKeys = t.Members[v.self].ID, []table.VIP{vip}, tunnel.Keys([][]byte{[]byte(fleet.Key)})
	return t
}

// A forwardSegment describes a stream of minimal TCP segments, or UDP datagrams, to the holder.
type forwardSegment struct {
	sender   table.MAC
	ttl      uint8
	from, to netip.AddrPort
	syn, ack bool
	udp      bool
	// atOwner sends it to the second node instead.
	atOwner bool
	// burst has every segment acknowledge the same byte, as an upload's do, which spares the owner its lookup.
	burst bool

	manyFlows, manyPorts bool // for IPv4
}

// forwardFlow is a client's segment in mid-connection.
var forwardFlow = forwardSegment{sender: forwardRouter, ttl: 64, from: forwardClient4, to: netip.AddrPortFrom(forwardVIP4, forwardPort), ack: true}

func (s forwardSegment) with(change func(*forwardSegment)) forwardSegment {
	change(&s)
	return s
}

func (s forwardSegment) between(clientPort, port uint16) forwardSegment {
	s.from, s.to = netip.AddrPortFrom(s.from.Addr(), clientPort), netip.AddrPortFrom(s.to.Addr(), port)
	return s
}

type transportLayer interface {
	gopacket.SerializableLayer
	SetNetworkLayerForChecksum(gopacket.NetworkLayer) error
}

type networkLayer interface {
	gopacket.NetworkLayer
	gopacket.SerializableLayer
}

func (s forwardSegment) stream() (stream stopwatch.Stream) {
	from, to := s.from.Addr().AsSlice(), s.to.Addr().AsSlice()
	ethernet := &layers.Ethernet{SrcMAC: s.sender[:], DstMAC: forwardSelf[:], EthernetType: layers.EthernetTypeIPv4}
	if owner := forwardMAC(2); s.atOwner {
		ethernet.DstMAC = owner[:]
	}
	protocol := layers.IPProtocolTCP
	var transport transportLayer = &layers.TCP{
		SrcPort: layers.TCPPort(s.from.Port()), DstPort: layers.TCPPort(s.to.Port()), SYN: s.syn, ACK: s.ack, Ack: 1, Window: 1024,
	}
	if s.udp {
		protocol, transport = layers.IPProtocolUDP, &layers.UDP{SrcPort: layers.UDPPort(s.from.Port()), DstPort: layers.UDPPort(s.to.Port())}
	}
	var ip networkLayer = &layers.IPv4{Version: 4, TTL: s.ttl, Protocol: protocol, SrcIP: from, DstIP: to}
	if s.to.Addr().Is6() {
		ethernet.EthernetType = layers.EthernetTypeIPv6
		ip = &layers.IPv6{Version: 6, HopLimit: s.ttl, NextHeader: protocol, SrcIP: from, DstIP: to}
	}

	// A frame that failed to build would fail its lap.
	buffer := gopacket.NewSerializeBuffer()
	_ = transport.SetNetworkLayerForChecksum(ip)
	_ = gopacket.SerializeLayers(buffer, gopacket.SerializeOptions{FixLengths: true, ComputeChecksums: true}, ethernet, ip, transport)
	stream.Frame = buffer.Bytes()

	// Checksums do not follow these bits. No XDP program reads them.
	if s.manyFlows {
		copy(stream.Varied[sourceAddressAt:], []byte{0, 0xff, 0xff, 0x0f})
	}
	if s.manyPorts {
		stream.Varied[destinationPortAt] = 0x3f
	}
	return stream
}
