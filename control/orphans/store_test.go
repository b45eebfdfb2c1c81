package orphans

import (
	"net/netip"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/xdplb/xdplb/control/cluster"
	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/loader/table"
)

func vip(n int) netip.Addr { return netip.AddrFrom4([4]byte{10, 0, 1, byte(n)}) }

func listOf(vip netip.Addr, connections int) *cluster.ConnectionList {
	list := &cluster.ConnectionList{VIP: vip}
	for i := range connections {
		list.Add(6443, netip.AddrPortFrom(netip.AddrFrom4([4]byte{10, 1, 0, byte(i >> 16)}), uint16(i)))
	}
	return list
}

// A testStore gives each list that it keeps a later sequence number.
type testStore struct {
	*ReplicaStore
	t        *testing.T
	sequence uint64
}

func storeTest(t *testing.T, test func(*testStore)) {
	synctest.Test(t, func(t *testing.T) { test(&testStore{ReplicaStore: NewReplicaStore(), t: t}) })
}

// keep stores the same connections on each VIP for the owners from first to last. The lists share their memory.
func (s *testStore) keep(first, last table.Instance, connections *cluster.ConnectionList) {
	for owner := first; owner <= last; owner++ {
		for n := range config.MaxVIPs {
			s.sequence++
			list := *connections
			list.Instance, list.VIP, list.Sequence = owner, vip(n), s.sequence
			s.Keep(&list)
		}
	}
}

// expect checks how many of those owners' lists are stored.
func (s *testStore) expect(first, last table.Instance, want int) {
	s.t.Helper()
	got := 0
	for key := range s.replicas {
		if first <= key.owner && key.owner <= last {
			got++
		}
	}
	if got != want {
		s.t.Errorf("owners %d to %d have %d lists, want %d", first, last, got, want)
	}
}

func (s *testStore) expectProblem(want bool) {
	s.t.Helper()
	if err := s.Problem(); (err != nil) != want {
		s.t.Errorf("the problem is %v, want one: %t", err, want)
	}
}

func membersUpTo(last table.Instance) func(table.Instance, netip.Addr) bool {
	return func(owner table.Instance, _ netip.Addr) bool { return owner <= last }
}

var (
	emptyList = listOf(vip(0), 0)
	shortList = listOf(vip(0), 3)
	fullList  = listOf(vip(0), cluster.MaxListedConnections)
)

func TestTheLatestListStandsInWhateverOrderTheyArrive(t *testing.T) {
	for _, latest := range []int{0, 5} {
		store := NewReplicaStore()
		for _, sent := range []struct{ sequence, connections int }{{1, 1}, {3, latest}, {2, 2}} {
			list := listOf(vip(0), sent.connections)
			list.Sequence = uint64(sent.sequence)
			store.Keep(list)
		}
		if got := store.take(replicaKey{vip: vip(0)}).Len(); got != latest {
			t.Errorf("the store has %d connections, want %d", got, latest)
		}
	}
}

func TestAFullClusterFitsAcrossARebootOfAll(t *testing.T) {
	storeTest(t, func(s *testStore) {
		s.keep(1, 2*config.MaxPeers, listOf(vip(0), 5000))
		s.expect(1, 2*config.MaxPeers, 2*config.MaxPeers*config.MaxVIPs)
		s.expectProblem(false)
	})
}

func TestUselessListsMakeRoomForCurrentOnes(t *testing.T) {
	for name, fill := range map[string]func(*testStore){
		"empty":      func(s *testStore) { s.keep(100, 300, emptyList) },
		"many stale": func(s *testStore) { s.keep(100, 226, shortList); time.Sleep(grace) },
		"long stale": func(s *testStore) { s.keep(100, 102, fullList); time.Sleep(grace) },
	} {
		t.Run(name, func(t *testing.T) {
			storeTest(t, func(s *testStore) {
				// The oldest lists of all are those of a member whose agent is down.
				s.keep(1, 1, shortList)
				s.Retain(membersUpTo(1))
				time.Sleep(time.Hour)
				fill(s)
				s.keep(2, 3, fullList)
				s.expect(1, 3, 3*config.MaxVIPs)
				s.expectProblem(false)
			})
		})
	}
}

func TestListsOfMembersThatChoseOtherStoresGoOldestFirst(t *testing.T) {
	storeTest(t, func(s *testStore) {
		for owner := table.Instance(1); owner <= 10; owner++ {
			s.keep(owner, owner, fullList)
			s.Retain(membersUpTo(10))
			time.Sleep(grace)
		}
		s.expect(1, 6, 0)
		s.expect(7, 10, 4*config.MaxVIPs)
	})
}

func TestAnOverfullStoreIsBoundedAndSaysSo(t *testing.T) {
	for _, test := range []struct {
		list   *cluster.ConnectionList
		owners table.Instance
		fit    int
	}{{shortList, 130, maxLists}, {fullList, 5, maxConnections / cluster.MaxListedConnections}} {
		storeTest(t, func(s *testStore) {
			s.keep(1, test.owners, test.list)
			s.expect(1, test.owners, test.fit)
			s.expectProblem(true)
			time.Sleep(grace)
			s.expectProblem(false)
		})
	}
}

func TestADepartedOwnersListGoesAfterAGrace(t *testing.T) {
	storeTest(t, func(s *testStore) {
		s.keep(1, 4, shortList)
		time.Sleep(time.Hour)
		s.Retain(membersUpTo(1))
		time.Sleep(grace - time.Second)
		s.keep(3, 3, shortList) // Its report has yet to arrive.
		s.Retain(membersUpTo(2))
		s.expect(4, 4, config.MaxVIPs)

		time.Sleep(time.Second)
		s.keep(5, 5, shortList)
		s.expect(1, 3, 3*config.MaxVIPs)
		s.expect(4, 4, 0)
	})
}

func TestAMembersListOutlastsItsAgentForADay(t *testing.T) {
	storeTest(t, func(s *testStore) {
		s.keep(1, 1, shortList)
		time.Sleep(23 * time.Hour)
		s.Retain(membersUpTo(1))
		s.expect(1, 1, config.MaxVIPs)
		time.Sleep(time.Hour)
		s.Retain(membersUpTo(1))
		s.expect(1, 1, 0)
	})
}

func TestANoticeCountsUnlessItsOwnerHasSpokenSince(t *testing.T) {
	listAt := func(sent time.Duration, ownerGone bool) *cluster.ConnectionList {
		list := *shortList
		list.Sequence, list.OwnerGone = uint64(sent), ownerGone
		return &list
	}
	store, kept := NewReplicaStore(), listAt(time.Minute, false)
	store.Keep(kept)
	store.Keep(listAt(time.Minute-2*noticeLag, true))
	if got := store.TakeNotices(); len(got) > 0 {
		t.Errorf("an outdated notice counts: %v", got)
	}

	store.Keep(listAt(time.Minute-noticeLag/2, true))
	for _, want := range [][]*cluster.ConnectionList{{kept}, nil} {
		if got := store.TakeNotices(); !slices.Equal(got, want) {
			t.Errorf("got %v, want %v", got, want)
		}
	}
}
