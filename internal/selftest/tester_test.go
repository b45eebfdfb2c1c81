package selftest

import (
	"context"
	"errors"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/xdplb/xdplb/control/host"
	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/loader"
	"github.com/xdplb/xdplb/loader/table"
)

var (
	api     = netip.MustParseAddrPort("10.0.0.10:6443")
	segment = netip.MustParsePrefix("10.0.0.11/24")
	pods    = netip.MustParsePrefix("10.244.0.1/24")

	member, otherMember = netip.MustParseAddr("10.0.0.12"), netip.MustParseAddr("10.0.0.13")
	near, otherNear     = netip.MustParseAddr("10.0.0.100"), netip.MustParseAddr("10.0.0.101")
	far                 = netip.MustParseAddr("203.0.113.9")
)

// A fakeStack answers every probe that is not from a shut address.
type fakeStack struct {
	sync.Mutex
	sightings map[netip.Addr]loader.Sighting
	shut      []netip.Addr
	gateway   plan.Route
	stopped   bool
	broken    error
	probes    []plan.Probe
}

func (f *fakeStack) Sightings() ([]loader.Sighting, error) {
	f.Lock()
	defer f.Unlock()
	return slices.SortedFunc(maps.Values(f.sightings), func(a, b loader.Sighting) int { return a.Client.Compare(b.Client) }), nil
}

func (f *fakeStack) put(_ context.Context, probes map[plan.Probe]host.Site) (outcomes, error) {
	f.Lock()
	defer f.Unlock()
	if f.broken != nil {
		return nil, f.broken
	}
	found := outcomes{}
	for probe := range probes {
		f.probes = append(f.probes, probe)
		switch {
		case f.stopped || slices.Contains(f.shut, probe.From):
			found[probe] = outcome{obstacle: plan.ObstacleFirewall}
		case segment.Contains(probe.From):
			found[probe] = outcome{route: routeOnLink}
		default:
			found[probe] = outcome{route: f.gateway}
		}
	}
	return found, nil
}

func (f *fakeStack) listeningPorts() ([]uint16, error) {
	f.Lock()
	defer f.Unlock()
	if f.stopped {
		return nil, nil
	}
	return []uint16{api.Port()}, nil
}

func (*fakeStack) close() {}

// A rig runs a Tester in virtual time. The stack is the test's to change, except while it waits.
type rig struct {
	*fakeStack
	t       *testing.T
	tester  *Tester
	logs    *observer.ObservedLogs
	test    plan.SelfTest
	results Results
}

func withRig(t *testing.T, test func(*rig)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		core, logs := observer.New(zap.WarnLevel)
		r := &rig{t: t, logs: logs, tester: New(nil, zap.New(core))}
		r.fakeStack = &fakeStack{sightings: map[netip.Addr]loader.Sighting{}, gateway: "via 10.0.0.1"}
		r.tester.stack = r.fakeStack
		r.test = plan.SelfTest{Service: table.TCP.At(api), ListenerPort: api.Port(), Members: []plan.Probe{{From: member, To: table.TCP.At(api)}, {From: otherMember, To: table.TCP.At(api)}}}

		r.Lock()
		defer r.Unlock()
		go func() { _ = r.tester.Run(t.Context()) }()
		r.follow()
		test(r)
	})
}

func (r *rig) follow() {
	nic := host.Interface{Kind: "device", Addresses: []host.Address{{Prefix: segment}}}
	bridge := host.Interface{Kind: "bridge", Addresses: []host.Address{{Prefix: pods}}}
	r.tester.Targets.Put(Targets{Tests: []plan.SelfTest{r.test}, Sites: host.Sites{api.Addr(): {Interface: nic}}, Network: host.Network{nic, bridge}})
	r.wait(time.Millisecond)
}

func (r *rig) wait(duration time.Duration) {
	r.Unlock()
	defer r.Lock()
	time.Sleep(duration)
	synctest.Wait()
	select {
	case r.results = <-r.tester.Results:
	default:
	}
}

func (r *rig) complete(clients ...netip.Addr) {
	for _, client := range clients {
		r.sightings[client] = loader.Sighting{Service: api, Client: client, Completions: r.sightings[client].Completions + 1}
	}
	r.wait(lookInterval)
}

