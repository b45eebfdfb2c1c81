package plan_test

import (
	"net/netip"
	"testing"
	"time"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/loader/table"
)

// An agent always steps after Configure, but other callers need not.
func TestViewBetweenConfigureAndStep(t *testing.T) {
	now, address := time.Now(), netip.MustParseAddr("10.0.0.1")
	first := config.VIP{Address: netip.MustParseAddr("10.0.0.10"), Services: []config.Service{{Port: 80}}}
	cfg := config.Config{ProbeInterval: 20 * time.Millisecond, GoneAfter: 2 * time.Second, VIPs: []config.VIP{first}}
	planner := plan.New(now, cfg, plan.Identity{ID: table.MemberID{Addr: address}, Instance: 1}, table.Table{}, 0)
	segment := plan.Segment{Link: table.Link{Index: 2}, Address: address, Carrier: true}
	planner.Step(now, plan.Observations{Segments: map[netip.Addr]plan.Segment{first.Address: segment}})

	first.Services = []config.Service{{Port: 80}, {Port: 81}}
	cfg.VIPs = []config.VIP{first, {Address: first.Address.Next(), Services: first.Services}}
	planner.Configure(now, cfg)
	if views := planner.View(); len(views) != 2 || len(views[0].Services) != 1 {
		t.Errorf("the view is %+v, want the last step's", views)
	}
}
