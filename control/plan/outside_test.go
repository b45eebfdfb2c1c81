package plan

import (
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/loader/table"
)

var (
	judgedService = netip.MustParseAddrPort("10.0.0.10:6443")
	nearClient    = netip.MustParseAddr("10.0.0.100")
	farClient     = netip.MustParseAddr("203.0.113.9")

	shutToMembers = Fault{Port: 6443, Clients: ClientsMembers, Obstacle: ObstacleFirewall}
	shutToNear    = Fault{Port: 6443, Clients: ClientsLocal, Source: nearClient, Obstacle: ObstacleFirewall, Proven: true}
	noWayToFar    = Fault{Port: 6443, Clients: ClientsRemote, Source: farClient, Obstacle: ObstacleNoRoute, Proven: true}
	wrongWayToFar = Fault{Port: 6443, Clients: ClientsRemote, Source: farClient, Obstacle: ObstacleWrongRoute, Route: "via 10.0.0.254"}
)

// A judged member has a Ready backend, whose stack answers every probe that none of its faults is about.
type judged struct {
	faults []Fault
	// untested is a member of the last release, or one without nftables. It admits dials unless it has faults.
	untested bool
	// translates says that it holds the VIP, and that the others have a NAT path to it.
	translates        bool
	unready, noClient bool
	unconfirmed       bool
	// silent is for how long it has answered no echo.
	silent time.Duration

	report VIPReport
	plan   Plan
}

func (m *judged) selfTest() map[table.ServiceID]SelfTestResult {
	if m.untested {
		return nil
	}
	result := SelfTestResult{Faults: m.faults, Answered: map[Probe]Response{}}
	for _, test := range m.plan.SelfTests {
		for _, probe := range test.Asked {
			shut := slices.ContainsFunc(m.faults, func(f Fault) bool {
				fromMember := probe.From != nearClient && probe.From != farClient
				return f.isCertain() && (f.Source == probe.From || f.Clients == ClientsMembers && fromMember)
			})
			if !shut {
				result.Answered[probe] = Response{Route: "via 10.0.0.1", Proven: !m.noClient}
			}
		}
	}
	return map[table.ServiceID]SelfTestResult{table.TCP.At(judgedService): result}
}

// exchange has all members judge at once, each by the others' previous reports.
func exchange(members []*judged) {
	reports := make([]VIPReport, len(members))
	for i, m := range members {
		address := netip.AddrFrom4([4]byte{10, 0, 0, byte(11 + i)})
		own := &ownBackend{service: config.Service{Port: 6443, TargetPort: 6443}, Backend: Backend{Listener: netip.IPv4Unspecified()}}
		v := vip{own: ownBackends{byPort: map[table.PortID]*ownBackend{{Number: 6443}: own}}}
		v.origin = origin{&config.VIP{Address: judgedService.Addr()}, Segment{Address: address, Carrier: true, Unconfirmed: m.unconfirmed}}
		v.election.claim.Held = m.translates

		at := &moment{Observations: Observations{SelfTests: m.selfTest(), Verdicts: map[Check]Verdict{}}}
		for _, other := range members {
			if other == m || !other.report.Address.IsValid() {
				continue
			}
			p := &peer{vip: &other.report, verdict: verdict{reach: reachLive, current: true}}
			if other.silent > 0 {
				p.verdict = verdict{reach: reachSuspect}
				p.record = &record{report: &Report{Revision: 1}, agentAnswers: true, agentSeen: at.now.Add(-other.silent)}
			}
			p.paths.way = direct{}
			if other.translates {
				p.paths.way = nat{}
			}
			v.peers.all = append(v.peers.all, p)
			for _, dial := range m.plan.Checks {
				if dial.Target.Addr() == other.report.Address && len(other.faults) == 0 {
					at.Verdicts[dial] = Verdict{Outcome: Passed}
				}
			}
		}

		service := ServiceReport{Port: 6443, Status: StatusReady, Target: netip.AddrPortFrom(address, 6443)}
		if m.unready {
			service.Status = StatusListening
		}
		reports[i] = VIPReport{Address: address, Claim: v.election.claim, Services: []ServiceReport{service}}
		m.plan = Plan{}
		v.judgeFromOutside(at, &reports[i], &m.plan)
	}
	for i, m := range members {
		m.report = reports[i]
	}
}

