package cluster

import (
	"net/netip"
	"sync/atomic"
	"testing"
	"testing/synctest"
)

func TestAStormOfBeaconsCrowdsOutNoPeerOrMember(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var started atomic.Int32
		j := newJoiner(func(netip.Addr) error {
			started.Add(1)
			<-t.Context().Done()
			return nil
		})
		for i := range 10 * maxBeaconJoins {
			j.FollowBeacon(netip.AddrFrom4([4]byte{10, 0, 1, byte(i)}))
		}
		if synctest.Wait(); started.Load() != maxBeaconJoins {
			t.Errorf("beacons started %d exchanges, want %d", started.Load(), maxBeaconJoins)
		}

		j.JoinPeer(member4)
		j.Sync(member4.Next())
		if synctest.Wait(); started.Load() != maxBeaconJoins+2 {
			t.Errorf("%d exchanges started with a peer and a member", started.Load()-maxBeaconJoins)
		}
	})
}
