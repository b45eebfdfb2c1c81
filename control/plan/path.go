package plan

import (
	"cmp"
	"time"

	"github.com/xdplb/xdplb/loader/table"
)

// A Path is how this node gets a VIP's traffic to a backend.
type Path string

// The paths. A new member has none until its first test has ended.
const (
	PathDirect Path = "direct"
	PathNAT    Path = "nat"
	// PathNone is that of a machine that no permitted path leads to, or that has this node's own MAC.
	PathNone Path = "none"
)

// A way is the rules of one path. To add a path, give it a file with a way, and a place in a policy.
type way interface {
	path() Path
	// examine returns why it can't lead to a machine or, if it may, the probes that must be answered
	// before it is trusted. It is told whether the policy has another way to fall back on.
	examine(from origin, to station, hop table.MAC, hasFallback bool) (obstacle Cause, tests pathProbes)
	// refusal returns why a connection sent this way would not reach a backend that listens.
	refusal(backend) Cause
	// place returns a backend's entry in the rows, given the roles that its state allows. With none it stays out.
	place(backend, table.Roles) table.Backend
	// nextHop returns the MAC to which the machine's frames go.
	nextHop(machine) table.MAC
}

// A route is the decision on one machine's path. The table, the view and all that shows them read it.
type route struct {
	way way
	// detour is why the way is not the best.
	detour Cause
	// stillTried says that its direct path has failed, and it may own connections from before.
	stillTried bool
	// hop is the MAC through which it is reached, unless that is a member's own.
	hop table.MAC
}

func (r route) routed() bool { return r.hop != table.MAC{} }

// directGrace is how long a member is still tried after it has lost its direct path. Its connections survive if
// the path comes back by then; until then, its swallowed tries keep others from being reset.
const directGrace = 2 * stableFor

// A pathFinder keeps one machine's route.
type pathFinder struct {
	route
	tests      []pathTest // by the way's place in the policy
	lastDirect time.Time
}

// choose takes the best way that is open and has not failed its tests.
func (f *pathFinder) choose(at *moment, from origin, to station) {
	f.hop = at.Hops[to.address]
	if f.hop == to.mac {
		f.hop = table.MAC{} // Its own MAC is no router.
	}
	f.way, f.detour = f.bestWay(from, to)
	if f.way == (direct{}) {
		f.lastDirect = at.now
	}
	// A try would not get past a router.
	f.stillTried = f.way == (nat{}) && !f.routed() && at.now.Sub(f.lastDirect) < directGrace
}

func (f *pathFinder) bestWay(from origin, to station) (best way, detour Cause) {
	allowed := from.policy()
	if len(f.tests) != len(allowed.ways) {
		f.tests = make([]pathTest, len(allowed.ways))
	}
	for i := range f.tests {
		f.tests[i].probes = pathProbes{}
	}
	if to.isMember() && to.mac == from.segment.Link.MAC && !f.routed() {
		return unreachable{}, CauseNoPath // It is this machine before a reboot that changed its address, or a duplicate.
	}

	detour = allowed.restriction
	for i, candidate := range allowed.ways {
		obstacle, probes := candidate.examine(from, to, f.hop, i+1 < len(allowed.ways))
		test := &f.tests[i]
		test.probes = probes
		switch {
		case obstacle != "":
			detour = cmp.Or(detour, obstacle)
		case probes == pathProbes{}, test.passed():
			return candidate, detour
		case test.failed():
			detour = cmp.Or(detour, CauseFiltered)
		case f.way == nil || f.routed():
			return untested{}, ""
		default:
			return f.way, f.detour // The last decision stands until the tests have ended.
		}
	}
	return unreachable{}, detour
}

// test judges the last round's tests, and returns the probes for this round's.
func (f *pathFinder) test(at *moment, liveness Endpoint, testable bool) (probes []Endpoint) {
	for i := range f.tests {
		probes = append(probes, f.tests[i].step(at, liveness, testable)...)
	}
	return probes
}

// untested is the way of a member whose first tests have yet to end. It is given only what nobody else takes.
type untested struct{ direct }

func (untested) path() Path { return "" }

func (untested) place(b backend, roles table.Roles) table.Backend {
	if b.routed() {
		roles = table.MayOwn // It is likely to swallow a try, so it comes last.
	}
	return table.Backend{Member: b.member.ID, Roles: roles &^ table.Ready}
}

// unreachable is the way of a machine that has no other.
type unreachable struct{ direct }

func (unreachable) path() Path { return PathNone }

func (unreachable) refusal(b backend) Cause {
	if b.isMember() {
		return CauseNoPath
	}
	return CauseNoHop
}

func (unreachable) place(backend, table.Roles) table.Backend { return table.Backend{} }
