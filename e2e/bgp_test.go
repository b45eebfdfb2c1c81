package e2e

import (
	"fmt"
	"net/netip"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/vishvananda/netlink"

	"github.com/xdplb/xdplb/control/admin"
	"github.com/xdplb/xdplb/lab/fleet"
	"github.com/xdplb/xdplb/lab/labtest"
	"github.com/xdplb/xdplb/lab/workload"
)

const (
	// pastHoldTime outlasts the shortest, which these tests use.
	pastHoldTime = 4 * time.Second
	withCalmBFD  = "{address: gateway, holdTime: 3s, bfd: {interval: 300ms}}"
)

// startBGPSite returns three racks that serve both VIPs.
func startBGPSite(t *testing.T, suite fleet.Suite, neighbor string, bfd time.Duration) site {
	t.Helper()
	s := newSite(t, bgpConfig(neighbor), false, 1, 2, 3)
	s.runRouter(suite, s.router(), fleet.BGPRouter{BFD: bfd, Peers: fleet.PeersAt(s.Nodes...)})
	s.launch(s.Nodes...)
	s.awaitSessions(s.Nodes...)
	s.awaitNextHops(s.Nodes...)
	return s
}

func TestUnderBGPUpkeepLosesNothing(t *testing.T) {
	forEachSuite(t, func(t *testing.T, suite fleet.Suite) {
		s := startBGPSite(t, suite, withCalmBFD, calmBFD)
		streams := []*stream{s.streamFrom(s.Client, apiOn(fleet.RoutedVIP)), s.streamFrom(s.Client, apiOn(fleet.RoutedVIP6))}
		s.expectSessionsOn(s.Nodes, streams...)
		streams[0].expectTrueAddresses(apiOn(fleet.RoutedVIP))

		s.succeed(s.Nodes[0], "drain")
		s.succeed(s.Nodes[1], "drain")
		s.awaitNextHops(s.Nodes[2])
		s.expectNextHopsThroughout(s.Nodes[2:], func() {
			s.succeed(s.Nodes[2], "drain") // The last stays.
			s.awaitSpread(s.Nodes, streams[0])
		})
		for _, node := range s.Nodes {
			s.succeed(node, "undrain")
		}
		s.awaitNextHops(s.Nodes...)

		for _, node := range s.Nodes {
			labtest.Check(t, node.StopAgent(t.Context()))
			s.awaitNextHops(s.Except(node)...)
			labtest.Check(t, node.StartAgent())
			s.awaitNextHops(s.Nodes...)
		}
		s.awaitSpread(s.Nodes, streams...)
		s.stopWithoutLoss(streams...)
		s.awaitServing(s.Nodes...)
	})
}

func TestWithBFDARouteOutlastsTheAgentAndNotTheKernel(t *testing.T) {
	forEachSuite(t, func(t *testing.T, suite fleet.Suite) {
		s := startBGPSite(t, suite, withCalmBFD, calmBFD)
		stream := s.streamFrom(s.Client, apiOn(fleet.RoutedVIP))
		each := func(do func(*fleet.Node) error) {
			for _, node := range s.Nodes {
				labtest.Check(t, do(node))
			}
		}
		s.expectNextHopsThroughout(s.Nodes, func() {
			each(func(node *fleet.Node) error { return node.Agent.Kill() })
			time.Sleep(pastHoldTime)
			each((*fleet.Node).StartAgent)
			s.awaitSessions(s.Nodes...)
		})
		s.expectNextHopsThroughout(s.Nodes, func() {
			each(func(node *fleet.Node) error { return node.Agent.Freeze() })
			time.Sleep(pastHoldTime)
			each(func(node *fleet.Node) error { return node.Agent.Thaw() })
			s.awaitSessions(s.Nodes...)
		})
		s.stopWithoutLoss(stream)

		// This waits for less than the restart time. BIRD heeds BFD, and FRR only the others' better routes.
		labtest.Check(t, s.Nodes[0].Agent.Kill())
		time.Sleep(time.Second)
		labtest.Check(t, s.Nodes[0].PowerOff())
		s.awaitNextHops(s.Nodes[1:]...)

		// That route must not come back into use before the machine can forward.
		returning := s.streamFrom(s.Client, apiOn(fleet.RoutedVIP))
		labtest.Check(t, s.Nodes[0].Boot())
		s.awaitNextHops(s.Nodes...)
		s.awaitSpread(s.Nodes, returning)
		s.stopWithoutLoss(returning)
	})
}

