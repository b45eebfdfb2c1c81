package lab

import (
	"encoding/binary"
	"net/netip"
	"slices"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

// rule is an nftables rule or a part of one. Parts in a row must all match.
type rule []expr.Any

// Offsets in their own headers.
const (
	sourcePortOffset      = 0
	destinationPortOffset = 2
	icmpTypeOffset        = 0
	ipv4SourceOffset      = 12
	ipv6SourceOffset      = 8
	arpSenderOffset       = 14
)

var (
	drop   = rule{&expr.Verdict{Kind: expr.VerdictDrop}}
	accept = rule{&expr.Verdict{Kind: expr.VerdictAccept}}
)

// rules returns the rules that drop m's frames on s.
func (m Match) rules(s *Switch) []rule {
	var rules []rule
	for _, in := range portsOf(m.From, s, expr.MetaKeyIIFNAME) {
		for _, out := range portsOf(m.To, s, expr.MetaKeyOIFNAME) {
			for _, detail := range m.details() {
				rules = append(rules, slices.Concat(in, out, m.destination(), m.Protocol.match(), detail, m.Bits.match(), m.chance(), drop))
			}
		}
	}
	return rules
}

// portsOf returns one alternative for each port that hosts have on s.
func portsOf(hosts []*Host, s *Switch, direction expr.MetaKey) []rule {
	if len(hosts) == 0 {
		return []rule{nil}
	}
	var ports []rule
	for _, h := range hosts {
		for _, nic := range h.nics {
			if nic.config.Switch == s {
				ports = append(ports, portIs(direction, nic.port()))
			}
		}
	}
	return ports
}

// destination tests the group bit, with which a frame begins.
func (m Match) destination() rule {
	if !m.Flooded {
		return nil
	}
	return bitsAre(expr.PayloadBaseLLHeader, HeaderBits{Mask: 1, Value: 1})
}

func (b HeaderBits) match() rule {
	if b.Mask == 0 {
		return nil
	}
	return bitsAre(expr.PayloadBaseNetworkHeader, b)
}

func (m Match) chance() rule {
	if m.Percent == 0 {
		return nil
	}
	// Comparison is by bytes, which orders numbers below 256 rightly on any machine.
	return rule{
		&expr.Numgen{Register: 1, Modulus: 100, Type: unix.NFT_NG_RANDOM},
		&expr.Cmp{Op: expr.CmpOpLt, Register: 1, Data: binary.NativeEndian.AppendUint32(nil, uint32(m.Percent))},
	}
}

// details returns the alternatives for the transport header.
func (m Match) details() []rule {
	if m.Port != 0 {
		port := binary.BigEndian.AppendUint16(nil, m.Port)
		return []rule{
			payloadIs(expr.PayloadBaseTransportHeader, sourcePortOffset, port),
			payloadIs(expr.PayloadBaseTransportHeader, destinationPortOffset, port),
		}
	}
	if len(m.ICMPTypes) == 0 {
		return []rule{nil}
	}
	var types []rule
	for _, icmpType := range m.ICMPTypes {
		types = append(types, payloadIs(expr.PayloadBaseTransportHeader, icmpTypeOffset, []byte{icmpType}))
	}
	return types
}

func (p Protocol) match() rule {
	switch p {
	case ARP:
		return etherTypeIs(unix.ETH_P_ARP)
	case TCP:
		return transportIs(unix.IPPROTO_TCP)
	case UDP:
		return transportIs(unix.IPPROTO_UDP)
	case ICMP:
		return transportIs(unix.IPPROTO_ICMP)
	case ICMPv6:
		return transportIs(unix.IPPROTO_ICMPV6)
	default:
		return nil
	}
}

// sourceRules drops the IP and ARP that enter by port from outside sources,
// whose lengths are whole bytes.
func sourceRules(port string, sources []netip.Prefix) []rule {
	in := portIs(expr.MetaKeyIIFNAME, port)
	var rules []rule
	for _, header := range []struct {
		etherType uint16
		offset    uint32
		ipv6      bool
	}{
		{unix.ETH_P_IP, ipv4SourceOffset, false},
		{unix.ETH_P_ARP, arpSenderOffset, false},
		{unix.ETH_P_IPV6, ipv6SourceOffset, true},
	} {
		frames := slices.Concat(in, etherTypeIs(header.etherType))
		for _, source := range sources {
			if source.Addr().Is6() == header.ipv6 {
				leading := source.Addr().AsSlice()[:source.Bits()/8]
				rules = append(rules, slices.Concat(frames, payloadIs(expr.PayloadBaseNetworkHeader, header.offset, leading), accept))
			}
		}
		rules = append(rules, slices.Concat(frames, drop))
	}
	return rules
}

func portIs(direction expr.MetaKey, name string) rule { return metaIs(direction, []byte(name+"\x00")) }

func transportIs(protocol byte) rule { return metaIs(expr.MetaKeyL4PROTO, []byte{protocol}) }

func etherTypeIs(etherType uint16) rule {
	return metaIs(expr.MetaKeyPROTOCOL, binary.BigEndian.AppendUint16(nil, etherType))
}

func metaIs(key expr.MetaKey, value []byte) rule {
	return rule{&expr.Meta{Key: key, Register: 1}, &expr.Cmp{Op: expr.CmpOpEq, Register: 1, Data: value}}
}

func payloadIs(base expr.PayloadBase, offset uint32, value []byte) rule {
	return comparePayload(expr.CmpOpEq, base, offset, value)
}

func comparePayload(op expr.CmpOp, base expr.PayloadBase, offset uint32, value []byte) rule {
	return rule{
		&expr.Payload{DestRegister: 1, Base: base, Offset: offset, Len: uint32(len(value))},
		&expr.Cmp{Op: op, Register: 1, Data: value},
	}
}

func bitsAre(base expr.PayloadBase, bits HeaderBits) rule {
	return rule{
		&expr.Payload{DestRegister: 1, Base: base, Offset: uint32(bits.Offset), Len: 1},
		&expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: 1, Mask: []byte{bits.Mask}, Xor: []byte{0}},
		&expr.Cmp{Op: expr.CmpOpEq, Register: 1, Data: []byte{bits.Value}},
	}
}
