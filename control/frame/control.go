package frame

import (
	"bytes"
	"net/netip"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/loader/table"
)

// A Kind is a type of datagram on the echo port. bpf/wire.h has their layouts.
type Kind uint8

// The kinds that the agent sends.
const (
	EchoRequest Kind = 1
	Beacon      Kind = 3
	// These two are between agents, and dataplanes pass them. Package duplicates has their layout.
	DuplicateQuestion Kind = 4
	DuplicateAnswer   Kind = 5
	// These two are between a worker and a member's gossip port. Package masters has their layout.
	MastersQuestion Kind = 8
	MastersAnswer   Kind = 9
)

// magic is "xlb" and the version of the format.
const magic = "xlb\x01"

// Header returns the start of a datagram of this kind.
func (k Kind) Header() []byte { return append([]byte(magic), byte(k)) }

// Body returns what follows the header, if the datagram is of this kind.
func (k Kind) Body(datagram []byte) (body []byte, ok bool) {
	return bytes.CutPrefix(datagram, k.Header())
}

// Control returns an IP packet between two machines' echo ports.
func Control(from, to netip.Addr, datagram []byte) []byte {
	return UDP(netip.AddrPortFrom(from, config.EchoPort), netip.AddrPortFrom(to, config.EchoPort), datagram)
}

// Broadcast sends a datagram to the echo port of every machine on an interface's segment. No router forwards it.
func (s *Sender) Broadcast(link table.Link, from netip.Addr, datagram []byte) error {
	everyone, mac := netip.AddrFrom4([4]byte{255, 255, 255, 255}), Broadcast
	if from.Is6() {
		everyone = netip.IPv6LinkLocalAllNodes()
		mac = Multicast(everyone)
	}
	return s.Send(link, mac, TypeOf(from), Control(from, everyone, datagram))
}
