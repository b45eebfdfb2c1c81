package relay

import (
	"context"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"
)

const (
	// maxConnections bounds the agent's memory and descriptors. It is well above what one node's pods open.
	maxConnections = 3072
	// maxPerService leaves room for the API beside a busy ingress.
	maxPerService = 2048
	// fullMemory is how long a refusal is reported.
	fullMemory = time.Minute
	// dialTimeout allows one SYN to be lost before the next backend is tried.
	dialTimeout = 1500 * time.Millisecond
)

// A connection is one that is being relayed.
type connection struct {
	service netip.AddrPort
	backend netip.AddrPort // zero until one has answered
	reset   context.CancelFunc
}

// Open counts the connections that are being relayed.
func (r *Relay) Open() int {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	return len(r.connections)
}

// Abandon resets the connections to dead backends.
func (r *Relay) Abandon(dead []netip.AddrPort) {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	for c := range r.connections {
		if slices.Contains(dead, c.backend) {
			c.reset()
		}
	}
}

func (r *Relay) serve(ctx context.Context, client *net.TCPConn) {
	ctx, reset := context.WithCancel(ctx)
	defer reset()

	c := &connection{service: client.LocalAddr().(*net.TCPAddr).AddrPort(), reset: reset}
	defer r.forget(c)
	for _, address := range r.admit(c) {
		dialer := net.Dialer{Timeout: dialTimeout}
		if backend, err := dialer.DialTCP(ctx, "tcp", netip.AddrPort{}, address); err == nil {
			r.mutex.Lock()
			c.backend = address
			r.mutex.Unlock()
			join(ctx, client, backend)
			return
		}
	}
	abort(client)
}

// admit returns the backends to try, in order. There are none for one connection too many, or for one
// that dialled the relay's own port.
func (r *Relay) admit(c *connection) []netip.AddrPort {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	backends := slices.Clone(r.routes[c.service].Backends)
	if len(backends) == 0 {
		return nil
	}
	if len(r.connections) >= maxConnections || r.open[c.service] >= maxPerService {
		r.full, r.fullAt = c.service, time.Now()
		return nil
	}
	r.connections[c] = struct{}{}
	r.open[c.service]++
	rand.Shuffle(len(backends), func(i, j int) { backends[i], backends[j] = backends[j], backends[i] })
	return backends
}

func (r *Relay) forget(c *connection) {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	if _, admitted := r.connections[c]; admitted {
		delete(r.connections, c)
		r.open[c.service]--
	}
}

// join copies both ways until both ends have closed. If one fails or ctx ends, it resets both, so that
// neither takes a broken stream for a whole one.
func join(ctx context.Context, a, b *net.TCPConn) {
	stop := context.AfterFunc(ctx, func() { abort(a, b) })
	defer stop()

	pass := func(to, from *net.TCPConn) {
		if _, err := io.Copy(to, from); err != nil {
			abort(a, b)
		}
		_ = to.CloseWrite() // If that end has gone, the other direction finds out.
	}
	var back sync.WaitGroup
	back.Go(func() { pass(a, b) })
	pass(b, a)
	back.Wait()
	_, _ = a.Close(), b.Close()
}

func abort(conns ...*net.TCPConn) {
	for _, conn := range conns {
		_, _ = conn.SetLinger(0), conn.Close()
	}
}
