package fleet_test

import (
	"fmt"
	"net/netip"
	"slices"
	"testing"

	"github.com/xdplb/xdplb/lab/fleet"
	"github.com/xdplb/xdplb/lab/labtest"
)

func TestRestartedRouterLearnsAPeersRoute(t *testing.T) {
	const origin = `router id 10.0.0.11;
		protocol device {}
		protocol static { ipv4; route 10.9.0.10/32 blackhole; }
		protocol bgp { local as 65010; neighbor 10.0.0.1 as 65000; connect delay time 1; connect retry time 1; error wait time 1, 1;
			ipv4 { import none; export all; }; }`
	for _, suite := range fleet.Suites() {
		t.Run(string(suite), func(t *testing.T) {
			t.Parallel()
			lan := labtest.Must(labtest.New(t).AddSwitch())(t)
			labtest.Require(t, "bird", fleet.BIRD.Installed())
			labtest.Require(t, string(suite), suite.Installed())
			router, peer := labtest.Must(lan.AddHost("router", "10.0.0.1/24"))(t), labtest.Must(lan.AddHost("peer", "10.0.0.11/24"))(t)
			config := fleet.BGPRouter{ID: router.Addr(), Peers: []fleet.BGPPeer{{Address: peer.Addr()}}}.Config(suite)
			routing := labtest.Must(fleet.StartRouting(t.Context(), suite, router, config))(t)
			labtest.Check(t, routing.KillBGP())
			labtest.Check(t, routing.StartBGP(t.Context()))
			labtest.Must(fleet.StartRouting(t.Context(), fleet.BIRD, peer, origin))(t)

			labtest.Eventually(t, func() error {
				hops, err := fleet.NextHops(router, netip.MustParseAddr("10.9.0.10"))
				if err == nil && !slices.Equal(hops, []fleet.NextHop{{Gateway: peer.Addr(), Interface: "eth0"}}) {
					err = fmt.Errorf("the next hops are %v:\n%s", hops, routing.Log())
				}
				return err
			})
		})
	}
}
