package relay

import (
	"errors"
	"io"
	"net"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/xdplb/xdplb/lab/labtest"
)

func listen(t *testing.T) (*net.TCPListener, netip.AddrPort) {
	listener := labtest.Must(net.ListenTCP("tcp", net.TCPAddrFromAddrPort(netip.AddrPortFrom(ipv4Loopback, 0))))(t)
	t.Cleanup(func() { _ = listener.Close() })
	return listener, listener.Addr().(*net.TCPAddr).AddrPort()
}

// connect returns the client's end of a connection that the relay serves, as if it had been diverted.
func connect(t *testing.T, r *Relay, backends ...netip.AddrPort) *net.TCPConn {
	front, service := listen(t)
	r.routes = Routes{service: {Backends: backends}}
	client := labtest.Must(net.DialTCP("tcp", nil, net.TCPAddrFromAddrPort(service)))(t)
	t.Cleanup(func() { _ = client.Close() })
	labtest.Check(t, client.SetDeadline(time.Now().Add(time.Minute)))
	go r.serve(t.Context(), labtest.Must(front.AcceptTCP())(t))
	return client
}

func expectReset(t *testing.T, conn net.Conn) {
	t.Helper()
	if _, err := io.ReadAll(conn); !errors.Is(err, syscall.ECONNRESET) {
		t.Fatalf("want a reset, got %v", err)
	}
}

func awaitOpen(t *testing.T, r *Relay, want int) {
	t.Helper()
	labtest.Eventually(t, func() error {
		if r.Open() != want {
			return errors.New("the count of connections is wrong")
		}
		return nil
	})
}

func TestAHalfClosedConnectionGoesOnPastABackendThatRefuses(t *testing.T) {
	backend, address := listen(t)
	closed, refusing := listen(t)
	labtest.Check(t, closed.Close())
	r := New(nil)
	client := connect(t, r, refusing, address)

	labtest.Must(client.Write([]byte("question")))(t)
	labtest.Check(t, client.CloseWrite())
	server := labtest.Must(backend.Accept())(t)
	question := labtest.Must(io.ReadAll(server))(t)
	labtest.Must(server.Write(append(question, " answered"...)))(t)
	labtest.Check(t, server.Close())
	if answer := string(labtest.Must(io.ReadAll(client))(t)); answer != "question answered" {
		t.Errorf("got %q", answer)
	}
	awaitOpen(t, r, 0)
}

func TestABrokenConnectionIsResetAndNotClosed(t *testing.T) {
	for name, breakIt := range map[string]func(*Relay, *net.TCPConn, netip.AddrPort){
		"the backend resets":  func(_ *Relay, server *net.TCPConn, _ netip.AddrPort) { abort(server) },
		"the backend is dead": func(r *Relay, _ *net.TCPConn, address netip.AddrPort) { r.Abandon([]netip.AddrPort{address}) },
	} {
		t.Run(name, func(t *testing.T) {
			backend, address := listen(t)
			r := New(nil)
			client := connect(t, r, address)
			server := labtest.Must(backend.AcceptTCP())(t)
			defer server.Close()
			labtest.Must(client.Write([]byte{0}))(t)
			labtest.Must(server.Read(make([]byte, 1)))(t)

			breakIt(r, server, address)
			expectReset(t, client)
			awaitOpen(t, r, 0)
		})
	}
}

func TestAConnectionWithNowhereToGoIsReset(t *testing.T) {
	expectReset(t, connect(t, New(nil)))

	full := New(nil)
	for range maxConnections {
		full.connections[new(connection)] = struct{}{}
	}
	_, address := listen(t)
	expectReset(t, connect(t, full, address))
	if full.Problem() == nil {
		t.Error("a full relay reports nothing")
	}
}
