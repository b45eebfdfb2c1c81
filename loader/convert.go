package loader

import (
	"encoding/binary"
	"math/bits"
	"net/netip"

	"github.com/xdplb/xdplb/loader/table"
)

// The dataplane keeps addresses and ports in network order, and is built for little-endian machines only.

func encodeAddress(address netip.Addr) (raw bpfAddress) {
	bytes := address.As16()
	for i := range raw.Word {
		raw.Word[i] = binary.LittleEndian.Uint32(bytes[4*i:])
	}
	return raw
}

func (raw bpfAddress) decode() netip.Addr {
	if raw == (bpfAddress{}) {
		return netip.Addr{}
	}
	var bytes [16]byte
	for i, word := range raw.Word {
		binary.LittleEndian.PutUint32(bytes[4*i:], word)
	}
	return netip.AddrFrom16(bytes).Unmap()
}

func encodeMAC(mac table.MAC) (raw bpfMac) {
	for i := range raw.Word {
		raw.Word[i] = binary.LittleEndian.Uint16(mac[2*i:])
	}
	return raw
}

func (raw bpfMac) decode() (mac table.MAC) {
	for i, word := range raw.Word {
		binary.LittleEndian.PutUint16(mac[2*i:], word)
	}
	return mac
}

// swapPort converts a port to network order, or back.
func swapPort(port uint16) uint16 { return bits.ReverseBytes16(port) }

func encodeEndpoint(endpoint netip.AddrPort) bpfEndpoint {
	return bpfEndpoint{Address: encodeAddress(endpoint.Addr()), Port: swapPort(endpoint.Port())}
}

func (raw bpfEndpoint) decode() netip.AddrPort {
	return netip.AddrPortFrom(raw.Address.decode(), swapPort(raw.Port))
}

func encodeName(name string) (raw [len(bpfService{}.Name)]int8) {
	for i := range min(len(name), len(raw)-1) {
		raw[i] = int8(name[i])
	}
	return raw
}

func decodeName(raw []int8) string {
	var name []byte
	for _, char := range raw {
		if char == 0 {
			break
		}
		name = append(name, byte(char))
	}
	return string(name)
}

// A serviceKey is the result of service_key in bpf/lookup.h.
type serviceKey uint32

func newServiceKey(vip int, port table.PortID) serviceKey {
	return serviceKey(uint32(port.Protocol)<<25 | 1<<24 | uint32(vip)<<16 | uint32(swapPort(port.Number)))
}

func (k serviceKey) vip() int { return int(k >> 16 & 0xff) }

func (k serviceKey) port() table.PortID {
	return table.PortID{Number: swapPort(uint16(k)), Protocol: table.Protocol(k >> 25 & 1)}
}

// hashFold is HASH_FOLD in bpf/wire.h.
const hashFold = 0x9e3779b97f4a7c15

// addressPrefix is address_prefix in bpf/wire.h.
func addressPrefix(address netip.Addr) uint64 {
	if address.Is4() {
		return 0
	}
	word := encodeAddress(address).Word
	return uint64(word[0]) | uint64(word[1])<<32
}

// foldAddress is fold_address in bpf/wire.h.
func foldAddress(address netip.Addr) uint64 {
	word := encodeAddress(address).Word
	if address.Is4() {
		return uint64(word[3])
	}
	prefix := addressPrefix(address) * hashFold
	return (prefix ^ prefix>>32) + (uint64(word[2]) | uint64(word[3])<<32)
}

func encodePorts(ports table.NATPorts) bpfNatPorts {
	if ports == (table.NATPorts{}) {
		return bpfNatPorts{}
	}
	raw := bpfNatPorts{First: uint32(table.FirstNATPort), Count: uint32(ports.Count())}
	if ports.HostLast >= table.FirstNATPort {
		first := max(ports.HostFirst, table.FirstNATPort)
		raw.BeforeGap, raw.Gap = uint32(first-table.FirstNATPort), uint32(ports.HostLast-first)+1
	}
	return raw
}

func (raw bpfNatPorts) decode() table.NATPorts {
	switch {
	case raw.Count == 0:
		return table.NATPorts{}
	case raw.Gap == 0:
		return table.AllNATPorts
	default:
		return table.NATPorts{HostFirst: uint16(raw.First + raw.BeforeGap), HostLast: uint16(raw.First + raw.BeforeGap + raw.Gap - 1)}
	}
}
