package loader

import (
	"encoding/binary"
	"net/netip"
	"slices"

	"github.com/gopacket/gopacket/layers"

	"github.com/xdplb/xdplb/loader/table"
)

func receiverOf(frame []byte) table.MAC { return table.MAC(frame) }
func senderOf(frame []byte) table.MAC   { return table.MAC(frame[6:]) }
func isGroup(address table.MAC) bool    { return address[0]&1 != 0 }

func readAddress(raw []byte) netip.Addr {
	address, _ := netip.AddrFromSlice(raw)
	return address
}

// A modelIP is an IP header. Its offsets count from the start of the frame.
type modelIP struct {
	frame               []byte
	family              family
	start, body         int
	addresses           span
	source, destination netip.Addr
	ttl                 uint8
	protocol            layers.IPProtocol // of the header at body, which a later fragment lacks
	fragment            bool
}

type span struct{ from, to int }

func familyOfFrame(frame []byte) (f family, isIP bool) {
	kind := layers.EthernetType(binary.BigEndian.Uint16(frame[12:]))
	f, isIP = map[layers.EthernetType]family{layers.EthernetTypeIPv4: ipv4, layers.EthernetTypeIPv6: ipv6}[kind]
	return f, isIP
}

func readFrame(frame []byte) (modelIP, bool) {
	f, isIP := familyOfFrame(frame)
	if !isIP {
		return modelIP{}, false
	}
	return f.readIP(frame, ethernetSize)
}

func (f family) readIP(frame []byte, start int) (ip modelIP, usable bool) {
	if len(frame) < start+f.headerSize() {
		return ip, false
	}
	header := frame[start:]
	ip = modelIP{frame: frame, family: f, start: start}
	if f == ipv4 {
		const moreFragments, offset = 0x2000, 0x1fff
		fragment := binary.BigEndian.Uint16(header[6:])
		ip.ttl, ip.protocol, ip.fragment = header[8], layers.IPProtocol(header[9]), fragment&moreFragments != 0
		ip.addresses, ip.body = span{start + 12, start + 20}, start+int(header[0]%16)*4
		usable = header[0]/16 == 4 && header[0]%16 >= 5
		if fragment&offset != 0 {
			ip.protocol = layers.IPProtocolNoNextHeader
		}
	} else {
		ip.ttl, ip.protocol = header[7], layers.IPProtocol(header[6])
		ip.addresses, ip.body = span{start + 8, start + 40}, start+40
		usable = header[0]/16 == 6 && binary.BigEndian.Uint32(header[24:]) != 0
	}
	both := frame[ip.addresses.from:ip.addresses.to]
	ip.source, ip.destination = readAddress(both[:len(both)/2]), readAddress(both[len(both)/2:])
	return ip, usable
}

// holds reports whether that many bytes follow the headers.
func (ip modelIP) holds(size int) bool { return ip.body+size <= len(ip.frame) }

func (ip modelIP) declaredEnd() int {
	if ip.family == ipv4 {
		return ip.start + int(binary.BigEndian.Uint16(ip.frame[ip.start+2:]))
	}
	return ip.start + 40 + int(binary.BigEndian.Uint16(ip.frame[ip.start+4:]))
}

func (ip modelIP) declaredProtocol() layers.IPProtocol {
	return layers.IPProtocol(ip.frame[ip.start+map[family]int{ipv4: 9, ipv6: 6}[ip.family]])
}

func (ip modelIP) word(offset int) uint16 { return binary.BigEndian.Uint16(ip.frame[ip.body+offset:]) }

func (ip modelIP) isTry() bool  { return ip.ttl >= markTry && ip.ttl < markMiss }
func (ip modelIP) isMiss() bool { return ip.ttl >= markMiss && ip.ttl < markMiss+16 }

func (ip modelIP) pastExtensions() (_ modelIP, usable bool) {
	extensions := []layers.IPProtocol{layers.IPProtocolIPv6HopByHop, layers.IPProtocolIPv6Routing, layers.IPProtocolIPv6Destination, layers.IPProtocolIPv6Fragment}
	for count := 0; count < 4 && ip.family == ipv6 && slices.Contains(extensions, ip.protocol); count++ {
		if !ip.holds(8) {
			return ip, false
		}
		size := 8 + 8*int(ip.frame[ip.body+1])
		if ip.protocol == layers.IPProtocolIPv6Fragment {
			if ip.word(2)/8 != 0 {
				return ip, false
			}
			size, ip.fragment = 8, true
		}
		ip.protocol, ip.body = layers.IPProtocol(ip.frame[ip.body]), ip.body+size
	}
	return ip, true
}

