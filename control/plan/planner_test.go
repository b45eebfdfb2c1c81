package plan_test

import (
	"fmt"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/loader/table"
)

// A lockstep is a cluster on a perfect network. Unlike the simulation it can have several VIPs.
type lockstep struct {
	now      time.Time
	planners []*plan.Planner
	seen     []plan.Observations
	plans    []plan.Plan
	off      map[int]bool
	// agentless has those whose dataplane answers alone.
	agentless map[int]bool
	// loses picks the probes that go unanswered, if set.
	loses     func(plan.Endpoint) bool
	roundTrip time.Duration
}

func configWith(vips, servicesEach int, firstPort uint16) config.Config {
	cfg := config.Config{Priority: config.DefaultPriority, ProbeInterval: probeInterval, GoneAfter: goneAfter}
	for i := range vips {
		entry := config.VIP{Address: netip.AddrFrom4([4]byte{10, 0, 1, byte(i)}), Announce: true}
		for port := range uint16(servicesEach) {
			entry.Services = append(entry.Services, servicesOn(firstPort+port)...)
		}
		cfg.VIPs = append(cfg.VIPs, entry)
	}
	return cfg
}

func newLockstep(configs ...config.Config) *lockstep {
	l := &lockstep{now: epoch, plans: make([]plan.Plan, len(configs)), off: map[int]bool{}}
	for i, cfg := range configs {
		address := netip.AddrFrom4([4]byte{10, 0, 0, byte(i + 1)})
		self := plan.Identity{ID: table.MemberID{Addr: address}, Instance: table.Instance(i + 1)}
		seen := plan.Observations{
			Round: true, Echoes: map[plan.Endpoint]plan.Echo{}, Segments: map[netip.Addr]plan.Segment{},
			Backends: map[netip.AddrPort]plan.Backend{}, Occupants: map[netip.Addr][]plan.Occupant{},
		}
		for _, entry := range cfg.VIPs {
			link := table.Link{Index: 2, MAC: table.MAC{2, 0, 0, 0, 0, byte(i)}}
			seen.Segments[entry.Address], seen.Occupants[entry.Address] = plan.Segment{Link: link, Address: address, Carrier: true}, nil
			for _, service := range entry.Services {
				seen.Backends[netip.AddrPortFrom(entry.Address, service.Port)] = plan.Backend{Listener: netip.IPv4Unspecified(), Checked: true, Healthy: true}
			}
		}
		l.planners, l.seen = append(l.planners, plan.New(epoch, cfg, self, table.Table{}, 0)), append(l.seen, seen)
	}
	l.run(time.Second)
	return l
}

func (l *lockstep) run(duration time.Duration) {
	for range duration / probeInterval {
		l.now = l.now.Add(probeInterval)
		for i := range l.planners {
			if !l.off[i] && !l.agentless[i] {
				l.step(i)
			}
		}
	}
}

func (l *lockstep) step(i int) {
	clear(l.seen[i].Echoes)
	for _, endpoint := range l.plans[i].Probes {
		if peer := int(endpoint.MAC[5]); !l.off[peer] && (l.loses == nil || !l.loses(endpoint)) {
			report := l.plans[peer].Report
			l.seen[i].Echoes[endpoint] = plan.Echo{Instance: report.Instance, Revision: report.Revision, AgentPresent: !l.agentless[peer], RoundTrip: l.roundTrip}
		}
	}
	l.plans[i] = l.planners[i].Step(l.now, l.seen[i])
	for _, planner := range l.planners {
		_, _ = planner.Receive(l.now, l.plans[i].Report) // The cluster is within its limit.
	}
}

func TestEachVIPHasItsOwnHolder(t *testing.T) {
	l := newLockstep(configWith(1, 1, 80), configWith(2, 1, 80), configWith(2, 1, 80))
	var got []string
	for _, view := range l.planners[2].View() {
		got = append(got, fmt.Sprint(view.Holder, " of ", len(view.Members)))
	}
	if want := []string{"10.0.0.1 of 3", "10.0.0.2 of 2"}; !slices.Equal(got, want) {
		t.Errorf("the holders are %q, want %q", got, want)
	}
}

func TestOwnServicesComeFirstInAFullTable(t *testing.T) {
	l := newLockstep(configWith(2, 30, 2000), configWith(2, 32, 1000))
	made := l.plans[0].Table
	if err := checkTable(made); err != nil {
		t.Error(err)
	}
	if _, has := made.VIPs[1].Service(2029); !has || len(made.VIPs[0].Services) != 34 {
		t.Errorf("the VIPs have %d and %d services", len(made.VIPs[0].Services), len(made.VIPs[1].Services))
	}
}

func TestViewBetweenConfigureAndStep(t *testing.T) {
	l := newLockstep(configWith(1, 1, 80))
	l.planners[0].Configure(l.now, configWith(2, 20, 80))
	if views := l.planners[0].View(); len(views) != 2 || len(views[0].Services) != 1 {
		t.Errorf("the view is %+v, want the last step's", views)
	}
}

