package loader

import (
	"net"
	"net/netip"
	"testing"
	"time"
)

// No other test uses these ports, so none leaves a closed connection on them.
const (
	listeningPort, closedPort = 7001, 7002
	firstClientPort           = 31000
)

// A stack is a set of real sockets, and the model's knowledge of them.
type stack struct {
	listeners    map[netip.AddrPort]*net.TCPListener
	sockets      map[ends]socket
	udpListeners map[netip.AddrPort]bool

	closedAt time.Time
}

// newStack listens on listeningPort. The first client port has a connection to both ports of each VIP.
func newStack(t testing.TB) *stack {
	s := &stack{listeners: map[netip.AddrPort]*net.TCPListener{}, sockets: map[ends]socket{}, udpListeners: map[netip.AddrPort]bool{}}
	for _, f := range families {
		for _, host := range []byte{hostVIP, hostSelf} {
			at := f.endpoint(host, listeningPort)
			s.listeners[at] = listen(t, at)
		}
		// On the node's own address each protocol has the port that the other lacks, so neither passes for the other.
		for _, at := range []netip.AddrPort{f.endpoint(hostVIP, listeningPort), f.endpoint(hostSelf, closedPort)} {
			listenUDP(t, at)
			s.udpListeners[at] = true
		}
	}
	s.open(t, firstClientPort, established)
	return s
}

// keepTimeWait gives the second client port closed connections, which the kernel forgets after a minute.
func (s *stack) keepTimeWait(t testing.TB) {
	if time.Since(s.closedAt) > 10*time.Second {
		s.closedAt = time.Now()
		s.open(t, firstClientPort+1, timeWait)
	}
}

func (s *stack) open(t testing.TB, clientPort uint16, state socket) {
	for _, f := range families {
		for _, port := range []uint16{listeningPort, closedPort} {
			p := f.segment(clientPort, port)
			s.sockets[ends{p.from, p.to}] = state
			if listener := s.listeners[p.to]; listener != nil {
				check(t, listener.SetDeadline(time.Now().Add(patience)))
				open(t, listener, p, state)
				continue
			}
			listener := listen(t, p.to)
			open(t, listener, p, state)
			check(t, listener.Close())
		}
	}
}