// settle returns the members that end up taken out, and checks that one stays at every moment.
func settle(t *testing.T, members ...*judged) (out []int) {
	t.Helper()
	const exchanges = 8
	for round := range exchanges {
		before := out
		exchange(members)
		out = nil
		for i, m := range members {
			if m.report.Services[0].Cause == CauseUnreachable {
				out = append(out, i)
			}
		}
		if len(out) == len(members) || round == exchanges-1 && !slices.Equal(before, out) {
			for _, m := range members {
				t.Logf("untested: %t, faults: %v", m.untested, m.faults)
			}
			t.Fatalf("%v are out in round %d, after %v", out, round, before)
		}
	}
	return out
}

func with(faults ...Fault) *judged { return &judged{faults: faults} }

func TestOnlyABackendThatDoesWorseIsTakenOut(t *testing.T) {
	unproven, servesOthers, sameRoute := noWayToFar, shutToMembers, wrongWayToFar
	unproven.Proven, servesOthers.ServesOthers, sameRoute.Route = false, true, "via 10.0.0.1"

	for name, tt := range map[string]struct {
		members []*judged
		out     []int
	}{
		"the better misses some echoes": {[]*judged{with(shutToMembers), {silent: exchangeTime / 2}}, []int{0}},
		"the better has gone silent":    {[]*judged{with(shutToMembers), {silent: exchangeTime}}, nil},
		"alone":                         {[]*judged{with(shutToMembers)}, nil},
		"one of three":                  {[]*judged{with(), with(shutToMembers), with()}, []int{1}},
		"two of three":                  {[]*judged{with(shutToNear), with(noWayToFar), with()}, []int{0, 1}},
		"a shared fault":                {[]*judged{with(shutToNear), with(shutToNear)}, nil},
		"each with another fault":       {[]*judged{with(shutToNear), with(noWayToFar)}, nil},
		"more than the shared fault":    {[]*judged{with(shutToMembers, shutToNear), with(shutToMembers)}, []int{0}},
		"the other is not Ready":        {[]*judged{with(shutToMembers), {unready: true}}, nil},
		"clients that the other has":    {[]*judged{with(unproven), with()}, []int{0}},
		"clients that it has had":       {[]*judged{with(noWayToFar), {noClient: true}}, []int{0}},
		"clients that nobody has had":   {[]*judged{with(unproven), {noClient: true}}, nil},
		"another route that works":      {[]*judged{with(wrongWayToFar), with()}, []int{0}},
		"another route, never used":     {[]*judged{with(wrongWayToFar), {noClient: true}}, nil},
		"the same route":                {[]*judged{with(sameRoute), with()}, nil},
		"both routes in doubt":          {[]*judged{with(wrongWayToFar), with(wrongWayToFar)}, nil},
		"release admits a dial":         {[]*judged{with(shutToMembers), {untested: true}}, []int{0}},
		"release admits no dial":        {[]*judged{with(shutToMembers), {untested: true, faults: []Fault{shutToMembers}}}, nil},
		"release, while clients pass":   {[]*judged{with(servesOthers), {untested: true}}, nil},
		"release may ban a client too":  {[]*judged{with(shutToNear), {untested: true}}, nil},
		"NAT, shut to the holder":       {[]*judged{{translates: true}, with(shutToMembers)}, []int{1}},
		"NAT hides the clients":         {[]*judged{{translates: true}, with(noWayToFar)}, nil},
		"NAT, the holder's own fault":   {[]*judged{{translates: true, faults: []Fault{shutToNear}}, with(shutToNear)}, []int{0}},
	} {
		t.Run(name, func(t *testing.T) {
			if out := settle(t, tt.members...); !slices.Equal(out, tt.out) {
				t.Errorf("%v are taken out, want %v", out, tt.out)
			}
		})
	}
}

func TestOneBackendStaysWhateverTheFaults(t *testing.T) {
	kinds := []judged{{untested: true}}
	for _, members := range [][]Fault{nil, {shutToMembers}} {
		for _, near := range [][]Fault{nil, {shutToNear}} {
			for _, far := range [][]Fault{nil, {noWayToFar}, {wrongWayToFar}} {
				kinds = append(kinds, judged{faults: slices.Concat(members, near, far)})
			}
		}
	}
	for _, a := range kinds {
		for _, b := range kinds {
			settle(t, new(a), new(b))
			for _, c := range kinds {
				members := []*judged{new(a), new(b), new(c)}
				for _, i := range settle(t, members...) {
					if len(members[i].faults) == 0 {
						t.Fatalf("member %d is out without a fault", i)
					}
				}
			}
		}
	}
}

