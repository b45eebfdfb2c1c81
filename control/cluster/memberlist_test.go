package cluster

import (
	"bytes"
	"errors"
	"io"
	"net"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"go.uber.org/zap"

	"github.com/xdplb/xdplb/control/plan"
)

var ourKey, otherKey = bytes.Repeat([]byte{1}, 32), bytes.Repeat([]byte{2}, 32)

// startEndpoint returns one on loopback that knows the example report, and its TCP port.
func startEndpoint(t *testing.T, keys ...[]byte) (*endpoint, netip.AddrPort) {
	t.Helper()
	network := startTransport(t)
	check(t, network.listen(loopback))
	at := netip.MustParseAddrPort(network.tcp.Addr().String())
	e, err := newEndpoint(network, keys, newDelegate(Options{Log: zap.NewNop()}))
	check(t, err)
	t.Cleanup(func() { _ = e.close() })
	e.delegate.SetKnown([]plan.Report{exampleReport()})

	settings := e.settings(at)
	settings.Name = at.String()
	settings.ProbeInterval, settings.GossipInterval, settings.PushPullInterval = 0, 0, 0 // It sends nothing unasked.
	check(t, e.start(settings))
	return e, at
}

func agentWith(keys ...[]byte) func(*testing.T) netip.AddrPort {
	return func(t *testing.T) netip.AddrPort {
		_, at := startEndpoint(t, keys...)
		return at
	}
}

// serverThat returns a listener that treats each connection so, and then closes it.
func serverThat(treat func(*net.TCPConn)) func(*testing.T) netip.AddrPort {
	return func(t *testing.T) netip.AddrPort {
		listener, err := net.ListenTCP("tcp", net.TCPAddrFromAddrPort(loopback))
		check(t, err)
		t.Cleanup(func() { _ = listener.Close() })
		go func() {
			for {
				conn, err := listener.AcceptTCP()
				if err != nil {
					return
				}
				treat(conn)
				_ = conn.Close()
			}
		}()
		return netip.MustParseAddrPort(listener.Addr().String())
	}
}

func answers(answer []byte) func(*net.TCPConn) {
	return func(conn *net.TCPConn) {
		_, _ = conn.Write(answer)
		_ = conn.CloseWrite()
		_, _ = io.Copy(io.Discard, conn)
	}
}

// closedPort returns one that is bound, so that nobody else gets it, and not listening.
func closedPort(t *testing.T) netip.AddrPort {
	socket, err := syscall.Socket(syscall.AF_INET, syscall.SOCK_STREAM, 0)
	check(t, err)
	t.Cleanup(func() { _ = syscall.Close(socket) })
	check(t, syscall.Bind(socket, &syscall.SockaddrInet4{Addr: loopback.Addr().As4()}))
	bound, err := syscall.Getsockname(socket)
	check(t, err)
	return netip.AddrPortFrom(loopback.Addr(), uint16(bound.(*syscall.SockaddrInet4).Port))
}

func TestAFailedExchangeIsToldByWhatCameBack(t *testing.T) {
	_, message := genuine(t)
	for name, test := range map[string]struct {
		peer       func(*testing.T) netip.AddrPort
		keys       [][]byte // beside ourKey
		call, join error
	}{
		"another key":                   {agentWith(otherKey), nil, ErrOtherKey, ErrOtherKey},
		"we have its key, not it ours":  {agentWith(otherKey), [][]byte{otherKey}, ErrOtherKey, ErrOtherKey},
		"it has our key, not we its":    {agentWith(otherKey, ourKey), nil, ErrOtherKey, ErrOtherKey},
		"closed port":                   {closedPort, nil, syscall.ECONNREFUSED, ErrUnreachable},
		"web server":                    {serverThat(answers([]byte("HTTP/1.1 400 Bad Request\r\n\r\ncan't decrypt"))), nil, ErrUnreachable, ErrUnreachable},
		"too short to be encrypted":     {serverThat(answers([]byte{streamEncrypted, 0, 0, 0, 1, cipherVersion})), nil, ErrUnreachable, ErrUnreachable},
		"silence":                       {serverThat(func(conn *net.TCPConn) { _, _ = io.Copy(io.Discard, conn) }), nil, ErrUnreachable, ErrUnreachable},
		"hangs up at once":              {serverThat(answers(nil)), nil, ErrUnreachable, ErrUnreachable},
		"hangs up before the last byte": {serverThat(answers(message[:len(message)-1])), nil, ErrUnreachable, ErrUnreachable},
		"resets":                        {serverThat(func(conn *net.TCPConn) { _, _ = conn.Read(make([]byte, 1)) }), nil, ErrUnreachable, ErrUnreachable},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			peer, keys := test.peer(t), append([][]byte{ourKey}, test.keys...)
			if _, err := call(t.Context(), peer, keys); !errors.Is(err, test.call) {
				t.Errorf("a call got %v, want %v", err, test.call)
			}

			member, _ := startEndpoint(t, keys...)
			j := newJoiner(func(netip.Addr) error { return member.exchange(peer) })
			j.JoinPeer(peer.Addr())
			for deadline := time.Now().Add(time.Minute); len(j.Failures()) == 0 && time.Now().Before(deadline); {
				time.Sleep(10 * time.Millisecond)
			}
			if err := j.Failures()[peer.Addr()]; !errors.Is(err, test.join) {
				t.Errorf("a join got %v, want %v", err, test.join)
			}
		})
	}
}

func TestAnExchangeInformsBothSides(t *testing.T) {
	asker, _ := startEndpoint(t, ourKey)
	answerer, at := startEndpoint(t, ourKey)
	check(t, asker.exchange(at))
	for _, side := range []*endpoint{asker, answerer} {
		<-side.delegate.Arrived()
		if reports := side.delegate.TakeReports(); len(reports) != 1 {
			t.Errorf("want the example report: %v", reports)
		}
	}
}
