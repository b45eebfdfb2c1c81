package reconcile

import (
	"context"
	"errors"
	"math/rand/v2"
	"net/netip"
	"sync"

	"github.com/xdplb/xdplb/control/sockets"
	"github.com/xdplb/xdplb/internal/balance"
	"github.com/xdplb/xdplb/internal/netfilter"
	"github.com/xdplb/xdplb/loader"
)

// A closer ends connections that are in good health, on an operator's order.
type closer struct {
	Node
	conntrack netfilter.Conntrack
	// challenges go on for several seconds after a flow has ended.
	challenges sync.WaitGroup
}

func (c *closer) close() {
	c.challenges.Wait()
	c.conntrack.Close()
}

// someOf picks at random, so that no kind of client is always the one to move.
func someOf[T any](all []T, count int) []T {
	rand.Shuffle(len(all), func(i, j int) { all[i], all[j] = all[j], all[i] })
	return all[:min(count, len(all))]
}

// closeSockets aborts some of this node's own backend's, which resets their clients.
func (c *closer) closeSockets(closing balance.Closing, translated bool) (closed int, err error) {
	vips := []netip.Addr{closing.Service.VIP}
	wanted := func(service, client netip.AddrPort) bool {
		return service == closing.Service.AddrPort() && (closing.WithOwn || client.Addr() != service.Addr())
	}

	var found []sockets.Connection
	err = sockets.VisitConnections(vips, func(s sockets.Connection) {
		if s.Open && wanted(s.Local, s.Remote) {
			found = append(found, s)
		}
	})
	if err == nil {
		closed, err = sockets.CloseOnHost(someOf(found, closing.Count))
	}
	if err != nil || !translated || closed == closing.Count {
		return closed, err
	}

	found = nil
	err = c.conntrack.VisitTranslations(vips, func(t netfilter.Translation) {
		if t.Open && wanted(t.Service, t.Client) {
			found = append(found, sockets.Connection{Local: t.Backend, Remote: t.ClientAsSeen})
		}
	})
	if err != nil {
		return closed, err
	}
	more, err := sockets.CloseOnHostOrInPods(someOf(found, closing.Count-closed))
	if err == nil && more == 0 && len(found) >= closing.Count-closed {
		err = errors.New("netfilter takes them on to other machines: end them there")
	}
	return closed + more, err
}

// closeFlows forgets some of those under NAT, and has their clients find that out.
func (c *closer) closeFlows(ctx context.Context, closing balance.Closing, backend netip.Addr) (closed int, err error) {
	// A hash table's order is as good as chance.
	err = c.endFlows(ctx, &c.challenges, func(flow loader.Flow) bool {
		ends := closed < closing.Count && flow.State == loader.FlowOpen && flow.Service == closing.Service.AddrPort() && flow.Backend.Addr() == backend
		if ends {
			closed++
		}
		return ends
	})
	return closed, err
}