func TestBackendReturnsWhenMendedOrNeeded(t *testing.T) {
	for name, change := range map[string]func(victim, other *judged){
		"mended":                 func(victim, _ *judged) { victim.faults = nil },
		"the other is not Ready": func(_, other *judged) { other.unready = true },
		"the other has it too":   func(victim, other *judged) { other.faults = victim.faults },
	} {
		victim, other := with(shutToMembers), with()
		settle(t, victim, other)
		if victim.report.Services[0].Status != StatusListening || !victim.plan.SelfTests[0].TakenOut {
			t.Fatalf("it should keep its connections, and go on being tested: %+v", victim)
		}
		change(victim, other)
		if out := settle(t, victim, other); len(out) > 0 {
			t.Errorf("%s: %v are still out", name, out)
		}
	}
}

func TestAnInspectionEndsNoVerdictAndBeginsNoTest(t *testing.T) {
	victim, newcomer := with(shutToMembers), &judged{untested: true, unconfirmed: true}
	members := []*judged{victim, with(), newcomer}
	settle(t, members...)
	victim.unconfirmed = true
	exchange(members)
	if victim.report.Services[0].Cause != CauseUnreachable || len(victim.plan.SelfTests) != 1 {
		t.Errorf("it should stay out, and go on being tested: %+v", victim)
	}
	if len(newcomer.plan.SelfTests) > 0 {
		t.Errorf("a test began before the routes were in place: %+v", newcomer.plan.SelfTests)
	}
}

func TestTranslatedBackendIsTestedAsItsHolderDialsIt(t *testing.T) {
	holder, translated := &judged{translates: true}, with()
	settle(t, with(), holder, translated)
	want := []Probe{{From: holder.report.Address, To: table.TCP.At(translated.report.Services[0].Target)}}
	if got := translated.plan.SelfTests[0].Members; !slices.Equal(got, want) {
		t.Errorf("the probes are %v, want %v", got, want)
	}
}

func TestUDPStepsAsideForARouteOnlyWhereAnotherDoesBetter(t *testing.T) {
	udp := func(status Status) []ServiceReport {
		return []ServiceReport{{Port: 53, Protocol: table.UDP, Status: status}}
	}
	for name, tt := range map[string]struct {
		own   Fault
		other VIPReport
		out   bool
	}{
		"no route":               {noWayToFar, VIPReport{Services: udp(StatusReady)}, true},
		"a firewall":             {shutToNear, VIPReport{Services: udp(StatusReady)}, false},
		"a guess":                {wrongWayToFar, VIPReport{Services: udp(StatusReady)}, false},
		"the other is not Ready": {noWayToFar, VIPReport{Services: udp(StatusListening)}, false},
		"the other has none":     {noWayToFar, VIPReport{Services: udp(StatusReady), Faults: []Fault{noWayToFar}}, false},
	} {
		tt.own.TakenOut = true
		report := VIPReport{Services: udp(StatusReady), Faults: []Fault{tt.own}}
		report.extendRouteFaultsToUDP([]*peer{{vip: &tt.other}})
		if out := report.Services[0].Cause == CauseUnreachable; out != tt.out {
			t.Errorf("%s: out is %t", name, out)
		}
	}
}

func TestOthersFaultsCauseBoundedWork(t *testing.T) {
	members := []*judged{with()}
	for range 2 * MaxAnswers {
		members = append(members, with(shutToMembers))
	}
	settle(t, members...)
	test, answers := members[0].plan.SelfTests[0], members[0].report.Answers
	if len(test.Members) != maxMemberProbes || len(test.Asked) != MaxAnswers || len(answers) != MaxAnswers {
		t.Errorf("%d probes from members, %d asked for, and %d answers", len(test.Members), len(test.Asked), len(answers))
	}
}

func TestOnlyFaultsThatCostClientsAreShown(t *testing.T) {
	servesOthers, takenOut := shutToMembers, wrongWayToFar
	servesOthers.ServesOthers, takenOut.TakenOut = true, true
	for fault, want := range map[Fault]bool{shutToMembers: true, noWayToFar: true, takenOut: true, servesOthers: false, wrongWayToFar: false} {
		b := backend{ServiceReport: ServiceReport{Port: 6443, Status: StatusReady}}
		b.member, b.current, b.vip = table.Member{Instance: 1}, true, &VIPReport{Faults: []Fault{fault}}
		if shown := b.shownFault() == fault; shown != want {
			t.Errorf("%+v is shown: %t", fault, shown)
		}
	}
}