func TestUnderBGPADeathBreaksOnlyItsOwnConnections(t *testing.T) {
	forEachSuite(t, func(t *testing.T, suite fleet.Suite) {
		for name, row := range map[string]struct {
			neighbor       string
			bfd, detection time.Duration
		}{
			// The hold time is longer than the test would wait.
			"BFD":       {"{address: gateway, holdTime: 90s, bfd: {interval: 50ms, multiplier: 3}}", 50 * time.Millisecond, 150 * time.Millisecond},
			"hold_time": {"{address: gateway, holdTime: 3s}", 0, 3 * time.Second},
		} {
			t.Run(name, func(t *testing.T) {
				t.Parallel()
				s := startBGPSite(t, suite, row.neighbor, row.bfd)
				victim, dying := s.Nodes[0], s.streamFrom(s.Client, apiOn(fleet.RoutedVIP))
				dying.tolerance += row.detection
				s.expectSessionsOn(s.Nodes, dying)
				s.cutPower(victim, dying)
				s.awaitNextHops(s.Nodes[1:]...)

				returning := s.streamFrom(s.Client, apiOn(fleet.RoutedVIP))
				labtest.Check(t, victim.Boot())
				s.awaitNextHops(s.Nodes...)
				s.awaitSpread(s.Nodes, returning)
				s.stopWithoutLoss(returning)
			})
		}
	})
}

func TestConnectionsOutlastARoutersRestartAndItsDeath(t *testing.T) {
	forEachSuite(t, func(t *testing.T, suite fleet.Suite) {
		var neighbors []string
		for rack := 1; rack <= 3; rack++ {
			neighbors = append(neighbors, fmt.Sprintf("{address: 10.2.%d.1, holdTime: 3s}, {address: 10.2.%[1]d.2, holdTime: 3s}", rack))
		}
		s := newSiteBehind(t, 2, bgpConfig(strings.Join(neighbors, ", ")), false, 1, 2, 3)
		first := s.runRouter(suite, s.Routers[0], fleet.BGPRouter{Peers: fleet.PeersAt(s.Nodes...)})
		s.runRouter(suite, s.Routers[1], fleet.BGPRouter{Peers: fleet.PeersAt(s.Nodes...)})
		s.launch(s.Nodes...)
		s.awaitSessions(s.Nodes...)
		s.awaitNextHops(s.Nodes...)
		stream := s.streamFrom(s.Client, apiOn(fleet.RoutedVIP))

		labtest.Check(t, first.KillBGP())
		s.awaitWarning(s.Nodes[0], "BGP neighbour 10.2.1.1: it refuses connections to TCP port 179")
		labtest.Check(t, first.StartBGP(t.Context()))
		s.awaitSessions(s.Nodes...)
		s.awaitNextHops(s.Nodes...)
		s.awaitSpread(s.Nodes, stream)

		labtest.Check(t, s.Routers[0].PowerOff())
		labtest.Check(t, s.TurnTo(s.Routers[1]))
		s.awaitSpread(s.Nodes, stream)
		status := s.awaitWarning(s.Nodes[0], "BGP neighbour 10.2.1.1")
		if status.Condition != admin.Degraded || len(status.BGP) != 2 || status.BGP[0].Drops != 2 || !status.BGP[1].Established {
			t.Errorf("want the first of two sessions to have dropped twice: %s, %+v", status.Condition, status.BGP)
		}
		if sessions := labtest.Must(stream.Stop())(t).Sessions; len(sessions.Broken()) > 0 {
			t.Error(sessions)
		}
	})
}

func TestALoneNodeAnnouncesBeforeItsBackendListens(t *testing.T) {
	forEachSuite(t, func(t *testing.T, suite fleet.Suite) {
		s := newSite(t, bgpConfig(withCalmBFD), false, 1)
		node := s.Nodes[0]
		s.runRouter(suite, s.router(), fleet.BGPRouter{BFD: calmBFD, Peers: fleet.PeersAt(node)})
		labtest.Check(t, node.StartAgent())
		s.awaitNextHops(node)
		labtest.Must(workload.StartBackend(node.Host, workload.BackendConfig{}))(t)
		s.settle(node)
		s.expectTransfers(s.Client, apiOn(fleet.RoutedVIP), 1<<10, node)
		s.awaitSessions(node)
		s.expectDiagnosis(node, nil)
		expectMentions(t, s.statusText(node), "announced by bgp from 10.2.1.11", "up, detects in 900ms")
		expectMentions(t, labtest.Must(node.Monitoring(t.Context(), "/metrics"))(t),
			`xdplb_bgp_session_up{interface="eth0",neighbor="gateway"} 1`, `xdplb_bfd_session_up{interface="eth0",neighbor="gateway"} 1`)

		s.expectNextHopsThroughout(s.Nodes, func() {
			labtest.Check(t, node.StopAgent(t.Context()))
			s.expectTransfers(s.Client, apiOn(fleet.RoutedVIP), 1<<10, node)
			labtest.Check(t, node.StartAgent())
			s.awaitSessions(node)
		})
	})
}

