package cluster

import (
	"net/netip"
	"reflect"
	"testing"

	"github.com/xdplb/xdplb/loader/table"
)

func FuzzListsWithPositions(f *testing.F) {
	for _, positions := range [][]table.Position{{}, {{Client: 1, Backend: 0xfffffffe}}} {
		list := &ConnectionList{Instance: 1, Sequence: 2, VIP: vip4, Positions: positions, OwnerGone: len(positions) == 0}
		list.Add(6443, netip.MustParseAddrPort("10.0.0.100:40000"))
		body := list.message()[2:]
		if decoded, err := decodePositions(body); !reflect.DeepEqual(decoded, list) {
			f.Errorf("%+v came back as %+v: %v", list, decoded, err)
		}
		for size := range len(body) + 1 {
			f.Add(body[:size])
		}
	}

	f.Fuzz(func(t *testing.T, body []byte) {
		list, err := decodePositions(body)
		if err == nil && len(list.Positions) != 0 && len(list.Positions) != list.Len() {
			t.Errorf("%x has %d positions for %d connections", body, len(list.Positions), list.Len())
		}
	})
}
