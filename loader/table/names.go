package table

import (
	"fmt"
	"net"
	"net/netip"
	"strconv"
)

// A MemberID names a member by one of its addresses, since cloned machines share hostnames.
type MemberID struct{ netip.Addr }

// Compare orders members by address.
func (id MemberID) Compare(other MemberID) int { return id.Addr.Compare(other.Addr) }

// An Ifindex is the kernel's number for an interface.
type Ifindex int

// An Instance tells one life of a node's dataplane from the next. It is chosen at random when the
// pins are made, so it outlasts agents and changes with a reboot or a cleanup.
type Instance uint64

func (i Instance) String() string { return fmt.Sprintf("%016x", uint64(i)) }

// MarshalText uses hexadecimal, because many JSON readers round large numbers.
func (i Instance) MarshalText() ([]byte, error) { return []byte(i.String()), nil }

// UnmarshalText is the inverse of MarshalText.
func (i *Instance) UnmarshalText(text []byte) error {
	value, err := strconv.ParseUint(string(text), 16, 64)
	*i = Instance(value)
	return err
}

// A MAC is an Ethernet address. Unlike net.HardwareAddr it is comparable.
type MAC [6]byte

// MACFrom converts an address, and reports whether it is an Ethernet one.
func MACFrom(address net.HardwareAddr) (MAC, bool) {
	if len(address) != len(MAC{}) {
		return MAC{}, false
	}
	return MAC(address), true
}

// IsUnicast reports whether the address can be that of one interface.
func (m MAC) IsUnicast() bool { return m != MAC{} && m[0]&1 == 0 }

func (m MAC) String() string { return net.HardwareAddr(m[:]).String() }

// MarshalText uses the form with colons.
func (m MAC) MarshalText() ([]byte, error) { return []byte(m.String()), nil }

// UnmarshalText is the inverse of MarshalText.
func (m *MAC) UnmarshalText(text []byte) error {
	address, err := net.ParseMAC(string(text))
	mac, ok := MACFrom(address)
	if err != nil || !ok {
		return fmt.Errorf("%.32q is not an Ethernet address", text)
	}
	*m = mac
	return nil
}

// Faraway returns an address of each family that no machine has (RFC 7600 and RFC 6666), so that only a default
// route leads to it. The dataplane knows a path probe by these as its source: see bpf/wire.h.
func Faraway() [2]netip.Addr {
	return [2]netip.Addr{netip.AddrFrom4([4]byte{192, 0, 0, 8}), netip.AddrFrom16([16]byte{0: 1, 15: 1})}
}

// FarawayLike returns the one of an address's family.
func FarawayLike(address netip.Addr) netip.Addr {
	if address.Is4() {
		return Faraway()[0]
	}
	return Faraway()[1]
}