// The ends of a connection, as this node's stack would name them.
type ends struct{ remote, local netip.AddrPort }

// A modelConnection is a segment or a UDP datagram, or an ICMP error about one.
type modelConnection struct {
	modelIP
	ends
	transport table.Protocol
	piece     fragment // of a UDP datagram
	quoted    modelIP
}

// readConnection finds only TCP's.
func (ip modelIP) readConnection() (c modelConnection, found bool) {
	if c.modelIP, found = ip.pastExtensions(); !found {
		return c, false
	}
	if c.isSegment() && c.holds(20) {
		c.ends = ends{netip.AddrPortFrom(c.source, c.word(0)), netip.AddrPortFrom(c.destination, c.word(2))}
		return c, true
	}
	return c.readError()
}

func (c modelConnection) readError() (_ modelConnection, found bool) {
	if !c.isError() || c.fragment || !c.holds(8) {
		return c, false
	}

	kind := c.frame[c.body]
	isError := map[family]bool{ipv4: kind == 3 || kind == 11 || kind == 12, ipv6: kind < 128}[c.family]
	c.quoted, found = c.family.readIP(c.frame, c.body+8)
	if found && c.transport == table.UDP && c.family == ipv6 && c.quoted.protocol == layers.IPProtocolIPv6Fragment {
		var p piece
		c.quoted, p, found = c.quoted.pastFragmentation()
		found = found && p.fragment == firstFragment
	}
	wanted := map[table.Protocol]layers.IPProtocol{table.TCP: layers.IPProtocolTCP, table.UDP: layers.IPProtocolUDP}[c.transport]
	if !isError || !found || c.quoted.protocol != wanted || c.quoted.source != c.destination || !c.quoted.holds(4) {
		return c, false
	}
	c.ends = ends{netip.AddrPortFrom(c.quoted.destination, c.quoted.word(2)), netip.AddrPortFrom(c.quoted.source, c.quoted.word(0))}
	return c, true
}

const flagFIN, flagSYN, flagRST, flagACK = 0x01, 0x02, 0x04, 0x10

func (c modelConnection) bytes() []byte       { return c.frame }
func (c modelConnection) isSegment() bool     { return c.protocol == layers.IPProtocolTCP }
func (c modelConnection) isError() bool       { return c.protocol == c.family.icmp() }
func (c modelConnection) has(flags byte) bool { return c.isSegment() && c.frame[c.body+13]&flags != 0 }
func (c modelConnection) opens() bool         { return c.has(flagSYN) && !c.has(flagACK|flagRST) }

// sent returns a copy of the frame on its way between two MACs.
func (ip modelIP) sent(from, to table.MAC, ttl uint8) []byte {
	output := slices.Concat(to[:], from[:], ip.frame[12:])
	output[ip.start+map[family]int{ipv4: 8, ipv6: 7}[ip.family]] = ttl
	ip.mendHeader(output)
	return output
}

func (ip modelIP) readdress(output []byte, source, destination netip.Addr) {
	copy(output[ip.addresses.from:], slices.Concat(source.AsSlice(), destination.AsSlice()))
	ip.mendHeader(output)
}

func (ip modelIP) mendHeader(output []byte) {
	if ip.family == ipv4 {
		mend(ip.frame, output, ip.start+10, span{ip.start, ip.start + 20})
	}
}

// mend sets a checksum so that what it covers sums as it did in the input: a valid one stays valid, and damage stays visible.
func mend(input, output []byte, field int, covered ...span) {
	binary.BigEndian.PutUint16(output[field:], 0)
	binary.BigEndian.PutUint16(output[field:], difference(sumOf(input, covered...), sumOf(output, covered...)))
}

// Ones' complement arithmetic is arithmetic modulo 65,535.
const checksumModulus = 0xffff

func sumOf(frame []byte, covered ...span) (sum int) {
	for _, s := range covered {
		for i, value := range frame[s.from:s.to] {
			sum += int(value) << (8 - i%2*8)
		}
	}
	return sum % checksumModulus
}

func difference(a, b int) uint16 { return uint16((a - b + checksumModulus) % checksumModulus) }