// Each rack peers in another way.
func TestWaysOfPeering(t *testing.T) {
	forEachSuite(t, func(t *testing.T, suite fleet.Suite) {
		const bfd, password = ", bfd: {interval: 300ms}}", "s3cret-of-the-rack"
		s := newSite(t, bgpConfig("{address: gateway}"), false, 1, 2, 3, 4)
		loopback := netip.MustParseAddr("10.3.0.14")
		for i, neighbor := range []string{
			"{address: 10.2.1.1, remoteAS: 4200000000, passwordFile: /etc/xdplb/bgp, communities: ['65000:7', '4200000001:1:2']",
			"{address: gateway6, passwordFile: /etc/xdplb/bgp",
			"{interface: eth0",
			"{address: 10.2.0.1, multihop: true, sourceAddress: 10.3.0.0/24",
		} {
			node := s.Nodes[i]
			labtest.Check(t, node.Configure("peers: [10.2.1.11]\n"+bgpConfig(neighbor+bfd)))
			labtest.Check(t, node.WriteFile("/etc/xdplb/bgp", []byte(password+"\r\n"), 0o600))
			node.Flags = []string{"--bgp-local-as", strconv.Itoa(4200000001 + i)}
		}
		labtest.Check(t, s.Nodes[3].Do(func() error {
			return netlink.AddrAdd(labtest.Must(netlink.LinkByName("lo"))(t), labtest.Must(netlink.ParseAddr(loopback.String()+"/32"))(t))
		}))
		labtest.Check(t, s.router().SetRoute(netip.PrefixFrom(loopback, 32), s.Nodes[3].Addr()))
		routing := s.runRouter(suite, s.router(), fleet.BGPRouter{AS: 4200000000, BFD: calmBFD, Peers: []fleet.BGPPeer{
			{AS: 4200000001, Address: s.Nodes[0].Addr(), Password: password},
			{AS: 4200000002, Address: s.Nodes[1].AddrLike(fleet.RoutedVIP6), Password: password},
			{AS: 4200000003, Interface: "eth3"},
			{AS: 4200000004, Address: loopback, Via: s.router().Addr()},
		}})

		// BIRD does not spread one route over neighbours that are near and far, so each is seen alone.
		for _, node := range s.Nodes {
			labtest.Check(t, node.Start())
			s.awaitSessions(node)
			s.awaitNextHops(node)
			s.settle(node)
			for _, vip := range routedVIPs {
				s.expectTransfers(s.Client, apiOn(vip), 1<<10, node)
			}
			if node == s.Nodes[0] {
				want := map[fleet.Suite][]string{fleet.FRR: {"65000:7", "4200000001:1:2"}, fleet.BIRD: {"(65000,7)", "(4200000001, 1, 2)"}}
				expectMentions(t, s.askAbout(routing, fleet.RoutedVIP), want[suite]...)
				expectMentions(t, s.askAbout(routing, fleet.RoutedVIP6), "fe80::")
				shown := s.succeed(node, "config", "print") + s.succeed(node, "manifest") + s.succeed(node, "status", "-o", "json") + node.Log()
				if strings.Contains(shown, password) {
					t.Errorf("the password shows in:\n%s", shown)
				}
			}
			labtest.Check(t, node.PowerOff())
			s.awaitNextHops()
		}
	})
}

func TestPriorityMakesALessPreferredRoute(t *testing.T) {
	forEachSuite(t, func(t *testing.T, suite fleet.Suite) {
		for name, as := range map[string][4]uint32{
			"iBGP":       {fleet.RouterAS, fleet.RouterAS, fleet.RouterAS, fleet.RouterAS},
			"an_AS_each": {65001, 65002, 65003, 65004},
		} {
			t.Run(name, func(t *testing.T) {
				t.Parallel()
				s := newSite(t, bgpConfig("{address: gateway}"), false, 1, 2, 3, 4)
				peers := fleet.PeersAt(s.Nodes...)
				for i, priority := range []string{"50", "100", "100", "0"} {
					peers[i].AS = as[i]
					s.Nodes[i].Flags = []string{"--priority", priority, "--bgp-local-as", fmt.Sprint(as[i])}
				}
				s.runRouter(suite, s.router(), fleet.BGPRouter{Peers: peers})
				s.launch(s.Nodes...)
				s.awaitSessions(s.Nodes[:3]...)
				s.awaitNextHops(s.Nodes[1:3]...)
				s.expectTransfers(s.Client, apiOn(fleet.RoutedVIP), 1<<10, s.Nodes...)
				s.awaitServing(s.Nodes...)

				s.succeed(s.Nodes[1], "drain")
				s.succeed(s.Nodes[2], "drain")
				s.awaitNextHops(s.Nodes[0])
				for _, node := range s.Nodes[:3] {
					labtest.Check(t, node.StopAgent(t.Context()))
				}
				s.awaitNextHops()
			})
		}
	})
}