// stall has clients send a SYN and repeat it, in vain.
func (r *rig) stall(clients ...netip.Addr) {
	for range 2 {
		for _, client := range clients {
			earlier := r.sightings[client]
			r.sightings[client] = loader.Sighting{Service: api, Client: client, SYNs: earlier.SYNs + 1, Completions: earlier.Completions}
		}
		r.wait(time.Second)
	}
}

func (r *rig) expect(want ...plan.Fault) {
	r.t.Helper()
	for i := range want {
		want[i].Port = api.Port()
	}
	if result, tested := r.results[table.TCP.At(api)]; !tested || !slices.Equal(result.Faults, want) {
		r.t.Fatalf("tested: %t, with the faults %#v, want %#v", tested, result.Faults, want)
	}
}

func TestShuttingOutEveryMemberIsAFaultUntilMended(t *testing.T) {
	withRig(t, func(r *rig) {
		r.shut = []netip.Addr{member}
		r.wait(time.Second)
		r.expect()

		r.shut = []netip.Addr{member, otherMember}
		r.wait(time.Second)
		r.expect(plan.Fault{Clients: plan.ClientsMembers, Obstacle: plan.ObstacleFirewall})
		r.complete(near)
		r.expect(plan.Fault{Clients: plan.ClientsMembers, Obstacle: plan.ObstacleFirewall, ServesOthers: true})

		r.shut = nil
		r.wait(time.Second)
		r.expect()
	})
}

func TestHealthyBackendCostsAProbeASecond(t *testing.T) {
	withRig(t, func(r *rig) {
		for range time.Minute / lookInterval {
			r.complete(near, far)
		}
		r.expect()
		if len(r.probes) < 60 || len(r.probes) > 65 {
			t.Errorf("%d probes in a minute", len(r.probes))
		}
	})
}

func TestKnownClientsVoteOnAFirewall(t *testing.T) {
	withRig(t, func(r *rig) {
		r.complete(near, otherNear)
		r.shut = []netip.Addr{otherNear}
		r.stall(otherNear)
		r.expect()

		r.shut = []netip.Addr{near, otherNear}
		r.stall(near)
		r.expect(plan.Fault{Clients: plan.ClientsLocal, Source: near, Obstacle: plan.ObstacleFirewall, Proven: true})

		// It gets no clients now, so nothing stalls.
		r.test.TakenOut = true
		r.follow()
		r.wait(2 * maxGuessLifetime)
		r.expect(plan.Fault{Clients: plan.ClientsLocal, Source: near, Obstacle: plan.ObstacleFirewall, Proven: true})
		r.shut = nil
		r.wait(time.Second)
		r.expect()
	})
}

func TestFaultThatOnlyStrangersMeetLapses(t *testing.T) {
	for takenOut, lifetimes := range map[bool][]int{false: {60, 60}, true: {75, 150, 300, 600, 600}} {
		withRig(t, func(r *rig) {
			r.shut, r.test.TakenOut = []netip.Addr{far}, takenOut
			r.follow()
			for _, seconds := range lifetimes {
				r.stall(far)
				r.wait(time.Duration(seconds-3) * time.Second)
				r.expect(plan.Fault{Clients: plan.ClientsRemote, Source: far, Obstacle: plan.ObstacleFirewall})
				r.wait(3 * time.Second)
				r.expect()
			}
		})
	}
}

func TestACKsThatAreMeantForAnotherBackendClearNoFault(t *testing.T) {
	withRig(t, func(r *rig) {
		r.stall(far)
		r.test.TakenOut = true
		r.follow()
		r.complete(far)
		r.wait(time.Second)
		r.expect(plan.Fault{Clients: plan.ClientsRemote, Source: table.Faraway()[0], Obstacle: plan.ObstacleWrongRoute, Route: r.gateway, Proven: true})
	})
}

func TestRouteIsInDoubtOnlyUntilItCarriesAHandshake(t *testing.T) {
	withRig(t, func(r *rig) {
		r.stall(far)
		r.expect(plan.Fault{Clients: plan.ClientsRemote, Source: table.Faraway()[0], Obstacle: plan.ObstacleWrongRoute, Route: r.gateway})
		r.complete(far)
		r.expect()
		r.stall(far, near)
		r.expect()

		working := r.gateway
		r.gateway = "via 10.0.0.254"
		r.stall(far)
		r.expect(plan.Fault{Clients: plan.ClientsRemote, Source: far, Obstacle: plan.ObstacleWrongRoute, Route: r.gateway, Proven: true})
		r.gateway = working
		r.wait(time.Second)
		r.expect()
	})
}

