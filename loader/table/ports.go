package table

import (
	"cmp"
	"fmt"
	"net/netip"
	"strconv"
	"strings"
)

// A Protocol is what a service's clients speak. The zero value is TCP.
type Protocol uint8

// The protocols.
const (
	TCP Protocol = iota
	UDP
)

func (p Protocol) String() string {
	if p == UDP {
		return "udp"
	}
	return "tcp"
}

// MarshalText uses the config's words.
func (p Protocol) MarshalText() ([]byte, error) { return []byte(p.String()), nil }

// UnmarshalText is the inverse of MarshalText.
func (p *Protocol) UnmarshalText(text []byte) error {
	for _, known := range []Protocol{TCP, UDP} {
		if strings.EqualFold(string(text), known.String()) {
			*p = known
			return nil
		}
	}
	return fmt.Errorf("%.16q is neither tcp nor udp", text)
}

// suffix follows a port's number. TCP goes without saying.
func (p Protocol) suffix() string {
	if p == TCP {
		return ""
	}
	return "/" + p.String()
}

// A PortID names one of a VIP's services. It reads 53 for TCP, and 53/udp.
type PortID struct {
	Number   uint16
	Protocol Protocol
}

func (p PortID) String() string { return strconv.Itoa(int(p.Number)) + p.Protocol.suffix() }

// Compare orders by number, and then puts TCP first.
func (p PortID) Compare(other PortID) int {
	return cmp.Or(cmp.Compare(p.Number, other.Number), cmp.Compare(p.Protocol, other.Protocol))
}

// On returns the service at that port of a VIP.
func (p PortID) On(vip netip.Addr) ServiceID { return ServiceID{vip, p} }

// A ServiceID names a service. It reads 10.0.0.10:53 for TCP, and 10.0.0.10:53/udp.
type ServiceID struct {
	VIP  netip.Addr
	Port PortID
}

// At returns the service that clients of the protocol dial there.
func (p Protocol) At(dialled netip.AddrPort) ServiceID {
	return PortID{dialled.Port(), p}.On(dialled.Addr())
}

// AddrPort returns what its clients dial.
func (s ServiceID) AddrPort() netip.AddrPort { return netip.AddrPortFrom(s.VIP, s.Port.Number) }

// IsValid reports whether it names any service.
func (s ServiceID) IsValid() bool { return s.VIP.IsValid() }

// IsUDP reports whether its clients speak UDP.
func (s ServiceID) IsUDP() bool { return s.Port.Protocol == UDP }

// Compare orders by VIP and port.
func (s ServiceID) Compare(other ServiceID) int {
	return cmp.Or(s.VIP.Compare(other.VIP), s.Port.Compare(other.Port))
}

func (s ServiceID) String() string { return s.AddrPort().String() + s.Port.Protocol.suffix() }

// MarshalText uses the form of String, and no text for the zero value.
func (s ServiceID) MarshalText() ([]byte, error) {
	text, err := s.AddrPort().MarshalText()
	return append(text, s.Port.Protocol.suffix()...), err
}

// UnmarshalText also takes /tcp.
func (s *ServiceID) UnmarshalText(text []byte) error {
	address, suffix, hasProtocol := strings.Cut(string(text), "/")
	var dialled netip.AddrPort
	var protocol Protocol
	var err error
	if len(text) > 0 {
		dialled, err = netip.ParseAddrPort(address)
	}
	if err == nil && hasProtocol {
		err = protocol.UnmarshalText([]byte(suffix))
	}
	if err == nil {
		*s = PortID{dialled.Port(), protocol}.On(dialled.Addr().Unmap().WithZone(""))
	}
	return err
}
