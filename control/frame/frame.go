// Package frame builds and sends the few packets that the agent can't leave to the kernel: those to
// a chosen MAC, and those from a VIP.
package frame

import (
	"encoding/binary"
	"math/rand/v2"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/xdplb/xdplb/loader/table"
)

// Header sizes, in bytes.
const (
	EthernetSize = 14
	IPv6Size     = 40

	ipv4Size = 20
	udpSize  = 8
	tcpSize  = 20
)

const (
	// DefaultTTL is that of an ordinary packet.
	DefaultTTL = 64
	// FirstTry is the TTL of a try at the first step of a walk. See bpf/wire.h.
	FirstTry = 160
	// FirstMiss is that of its miss.
	FirstMiss = 176
	// LastMiss ends a walk. A segment that nobody took has it on its way to the stack.
	LastMiss = 191
	// networkControl is the traffic class that switches queue ahead of bulk data.
	networkControl = 0xc0
)

// Broadcast is the MAC of every machine on a segment.
var Broadcast = table.MAC{0xff, 0xff, 0xff, 0xff, 0xff, 0xff}

// Multicast returns the MAC of an IPv6 multicast group.
func Multicast(group netip.Addr) table.MAC {
	bytes := group.As16()
	return table.MAC{0x33, 0x33, bytes[12], bytes[13], bytes[14], bytes[15]}
}

// An EtherType says what a frame carries.
type EtherType uint16

// The types that the agent sends.
const (
	ARP  EtherType = unix.ETH_P_ARP
	IPv4 EtherType = unix.ETH_P_IP
	IPv6 EtherType = unix.ETH_P_IPV6
)

// TypeOf returns the type of a frame that carries a packet to the address.
func TypeOf(address netip.Addr) EtherType {
	if address.Is4() {
		return IPv4
	}
	return IPv6
}

// Ethernet wraps a payload in a frame.
func Ethernet(from, to table.MAC, kind EtherType, payload []byte) []byte {
	frame := append(append(make([]byte, 0, EthernetSize+len(payload)), to[:]...), from[:]...)
	return append(binary.BigEndian.AppendUint16(frame, uint16(kind)), payload...)
}

// UDP returns an IP packet with a datagram in it.
func UDP(from, to netip.AddrPort, payload []byte) []byte {
	return UDPWithTTL(from, to, DefaultTTL, payload)
}

// UDPWithTTL is UDP with another TTL than the default.
func UDPWithTTL(from, to netip.AddrPort, ttl uint8, payload []byte) []byte {
	datagram := appendPorts(make([]byte, 0, udpSize+len(payload)), from, to)
	datagram = binary.BigEndian.AppendUint16(datagram, uint16(udpSize+len(payload)))
	datagram = append(append(datagram, 0, 0), payload...)

	sum := transportChecksum(from.Addr(), to.Addr(), unix.IPPROTO_UDP, datagram)
	if sum == 0 {
		sum = 0xffff // Zero would mean that there is none.
	}
	binary.BigEndian.PutUint16(datagram[6:], sum)
	return IP(from.Addr(), to.Addr(), unix.IPPROTO_UDP, ttl, datagram)
}

// TCPFlags are a segment's control bits.
type TCPFlags uint16

// The flags that the agent sets.
const (
	SYN TCPFlags = 0x02
	RST TCPFlags = 0x04
	ACK TCPFlags = 0x10
)

// TCP returns an IP packet with a segment in it, whose sequence and acknowledgement numbers are random.
func TCP(from, to netip.AddrPort, flags TCPFlags, ttl uint8, payload []byte) []byte {
	return tcp(from, to, flags, ttl, rand.Uint64(), payload)
}

// NumberedTCP returns an IP packet with an empty segment in it, which acknowledges nothing.
func NumberedTCP(from, to netip.AddrPort, flags TCPFlags, ttl uint8, sequence uint32) []byte {
	return tcp(from, to, flags, ttl, uint64(sequence)<<32, nil)
}

// Keepalive returns an IP packet that repeats the last acknowledged byte's number, which the other end answers with an ACK.
func Keepalive(from, to netip.AddrPort, unacknowledged, expected uint32) []byte {
	return tcp(from, to, ACK, DefaultTTL, uint64(unacknowledged-1)<<32|uint64(expected), nil)
}

// tcp takes the sequence and acknowledgement numbers as one.
func tcp(from, to netip.AddrPort, flags TCPFlags, ttl uint8, numbers uint64, payload []byte) []byte {
	const headerLength, window = tcpSize / 4 << 12, 0xffff

	segment := appendPorts(make([]byte, 0, tcpSize), from, to)
	segment = binary.BigEndian.AppendUint64(segment, numbers)
	segment = binary.BigEndian.AppendUint16(segment, headerLength|uint16(flags))
	segment = binary.BigEndian.AppendUint16(segment, window)
	segment = append(segment[:tcpSize], payload...)
	binary.BigEndian.PutUint16(segment[16:], transportChecksum(from.Addr(), to.Addr(), unix.IPPROTO_TCP, segment))
	return IP(from.Addr(), to.Addr(), unix.IPPROTO_TCP, ttl, segment)
}

// IP puts the header of the addresses' family before a payload.
func IP(from, to netip.Addr, protocol, ttl uint8, payload []byte) []byte {
	packet := make([]byte, 0, IPv6Size+len(payload))
	if to.Is4() {
		const versionAndLength, dontFragment = 4<<4 | ipv4Size/4, 0x40
		packet = binary.BigEndian.AppendUint16(append(packet, versionAndLength, networkControl), uint16(ipv4Size+len(payload)))
		packet = append(packet, 0, 0, dontFragment, 0, ttl, protocol, 0, 0)
		packet = append(append(packet, from.AsSlice()...), to.AsSlice()...)
		binary.BigEndian.PutUint16(packet[10:], finish(add(0, packet)))
	} else {
		packet = binary.BigEndian.AppendUint32(packet, 6<<28|networkControl<<20)
		packet = append(binary.BigEndian.AppendUint16(packet, uint16(len(payload))), protocol, ttl)
		packet = append(append(packet, from.AsSlice()...), to.AsSlice()...)
	}
	return append(packet, payload...)
}

func appendPorts(header []byte, from, to netip.AddrPort) []byte {
	return binary.BigEndian.AppendUint16(binary.BigEndian.AppendUint16(header, from.Port()), to.Port())
}

func transportChecksum(from, to netip.Addr, protocol uint8, segment []byte) uint16 {
	pseudoHeader := add(add(uint32(protocol)+uint32(len(segment)), from.AsSlice()), to.AsSlice())
	return finish(add(pseudoHeader, segment))
}

func add(sum uint32, data []byte) uint32 {
	for i, b := range data {
		sum += uint32(b) << (8 * (1 - i%2))
	}
	return sum
}

func finish(sum uint32) uint16 {
	for sum > 0xffff {
		sum = sum&0xffff + sum>>16
	}
	return ^uint16(sum)
}

// Source returns the interface's address in the family of another, or else the unspecified one.
func Source(link table.Link, to netip.Addr) netip.Addr {
	switch {
	case to.Is4() && link.IPv4.IsValid():
		return link.IPv4
	case to.Is4():
		return netip.IPv4Unspecified()
	case link.IPv6.IsValid():
		return link.IPv6
	default:
		return netip.IPv6Unspecified()
	}
}