func TestFloodCausesFewProbesAndNoFault(t *testing.T) {
	withRig(t, func(r *rig) {
		r.complete(far)
		var flood []netip.Addr
		for i := range 100 {
			flood = append(flood, netip.AddrFrom4([4]byte{198, 18, 0, byte(i)}))
		}
		r.shut = flood[:50]
		const seconds = 30
		for range seconds / 2 {
			r.stall(flood...)
			r.expect()
		}
		if len(r.probes) > seconds*panelSize {
			t.Errorf("%d probes in %d s", len(r.probes), seconds)
		}
	})
}

func TestAddressesThatNoClientHasAreNeverBorrowed(t *testing.T) {
	forged := []netip.Addr{{}, segment.Addr(), api.Addr(), pods.Addr().Next()}
	for _, address := range []string{"127.0.0.1", "224.0.0.1", "2001:db8::1"} {
		forged = append(forged, netip.MustParseAddr(address))
	}
	withRig(t, func(r *rig) {
		r.shut = forged
		r.stall(forged...)
		r.expect()
		if i := slices.IndexFunc(r.probes, func(p plan.Probe) bool { return p.From != member }); i >= 0 {
			t.Errorf("it put %v", r.probes[i])
		}
	})
}

func TestProbesThatServedClientsRefuteShowNoFault(t *testing.T) {
	withRig(t, func(r *rig) {
		r.shut = []netip.Addr{member, otherMember, near, otherNear}
		r.complete(near, otherNear)
		r.complete(near)
		r.stall(otherNear)
		r.expect()

		// A later sample is answered, so the probes count again.
		r.shut = []netip.Addr{member, otherMember}
		r.wait(referenceLifetime)
		r.complete(near, otherNear)
		r.wait(time.Second)
		r.expect(plan.Fault{Clients: plan.ClientsMembers, Obstacle: plan.ObstacleFirewall, ServesOthers: true})
	})
}

func TestServerThatHasStoppedIsNoFault(t *testing.T) {
	withRig(t, func(r *rig) {
		r.complete(near)
		r.stopped = true
		r.stall(near)
		r.expect()
	})
}

func TestAnotherMembersQuestionIsAnsweredAtOnce(t *testing.T) {
	withRig(t, func(r *rig) {
		r.complete(far)
		r.shut = []netip.Addr{otherNear}
		r.test.Asked = []plan.Probe{{From: far.Next(), To: table.TCP.At(api)}, {From: near, To: table.TCP.At(api)}, {From: otherNear, To: table.TCP.At(api)}}
		r.follow()
		want := map[plan.Probe]plan.Response{r.test.Asked[0]: {Route: r.gateway, Proven: true}, r.test.Asked[1]: {Route: routeOnLink}}
		if got := r.results[table.TCP.At(api)].Answered; !maps.Equal(got, want) {
			t.Errorf("the answers are %v, want %v", got, want)
		}
	})
}

func TestNodeThatCannotTestWarnsOnceAndGivesNoResults(t *testing.T) {
	withRig(t, func(r *rig) {
		r.shut = []netip.Addr{member, otherMember}
		r.wait(time.Second)
		r.broken = errors.New("no nftables")
		r.wait(outageGrace / 2)
		r.expect(plan.Fault{Clients: plan.ClientsMembers, Obstacle: plan.ObstacleFirewall})

		r.wait(5 * outageGrace)
		if len(r.results) > 0 || r.logs.Len() != 1 {
			t.Errorf("the results are %v, and the warnings %v", r.results, r.logs.All())
		}
		r.broken, r.shut = nil, nil
		r.wait(outageGrace)
		r.expect()
	})
}

func TestOverflowsAreSummed(t *testing.T) {
	const netstat = "TcpExt: ListenOverflows ListenDrops TCPReqQFullDrop\nTcpExt: 1 20 300\nIpExt: InNoRoutes\nIpExt: 4000\n"
	if sum, err := sumOverflows(netstat); sum != 301 || err != nil {
		t.Errorf("the sum is %d, with error %v", sum, err)
	}
}
