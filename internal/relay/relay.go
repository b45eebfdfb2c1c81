// Package relay serves the connections that reach a VIP's local route and would find no Ready backend
// there: those that netfilter turned to the VIP, or that came in by a VPN, pass neither the dataplane nor
// the connect hook. Conntrack can't translate a connection twice, so the agent accepts them and dials a backend.
//
// A relayed connection hides its client and ends with the agent. So the relay takes only what would otherwise fail.
package relay

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/xdplb/xdplb/control/mailbox"
	"github.com/xdplb/xdplb/loader"
)

// retryInterval follows a diversion that failed, and an accept that did.
const retryInterval = time.Second

// A Route says what becomes of one service's connections.
type Route struct {
	// Divert makes the relay take new connections. Without it only those arrive that were on their way.
	Divert   bool
	Backends []netip.AddrPort
}

// Routes has a route for each service, by VIP and port. It is never modified.
type Routes map[netip.AddrPort]Route

// A Relay is safe for concurrent use.
type Relay struct {
	Routes mailbox.Mailbox[Routes]

	dataplane *loader.Dataplane

	mutex       sync.Mutex
	routes      Routes
	problem     error
	connections map[*connection]struct{}
	open        map[netip.AddrPort]int // by service
	// full is the latest service that had one connection too many, and fullAt when.
	full   netip.AddrPort
	fullAt time.Time
}

// New returns one that does nothing until it is Run.
func New(dataplane *loader.Dataplane) *Relay {
	return &Relay{Routes: mailbox.New[Routes](), dataplane: dataplane, connections: map[*connection]struct{}{}, open: map[netip.AddrPort]int{}}
}

// Problem says why a service that should be relayed is not, or is nil.
func (r *Relay) Problem() error {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	if time.Since(r.fullAt) < fullMemory {
		return fmt.Errorf("connections to %s are reset, because the agent relays as many as it can: "+
			"make this node's backend Ready, and have it listen on that port of all addresses", r.full)
	}
	return r.problem
}

// Run relays until ctx ends, and then resets the connections. A host that can't have a relay is no error here.
func (r *Relay) Run(ctx context.Context) error {
	var running sync.WaitGroup
	defer running.Wait()

	intake := openIntake(ctx, r.dataplane)
	defer intake.close()
	for _, listener := range intake.listeners {
		running.Go(func() { r.accept(ctx, listener, &running) })
	}

	var routes Routes
	var retry <-chan time.Time
	for {
		select {
		case <-ctx.Done():
			return nil
		case routes = <-r.Routes:
		case <-retry:
		}
		r.mutex.Lock()
		r.routes = routes
		r.mutex.Unlock()

		err := intake.divert(routes)
		if retry = nil; err != nil {
			retry = time.After(retryInterval)
			err = fmt.Errorf("connections that are translated or routed to a VIP on this node need its own backend to listen on that port, because the relay does not work: %w", err)
		}
		r.mutex.Lock()
		r.problem = err
		r.mutex.Unlock()
	}
}

func (r *Relay) accept(ctx context.Context, listener *net.TCPListener, running *sync.WaitGroup) {
	for {
		client, err := listener.AcceptTCP()
		switch {
		case errors.Is(err, net.ErrClosed):
			return
		case err != nil:
			time.Sleep(retryInterval) // Out of descriptors or memory.
		default:
			running.Go(func() { r.serve(ctx, client) })
		}
	}
}
