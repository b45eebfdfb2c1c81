package chaos

import (
	"bytes"
	"context"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/xdplb/xdplb/lab/fleet"
)

const entryInterval = 50 * time.Millisecond

// An entry is the member that the client's neighbour cache had for a VIP at a moment.
type entry struct {
	at     time.Time
	member member
}

// watchEntries records them, for a client that sends to the VIP's MAC itself.
func (r *rig) watchEntries(vip netip.Addr) (stop func() []entry) {
	var (
		seen    []entry
		watcher sync.WaitGroup
	)
	ctx, cancel := context.WithCancel(r.t.Context())
	if r.layout.client == outside && r.layout.network != racks {
		watcher.Go(func() {
			for fleet.Sleep(ctx, entryInterval) == nil {
				mac, _ := r.Client.Neighbor(vip) // Without one it asks, and any member may answer.
				if m := slices.IndexFunc(r.Nodes, func(node *fleet.Node) bool { return bytes.Equal(node.MAC(), mac) }); m >= 0 {
					seen = append(seen, entry{time.Now(), member(m)})
				}
			}
		})
	}
	return func() []entry {
		cancel()
		watcher.Wait()
		return seen
	}
}

// entered returns the members at which the client's packets may have arrived in the period.
func (c checker) entered(p period) (members group) {
	next, _ := slices.BinarySearchFunc(c.load.entries, p.from.Add(-2*entryInterval), func(e entry, t time.Time) int { return e.at.Compare(t) })
	for ; next < len(c.load.entries) && c.load.entries[next].at.Before(p.to.Add(2*entryInterval)); next++ {
		members |= only(c.load.entries[next].member)
	}
	if members == 0 {
		return c.agents
	}
	return members
}

// moved reports whether the client turned to another member in the period.
func (c checker) moved(p period) bool { return len(c.entered(p).members()) > 1 }
