package netfilter

import (
	"encoding/binary"
	"net/netip"
	"slices"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

// expressions are a part of a rule.
type expressions []expr.Any

const register = 1

func equals(value []byte) expr.Any {
	return &expr.Cmp{Op: expr.CmpOpEq, Register: register, Data: value}
}

func differs(value []byte) expr.Any {
	return &expr.Cmp{Op: expr.CmpOpNeq, Register: register, Data: value}
}

func meta(key expr.MetaKey) expr.Any { return &expr.Meta{Key: key, Register: register} }

func load(base expr.PayloadBase, offset uint32, size int) expr.Any {
	return &expr.Payload{DestRegister: register, Base: base, Offset: offset, Len: uint32(size)}
}

// inFamilyOf starts a rule in the table for both families. In one family's own table it would crash nft 1.0's listing.
func inFamilyOf(address netip.Addr) expressions {
	return expressions{meta(expr.MetaKeyNFPROTO), equals([]byte{byte(familyOf(address).table.Family)})}
}

func fieldIs(offset uint32, value []byte) expressions {
	return expressions{load(expr.PayloadBaseNetworkHeader, offset, len(value)), equals(value)}
}

func from(address netip.Addr) expressions {
	return fieldIs(familyOf(address).source, address.AsSlice())
}

func to(address netip.Addr) expressions {
	return fieldIs(familyOf(address).destination, address.AsSlice())
}

func (f *family) ttlIs(ttl uint8) expressions { return fieldIs(f.ttl, []byte{ttl}) }

func protocolIs(protocol byte) expressions {
	return expressions{meta(expr.MetaKeyL4PROTO), equals([]byte{protocol})}
}

func priorityIs(priority uint32) expressions {
	return expressions{meta(expr.MetaKeyPRIORITY), equals(binary.NativeEndian.AppendUint32(nil, priority))}
}

func notFromLoopback() expressions {
	const loopback = 1
	return expressions{meta(expr.MetaKeyIIF), differs(binary.NativeEndian.AppendUint32(nil, loopback))}
}

func portBytes(port uint16) []byte { return binary.BigEndian.AppendUint16(nil, port) }

func destinationPort() expr.Any {
	const offset, size = 2, 2
	return load(expr.PayloadBaseTransportHeader, offset, size)
}

func portIs(port uint16) expressions { return expressions{destinationPort(), equals(portBytes(port))} }

func sourcePortIs(port uint16) expressions {
	const offset, size = 0, 2
	return expressions{load(expr.PayloadBaseTransportHeader, offset, size), equals(portBytes(port))}
}

func portIsNoneOf(ports ...uint16) expressions {
	all := expressions{destinationPort()}
	for _, port := range ports {
		all = append(all, differs(portBytes(port)))
	}
	return all
}

func isReset() expressions {
	const flagsOffset, reset = 13, 0x04
	return slices.Concat(protocolIs(unix.IPPROTO_TCP), expressions{
		load(expr.PayloadBaseTransportHeader, flagsOffset, 1),
		&expr.Bitwise{SourceRegister: register, DestRegister: register, Len: 1, Mask: []byte{reset}, Xor: []byte{0}},
		differs([]byte{0}),
	})
}

func untrack() expressions { return expressions{&expr.Notrack{}} }

func countAndDrop() expressions {
	return expressions{&expr.Counter{}, &expr.Verdict{Kind: expr.VerdictDrop}}
}

func translateTo(target netip.AddrPort) expressions {
	const portRegister = register + 1
	return expressions{
		&expr.Immediate{Register: register, Data: target.Addr().AsSlice()},
		&expr.Immediate{Register: portRegister, Data: portBytes(target.Port())},
		&expr.NAT{
			Type: expr.NATTypeDestNAT, Family: uint32(familyOf(target.Addr()).table.Family),
			RegAddrMin: register, RegProtoMin: portRegister, Specified: true,
		},
	}
}
