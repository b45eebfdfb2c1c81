package plan_test

import (
	"cmp"
	"maps"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/loader/table"
)

var lockstepService = netip.MustParseAddrPort("10.0.1.0:80")

func newTrio(forwarding config.Forwarding) *lockstep {
	cfg := configWith(1, 1, 80)
	cfg.VIPs[0].Forwarding = forwarding
	return newLockstep(cfg, cfg, cfg)
}

func isTry(probe plan.Endpoint) bool { return probe.TryPort != 0 }

func isEchoToVIP(probe plan.Endpoint) bool {
	return probe.Address == lockstepService.Addr() && !isTry(probe)
}

// rolesOf returns those that the first member's table gives another.
func (l *lockstep) rolesOf(member int) table.Roles {
	for _, backend := range l.plans[0].Table.VIPs[0].Services[0].Backends {
		if backend.Member == l.plans[member].Report.ID {
			return backend.Roles
		}
	}
	return 0
}

func (l *lockstep) expectRoles(t *testing.T, when string, member int, want table.Roles) {
	t.Helper()
	if got := l.rolesOf(member); got != want {
		t.Errorf("%s, member %d has the roles %05b, want %05b", when, member, got, want)
	}
}

const (
	directRoles = table.Ready | table.Fallback | table.Live | table.MayOwn
	natRoles    = table.Ready | table.Fallback | table.NAT
)

func TestAFilterCausesNATUntilItGoes(t *testing.T) {
	for name, filtered := range map[string]func(plan.Endpoint) bool{"tries": isTry, "answers from the VIP": isEchoToVIP} {
		t.Run(name, func(t *testing.T) {
			l := newTrio(config.ForwardingAuto)
			l.loses = func(probe plan.Endpoint) bool { return probe.MAC[5] == 1 && filtered(probe) }
			l.run(time.Second)
			l.expectRoles(t, "while it may have direct connections", 1, natRoles|table.MayOwn)
			l.run(10 * time.Second)
			l.expectRoles(t, "behind the filter", 1, natRoles)
			l.expectRoles(t, "beside the filter", 2, directRoles)

			l.loses, l.seen[0].Flows = nil, map[netip.AddrPort]int{lockstepService: 1}
			l.run(500 * time.Millisecond)
			l.expectRoles(t, "after the filter", 1, directRoles)
			for _, flows := range []int{1, 0} {
				l.seen[0].Flows[lockstepService] = flows
				l.run(10 * time.Second)
				if translating := l.plans[0].Table.Translates(); translating != (flows > 0) {
					t.Errorf("with %d flows left, translating is %t", flows, translating)
				}
			}
		})
	}
}

func TestAMemberBehindARouterIsNotTried(t *testing.T) {
	l := newTrio(config.ForwardingAuto)
	l.run(time.Second)
	l.expectRoles(t, "on the segment", 1, directRoles)
	l.seen[0].Hops = map[netip.Addr]table.MAC{l.plans[1].Report.VIPs[0].Address: {2, 0xfe, 0, 0, 0, 1}}
	l.run(time.Second)
	l.expectRoles(t, "behind a router", 1, natRoles)
}

func TestNeitherLossNorDeathCausesNAT(t *testing.T) {
	l, random := newTrio(config.ForwardingAuto), rand.New(rand.NewPCG(1, 2))
	l.loses = func(plan.Endpoint) bool { return random.IntN(100) < 30 }
	for elapsed := time.Duration(0); elapsed < 5*time.Minute; elapsed += probeInterval {
		l.off[2] = elapsed%time.Minute > 50*time.Second
		l.run(probeInterval)
		if l.plans[0].Table.Translates() {
			t.Fatalf("NAT after %s: %+v", elapsed, l.plans[0].Table.VIPs[0].Services[0].Backends)
		}
	}
}

func TestASlowNetworkCausesNoNATAndHidesNoFilter(t *testing.T) {
	l := newTrio(config.ForwardingAuto)
	l.roundTrip = 30 * probeInterval
	// The prober takes a reply only to a probe that it has sent in every round since.
	sentSince := map[plan.Endpoint]time.Time{}
	filtered := false
	l.loses = func(probe plan.Endpoint) bool {
		return probe.Address == lockstepService.Addr() && (filtered || l.now.Sub(sentSince[probe]) < l.roundTrip)
	}
	run := func(duration time.Duration) (translated bool) {
		for range duration / probeInterval {
			l.run(probeInterval)
			translated = translated || l.plans[0].Table.Translates()
			maps.DeleteFunc(sentSince, func(probe plan.Endpoint, _ time.Time) bool { return !slices.Contains(l.plans[0].Probes, probe) })
			for _, probe := range l.plans[0].Probes {
				sentSince[probe] = cmp.Or(sentSince[probe], l.now)
			}
		}
		return translated
	}

	if run(10 * time.Second) {
		t.Error("NAT without a filter")
	}
	if filtered = true; !run(3 * time.Second) {
		t.Error("no NAT behind a filter")
	}
}

