// Package sockets finds this node's listeners and connections, and closes those that lead nowhere.
package sockets

import (
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/xdplb/xdplb/loader/sockdiag"
)

// Listeners has the addresses that are listened on, by port. A listener on all addresses of both
// families appears as 0.0.0.0 and as ::.
type Listeners map[uint16][]netip.Addr

// ReadListeners lists the TCP listeners.
func ReadListeners() (Listeners, error) {
	return readListeners(sockdiag.Namespace{}, unix.BPF_TCP_LISTEN)
}

// ReadUDPListeners lists the UDP sockets that are not connected.
func ReadUDPListeners() (Listeners, error) {
	return readListeners(sockdiag.Namespace{}.UDP(), unix.BPF_TCP_CLOSE)
}

func readListeners(namespace sockdiag.Namespace, state sockdiag.State) (Listeners, error) {
	listeners := Listeners{}
	err := namespace.Dump(sockdiag.SetOf(state), func(s sockdiag.Socket) {
		address, port := s.Local().Addr(), s.Local().Port()
		listeners[port] = append(listeners[port], address)
		if address == netip.IPv6Unspecified() && !s.V6Only() {
			listeners[port] = append(listeners[port], netip.IPv4Unspecified())
		}
	})
	return listeners, err
}

// A Connection is a socket on a VIP.
type Connection struct {
	Local, Remote netip.AddrPort
	// Open is false during the handshake, which a flood can forge, and once this end has closed.
	Open bool
}

var (
	openStates    = sockdiag.SetOf(unix.BPF_TCP_ESTABLISHED, unix.BPF_TCP_CLOSE_WAIT)
	passingStates = sockdiag.SetOf(unix.BPF_TCP_SYN_RECV, unix.BPF_TCP_FIN_WAIT1, unix.BPF_TCP_FIN_WAIT2, unix.BPF_TCP_CLOSING, unix.BPF_TCP_LAST_ACK, unix.BPF_TCP_TIME_WAIT)
)

// VisitConnections calls visit for each socket whose local address is one of the VIPs.
func VisitConnections(vips []netip.Addr, visit func(Connection)) error {
	if len(vips) == 0 {
		return nil
	}
	return sockdiag.Namespace{}.Dump(openStates|passingStates, func(s sockdiag.Socket) {
		visit(Connection{Local: s.Local(), Remote: s.Remote(), Open: openStates.Has(s.State())})
	}, sockdiag.LocalIn(vips...))
}
