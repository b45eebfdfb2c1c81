package orphans

import (
	"context"
	"net/netip"
	"time"

	"github.com/xdplb/xdplb/control/cluster"
	"github.com/xdplb/xdplb/control/mailbox"
	"github.com/xdplb/xdplb/loader"
	"github.com/xdplb/xdplb/loader/table"
)

const (
	// refreshInterval serves a store whose agent restarted too quickly to be missed.
	refreshInterval = 5 * time.Second
	// firstRetry follows a failed delivery. The pause then doubles, up to refreshInterval.
	firstRetry = 250 * time.Millisecond
)

// Replicas are this node's connection lists, and the members that should store each, by VIP.
// The stores of a VIP without a list keep whatever they have.
type Replicas struct {
	Lists  map[netip.Addr]*cluster.ConnectionList
	Stores map[netip.Addr][]table.MemberID
}

// A Replicator keeps the stores' copies of this node's lists current.
type Replicator struct {
	self   table.Instance
	send   func(table.MemberID, *cluster.ConnectionList) error
	wanted mailbox.Mailbox[Replicas]
}

// A feed carries one VIP's lists to one store. Each has a goroutine, so that a dead store holds up no other.
type feed struct {
	lists mailbox.Mailbox[*cluster.ConnectionList]
	stop  context.CancelFunc
}

type feedKey struct {
	store table.MemberID
	vip   netip.Addr
}

// NewReplicator returns one that delivers lists with send, which it calls from several goroutines.
func NewReplicator(self table.Instance, send func(table.MemberID, *cluster.ConnectionList) error) *Replicator {
	return &Replicator{self: self, send: send, wanted: mailbox.New[Replicas]()}
}

// Set says what the stores should have from now on. It never blocks. The maps and the lists must not be
// modified afterwards.
func (r *Replicator) Set(replicas Replicas) { r.wanted.Put(replicas) }

// Run delivers, refreshes and retries until ctx ends. It does not wait for a send that is under way,
// which may be dialling a dead machine.
func (r *Replicator) Run(ctx context.Context) error {
	feeds := map[feedKey]*feed{}
	for {
		select {
		case <-ctx.Done():
			return nil
		case replicas := <-r.wanted:
			r.reconcile(ctx, feeds, replicas)
		}
	}
}

// reconcile gives each feed that the replicas need its latest list, and stops the others.
func (r *Replicator) reconcile(ctx context.Context, feeds map[feedKey]*feed, replicas Replicas) {
	needed := map[feedKey]bool{}
	for vip, list := range replicas.Lists {
		for _, store := range replicas.Stores[vip] {
			key := feedKey{store, vip}
			if feeds[key] == nil {
				feeds[key] = r.startFeed(ctx, store)
			}
			feeds[key].lists.Put(list)
			needed[key] = true
		}
	}
	for key, f := range feeds {
		if !needed[key] {
			f.stop()
			delete(feeds, key)
		}
	}
}

func (r *Replicator) startFeed(ctx context.Context, store table.MemberID) *feed {
	ctx, stop := context.WithCancel(ctx)
	lists := mailbox.New[*cluster.ConnectionList]()
	go r.runFeed(ctx, store, lists)
	return &feed{lists, stop}
}

func (r *Replicator) runFeed(ctx context.Context, store table.MemberID, lists <-chan *cluster.ConnectionList) {
	var current *cluster.ConnectionList
	var again <-chan time.Time
	retry := firstRetry
	for {
		select {
		case <-ctx.Done():
			return
		case next := <-lists:
			if current != nil && current.SameConnections(next) {
				continue
			}
			current = next
		case <-again:
		}

		switch err := r.deliver(ctx, store, *current); {
		case err != nil:
			again, retry = time.After(retry), min(2*retry, refreshInterval)
		case current.Len() > 0:
			again, retry = time.After(refreshInterval), firstRetry
		default:
			again, retry = nil, firstRetry // A store that has lost an empty list has lost nothing.
		}
	}
}

func (r *Replicator) deliver(ctx context.Context, store table.MemberID, list cluster.ConnectionList) error {
	// The kernel's clock goes on across restarts of the agent, as the instance does. It is read before
	// ctx is, so that a feed which was stopped never outranks the next one to the same store.
	list.Instance, list.Sequence = r.self, uint64(loader.Now())
	if ctx.Err() != nil {
		return ctx.Err()
	}
	return r.send(store, &list)
}
