package sockdiag

import (
	"bytes"
	"encoding/binary"
	"net/netip"
	"time"
	"unsafe"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// From linux/inet_diag.h and linux/sock_diag.h.
const (
	attributeInfo         = 2
	attributeV6Only       = 11
	attributeStorages     = 20
	attributeStorage      = 1
	attributeStorageValue = 3

	idSize      = 48
	messageSize = 72
)

// A State is a TCP state, numbered as the kernel does.
type State uint8

// States is a set of them.
type States uint32

// SetOf returns the set of its arguments.
func SetOf(members ...State) (set States) {
	for _, member := range members {
		set |= 1 << member
	}
	return set
}

// Has reports whether the state is in the set.
func (s States) Has(member State) bool { return s&SetOf(member) != 0 }

// A Socket is struct inet_diag_msg and its attributes, valid until the next is read.
type Socket []byte

func (s Socket) family() uint8 { return s[0] }
func (s Socket) id() []byte    { return s[4:][:idSize] }

// State returns the socket's state.
func (s Socket) State() State { return State(s[1]) }

// Local returns this end, with an IPv4 address as such even on an IPv6 socket.
func (s Socket) Local() netip.AddrPort { return s.endpoint(s.id()[4:], s.id()[0:]) }

// Remote is like Local for the other end.
func (s Socket) Remote() netip.AddrPort { return s.endpoint(s.id()[20:], s.id()[2:]) }

func (s Socket) endpoint(address, port []byte) netip.AddrPort {
	if s.family() == unix.AF_INET {
		return netip.AddrPortFrom(netip.AddrFrom4([4]byte(address)), binary.BigEndian.Uint16(port))
	}
	return netip.AddrPortFrom(netip.AddrFrom16([16]byte(address)).Unmap(), binary.BigEndian.Uint16(port))
}

// V6Only reports whether an IPv6 listener refuses IPv4.
func (s Socket) V6Only() bool {
	return bytes.Equal(attribute(s[messageSize:], attributeV6Only), []byte{1})
}

// Stored returns the socket's value in the map that WithStorage named, or nil.
func (s Socket) Stored() []byte {
	return attribute(s[messageSize:], attributeStorages, attributeStorage, attributeStorageValue)
}

// Quiet returns how long ago the other end last sent data, and last acknowledged any. It needs DumpWithInfo.
func (s Socket) Quiet() (sinceData, sinceACK time.Duration, ok bool) {
	const dataOffset, ackOffset = unsafe.Offsetof(unix.TCPInfo{}.Last_data_recv), unsafe.Offsetof(unix.TCPInfo{}.Last_ack_recv)
	info := attribute(s[messageSize:], attributeInfo)
	if len(info) < int(ackOffset)+4 {
		return 0, 0, false
	}
	read := func(offset uintptr) time.Duration {
		return time.Duration(binary.NativeEndian.Uint32(info[offset:])) * time.Millisecond
	}
	return read(dataOffset), read(ackOffset), true
}

// attribute follows a path of nested attribute types, and returns nil if it leads nowhere.
func attribute(data []byte, path ...uint16) []byte {
	if len(path) == 0 {
		return data
	}
	attributes, _ := nl.ParseRouteAttr(data)
	for _, found := range attributes {
		if found.Attr.Type&nl.NLA_TYPE_MASK == path[0] {
			return attribute(found.Value, path[1:]...)
		}
	}
	return nil
}
