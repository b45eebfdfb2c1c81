package orphans

import (
	"errors"
	"net/netip"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/xdplb/xdplb/control/cluster"
	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/loader/table"
)

const self table.Instance = 7

func member(n int) table.MemberID {
	return table.MemberID{Addr: netip.AddrFrom4([4]byte{10, 0, 0, byte(n)})}
}

func TestChooseStores(t *testing.T) {
	// Each letter is a member: s is this node, a has an agent and - has none.
	for members, want := range map[string][]table.MemberID{
		"":      nil,
		"s":     nil,
		"as":    {member(0)},
		"saaa":  {member(1), member(2)},
		"aasa":  {member(3), member(0)},
		"-as-a": {member(4), member(1)},
		"-aa":   {member(1), member(2)},
	} {
		var view plan.VIPView
		for i, kind := range members {
			view.Members = append(view.Members, plan.MemberView{ID: member(i), Self: kind == 's', Agent: kind != '-'})
		}
		if got := ChooseStores(view); !slices.Equal(got, want) {
			t.Errorf("among %q: got %v, want %v", members, got, want)
		}
	}
}

// A network leads to real stores. A send to one that is absent fails, and one to member 0 hangs.
type network struct {
	t *testing.T

	mutex  sync.Mutex
	stores map[table.MemberID]*ReplicaStore
	sends  int
}

func (n *network) send(to table.MemberID, list *cluster.ConnectionList) error {
	if to == member(0) {
		<-n.t.Context().Done()
	}
	n.mutex.Lock()
	defer n.mutex.Unlock()
	n.sends++
	if n.stores[to] == nil {
		return errors.New("connection refused")
	}
	n.stores[to].Keep(list)
	return nil
}

// start gives a member a store with nothing in it.
func (n *network) start(store int) {
	n.mutex.Lock()
	defer n.mutex.Unlock()
	n.stores[member(store)] = NewReplicaStore()
}

func (n *network) expect(store, connections int) {
	n.t.Helper()
	synctest.Wait()
	kept := n.stores[member(store)].replicas[replicaKey{self, vip(0)}]
	if kept == nil {
		n.t.Fatalf("store %d has no list, want %d connections", store, connections)
	}
	if kept.list.Len() != connections {
		n.t.Fatalf("store %d has %d connections, want %d", store, kept.list.Len(), connections)
	}
}

func (n *network) sendsDuring(work func()) int {
	count := func() int {
		synctest.Wait()
		n.mutex.Lock()
		defer n.mutex.Unlock()
		return n.sends
	}
	before := count()
	work()
	return count() - before
}

func replicas(connections int, stores ...int) Replicas {
	wanted := Replicas{
		Lists:  map[netip.Addr]*cluster.ConnectionList{vip(0): listOf(vip(0), connections)},
		Stores: map[netip.Addr][]table.MemberID{},
	}
	for _, store := range stores {
		wanted.Stores[vip(0)] = append(wanted.Stores[vip(0)], member(store))
	}
	return wanted
}

// replicatorTest begins with the stores 1 and 2.
func replicatorTest(t *testing.T, test func(*testing.T, *Replicator, *network)) {
	synctest.Test(t, func(t *testing.T) {
		n := &network{t: t, stores: map[table.MemberID]*ReplicaStore{}}
		n.start(1)
		n.start(2)
		replicator := NewReplicator(self, n.send)
		go func() { _ = replicator.Run(t.Context()) }()
		test(t, replicator, n)
	})
}

func TestEachChangeReachesBothStoresAtOnce(t *testing.T) {
	replicatorTest(t, func(t *testing.T, r *Replicator, n *network) {
		for _, connections := range []int{2, 5, 0} {
			r.Set(replicas(connections, 1, 2))
			n.expect(1, connections)
			n.expect(2, connections)
			if sends := n.sendsDuring(func() { r.Set(replicas(connections, 1, 2)) }); sends > 0 {
				t.Errorf("the same list was sent %d more times", sends)
			}
		}
	})
}

func TestARestartedStoreIsRefreshedUnasked(t *testing.T) {
	replicatorTest(t, func(_ *testing.T, r *Replicator, n *network) {
		r.Set(replicas(2, 1))
		for range 3 {
			n.expect(1, 2)
			n.start(1)
			time.Sleep(refreshInterval)
		}
	})
}

func TestAFailedDeliveryIsRetriedUnaskedAndWithoutHaste(t *testing.T) {
	for _, connections := range []int{0, 2} {
		replicatorTest(t, func(t *testing.T, r *Replicator, n *network) {
			r.Set(replicas(connections, 3))
			if sends := n.sendsDuring(func() { time.Sleep(time.Minute) }); sends > 20 {
				t.Errorf("it tried %d times in a minute", sends)
			}
			n.start(3)
			time.Sleep(refreshInterval)
			n.expect(3, connections)
		})
	}
}

func TestAStoreThatHangsHoldsUpNoOther(t *testing.T) {
	replicatorTest(t, func(_ *testing.T, r *Replicator, n *network) {
		for connections := range 4 {
			r.Set(replicas(connections, 0, 1))
			n.expect(1, connections)
		}
	})
}

func TestNothingIsSentThatNoStoreNeeds(t *testing.T) {
	replicatorTest(t, func(t *testing.T, r *Replicator, n *network) {
		r.Set(replicas(2, 1))
		n.expect(1, 2)
		r.Set(replicas(0, 2))
		n.expect(2, 0)
		if sends := n.sendsDuring(func() { time.Sleep(time.Hour) }); sends > 0 {
			t.Errorf("a former store or an empty list took %d sends", sends)
		}
	})
}

func TestTheDeprecatedTestatorStillDelivers(t *testing.T) {
	replicatorTest(t, func(t *testing.T, _ *Replicator, n *network) {
		testator, wanted := NewTestator(self, n.send), replicas(2, 1)
		go func() { _ = testator.Run(t.Context()) }()
		testator.Wills.Put(Will{Lists: wanted.Lists, Executors: wanted.Stores})
		n.expect(1, 2)
	})
}