func TestSuspectMembersAreOfferedSYNsOnlyIfNoLiveOneListens(t *testing.T) {
	l := newTrio(config.ForwardingAuto)
	l.loses = func(plan.Endpoint) bool { return true }
	l.run(200 * time.Millisecond)
	l.expectRoles(t, "while the holder listens", 1, table.MayOwn)

	l.seen[0].Backends[lockstepService] = plan.Backend{Checked: true}
	l.run(probeInterval)
	l.expectRoles(t, "once it does not", 1, table.MayOwn|table.Fallback)
	if state := l.rolesOf(1).State(); state != table.StateSuspect {
		t.Errorf("a dump would call it %s", state)
	}
}

func TestAPathThatTheConfigNamesIsNotTested(t *testing.T) {
	for forwarding, want := range map[config.Forwarding]table.Roles{config.ForwardingDirect: directRoles, config.ForwardingNAT: natRoles} {
		l := newTrio(forwarding)
		l.loses = func(probe plan.Endpoint) bool {
			if probe.Address == lockstepService.Addr() {
				t.Fatalf("forwarding %s sends the probe %+v", forwarding, probe)
			}
			return false
		}
		l.run(time.Second)
		l.expectRoles(t, "with forwarding "+string(forwarding), 1, want)
	}
}

// A SYN that it sent back could not go on to a backend under NAT.
func TestAnUnlistedMemberWithFlowsIsOfferedNoSYN(t *testing.T) {
	l := newTrio(config.ForwardingAuto)
	l.seen[1].Backends[lockstepService] = plan.Backend{Checked: true, Unlisted: true}
	l.seen[1].Flows = map[netip.AddrPort]int{lockstepService: 1}
	l.run(time.Second)
	l.expectRoles(t, "with flows", 1, table.Live|table.MayOwn)
}

func TestABackendThatNATCannotReachIsNotShownAsReady(t *testing.T) {
	l := newTrio(config.ForwardingNAT)
	l.seen[1].Backends[lockstepService] = plan.Backend{Listener: netip.MustParseAddr("10.9.0.2"), Checked: true, Healthy: true}
	l.run(time.Second)
	l.expectRoles(t, "bound to another address", 1, 0)
	if view := l.planners[0].View()[0].Services[0].Backends[1]; view.State == table.StateReady || view.Reason == "" {
		t.Errorf("the view is %+v", view)
	}
}

func TestOnlyAHolderWithFlowsKeepsTheVIPWhileItsAgentRestarts(t *testing.T) {
	for forwarding, keeps := range map[config.Forwarding]bool{config.ForwardingDirect: false, config.ForwardingNAT: true} {
		l := newTrio(forwarding)
		taken := func() bool {
			return slices.ContainsFunc(l.plans[1:], func(p plan.Plan) bool { return p.Table.VIPs[0].Holder })
		}
		l.seen[0].Stopping = true
		l.run(probeInterval)
		l.agentless = map[int]bool{0: true}
		l.run(20 * time.Second)
		if taken() == keeps {
			t.Errorf("with forwarding %s, another member has taken the VIP: %t", forwarding, taken())
		}
		if l.run(20 * time.Second); !taken() {
			t.Errorf("with forwarding %s, nobody takes the VIP from an agent that stays away", forwarding)
		}
	}
}

func TestForwardingDirectLeavesOutAMemberThatOnlyARouterReaches(t *testing.T) {
	for name, onSegment := range map[string]bool{"beyond the router": false, "on the segment even so": true} {
		t.Run(name, func(t *testing.T) {
			l := newTrio(config.ForwardingDirect)
			member := l.plans[1].Report
			l.seen[0].Hops = map[netip.Addr]table.MAC{member.VIPs[0].Address: {2, 0xfe, 0, 0, 0, 1}}
			l.loses = func(probe plan.Endpoint) bool { return !onSegment && probe.MAC == member.VIPs[0].MAC }
			for range time.Second / probeInterval {
				if l.run(probeInterval); !onSegment && l.rolesOf(1)&^table.MayOwn != 0 {
					t.Fatalf("it has the roles %05b", l.rolesOf(1))
				}
			}
			roles, unreachable := table.Roles(0), []table.MemberID{member.ID}
			if onSegment {
				roles, unreachable = directRoles, nil
			}
			l.expectRoles(t, "once its path is tested", 1, roles)
			if view := l.planners[0].View()[0]; !slices.Equal(view.Unreachable, unreachable) {
				t.Errorf("the unreachable members are %v, want %v", view.Unreachable, unreachable)
			}
		})
	}
}
