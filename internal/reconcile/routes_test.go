package reconcile

import (
	"errors"
	"net/netip"
	"testing"

	"github.com/xdplb/xdplb/control/host"
	"github.com/xdplb/xdplb/internal/agent"
	"github.com/xdplb/xdplb/loader/table"
)

type fakeKeeper struct{ err error }

func (k *fakeKeeper) Serve(map[netip.Addr]table.Ifindex) error { return k.err }
func (*fakeKeeper) Repair(host.Network) ([]string, error)      { return nil, nil }

func TestARouteThatMayNotHaveGoneCountsNeitherAsGoneNorAsThere(t *testing.T) {
	const link = 2
	stays, leaves := netip.MustParseAddr("10.0.0.10"), netip.MustParseAddr("10.0.0.11")
	board := agent.NewBoard(agent.Facts{Routed: map[netip.Addr]table.Ifindex{stays: link, leaves: link}})
	keeper := &fakeKeeper{err: errors.New("netlink fails")}
	routes := &Routes{Node: Node{Board: board}, keeper: keeper}
	wanted := routesWanted{vips: map[netip.Addr]table.Ifindex{stays: link}}

	if err := routes.reconcile(wanted); err == nil {
		t.Fatal("the failure is not reported")
	}
	if routed := board.Facts().Routed; routed[stays] != link || routed[leaves] == 0 || routed[leaves] == link {
		t.Errorf("after the failure it acknowledges %v", routed)
	}

	keeper.err = nil
	if err := routes.reconcile(wanted); err != nil {
		t.Fatal(err)
	}
	if routed := board.Facts().Routed; routed[stays] != link || len(routed) != 1 {
		t.Errorf("after the retry it acknowledges %v", routed)
	}
}