func TestAMemberDiesOnce(t *testing.T) {
	l := newLockstep(configWith(1, 1, 80), configWith(1, 1, 80), configWith(1, 1, 80))
	l.off[2] = true
	var deaths []plan.Death
	for round := range 3 * goneAfter / probeInterval {
		if round == 2*goneAfter/probeInterval {
			l.plans[1].Report.Revision++ // Its echo runs ahead of its report.
			l.seen[1].Drained = true
		}
		l.run(probeInterval)
		deaths = append(deaths, l.plans[0].Deaths...)
	}
	if len(deaths) != 1 || deaths[0].Instance != 3 || fmt.Sprint(deaths[0].Targets) != "[10.0.0.3:80]" {
		t.Errorf("the deaths are %+v", deaths)
	}
}

func TestOwnClientsGoToReadyPeers(t *testing.T) {
	l := newLockstep(configWith(1, 1, 80), configWith(1, 1, 80), configWith(1, 1, 80))
	l.seen[1].Drained = true
	l.run(2 * probeInterval)
	if peers := l.plans[0].Table.VIPs[0].Services[0].Peers; fmt.Sprint(peers) != "[10.0.0.3:80]" {
		t.Errorf("the peers are %v", peers)
	}
}

// BenchmarkStep times a round in which nothing happens, and one after which the table is made anew.
func BenchmarkStep(b *testing.B) {
	for _, size := range []struct{ members, vips, services int }{{3, 1, 1}, {32, 1, 64}, {32, 16, 64}} {
		cfg := configWith(size.vips, size.services/size.vips, 80)
		l := newLockstep(slices.Repeat([]config.Config{cfg}, size.members)...)
		for _, change := range []bool{false, true} {
			b.Run(fmt.Sprintf("members=%d/vips=%d/services=%d/change=%t", size.members, size.vips, size.services, change), func(b *testing.B) {
				b.ReportAllocs()
				var last plan.Plan
				for b.Loop() {
					l.now = l.now.Add(probeInterval)
					l.seen[0].Drained = l.seen[0].Drained != change
					last = l.planners[0].Step(l.now, l.seen[0])
				}
				if backends := last.Table.VIPs[0].Services[0].Backends; len(backends) != size.members {
					b.Fatalf("%d backends, want %d", len(backends), size.members)
				}
			})
		}
	}
}

// The successor's report, and the news of who has died meanwhile, may be a moment behind.
func TestAHolderThatSleptThroughATakeoverLooksBeforeItClaims(t *testing.T) {
	l := newTrio(config.ForwardingAuto)
	holds := func() bool { return l.plans[0].Table.VIPs[0].Holder }
	l.off[1], l.off[2] = true, true
	l.seen[0].Rivals = map[netip.Addr]plan.Rival{lockstepService.Addr(): {MAC: table.MAC{2, 0, 0, 0, 0, 1}, Yielded: true}}
	l.run(probeInterval)
	l.seen[0].Rivals = nil
	for range 10 {
		if holds() && l.rolesOf(2)&table.Ready != 0 {
			t.Fatal("it holds the VIP, and sends connections to a dead member")
		}
		l.run(probeInterval)
	}
	if !holds() {
		t.Error("it never claims the VIP")
	}
}

func TestRKE2sSupervisorIsReadyOnlyOnceItsAPIServerHasBeen(t *testing.T) {
	cfg := configWith(1, 1, 6443)
	cfg.VIPs[0].Services = append(cfg.VIPs[0].Services, config.Service{Port: 9345, TargetPort: 9345, Check: config.Check{Type: config.CheckTCP}})
	l := newLockstep(cfg, cfg)
	serving, absent := plan.Backend{Listener: netip.IPv4Unspecified(), Checked: true, Healthy: true}, plan.Backend{Checked: true}
	for _, stage := range []struct {
		name                  string
		apiserver, supervisor plan.Backend
		ready                 bool
	}{
		{"joined", serving, serving, true},
		{"while its apiserver restarts", absent, serving, true},
		{"uninstalled", absent, absent, false},
		{"joining", absent, serving, false},
		{"joined again", serving, serving, true},
	} {
		l.seen[0].Backends[netip.AddrPortFrom(cfg.VIPs[0].Address, 6443)] = stage.apiserver
		l.seen[0].Backends[netip.AddrPortFrom(cfg.VIPs[0].Address, 9345)] = stage.supervisor
		l.run(probeInterval)
		if service, _ := l.plans[0].Table.VIPs[0].Service(9345); service.Accepting != stage.ready || len(service.Peers) != 1 {
			t.Errorf("%s: the supervisor's entry is %+v", stage.name, service)
		}
	}
}

func TestOwnClientsAreToldOfAnAddressThatAMemberHasLost(t *testing.T) {
	l := newTrio(config.ForwardingAuto)
	segment := l.seen[2].Segments[lockstepService.Addr()]
	segment.Address = netip.MustParseAddr("10.0.0.33")
	l.seen[2].Segments[lockstepService.Addr()] = segment
	l.planners[2].Rename(table.MemberID{Addr: segment.Address})
	var deaths []plan.Death
	for range 10 {
		l.run(probeInterval)
		deaths = append(deaths, l.plans[0].Deaths...)
	}
	if len(deaths) != 1 || deaths[0].Instance != 0 || fmt.Sprint(deaths[0].Targets) != "[10.0.0.3:80]" {
		t.Errorf("the deaths are %+v", deaths)
	}
}
