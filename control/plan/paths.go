package plan

import (
	"net/netip"
	"time"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/loader/table"
)

const (
	// pathRounds is how many probe rounds pass between two tests of a path that is not in doubt.
	pathRounds = 25
	// pathFailures is how many tests in a row a live member must fail before it gets NAT. It is high
	// because a lossy network is no reason to hide clients' addresses.
	pathFailures = 20
	// directGrace is how long a member is still tried after that. Its connections survive if the path
	// comes back by then; until then, its swallowed tries keep others from being reset.
	directGrace = 10 * time.Second
)

// A Path is how this node gets a VIP's traffic to a backend.
type Path string

// The paths. A new member has none until its first test has ended.
const (
	PathDirect Path = "direct"
	PathNAT    Path = "nat"
	// PathNone is that of a member beyond a router where NAT is ruled out, or with this node's own MAC.
	PathNone Path = "none"
)

// A route is what the table takes from the tests of one member's path.
type route struct {
	path Path
	// stillTried says that it has NAT now, but may own connections from before.
	stillTried bool
	// hop is the router through which it is reached, if it is on another subnet.
	hop table.MAC
}

func (r route) routed() bool { return r.hop != table.MAC{} }

// pathTests is the history behind a route.
type pathTests struct {
	askedSince time.Time // in every round; zero if not in the last
	halves     [2]pathHalf
	lastDirect time.Time
}

// A pathHalf is the record of one of the two probes.
type pathHalf struct {
	passed   bool // since it last failed for good
	failures int  // in a row
}

func (h pathHalf) failed() bool  { return h.failures >= pathFailures }
func (h pathHalf) inDoubt() bool { return !h.failed() && (!h.passed || h.failures > 0) }

func (h *pathHalf) count(answered bool) {
	if answered {
		*h = pathHalf{passed: true}
		return
	}
	h.failures = min(h.failures+1, pathFailures)
	h.passed = h.passed && !h.failed()
}

// pathProbes are two halves of what direct return needs: that a try with another's source address gets
// there and back, and that an answer from the VIP is let out.
func (v *vipState) pathProbes(p *peer) [2]Endpoint {
	if !v.mayTranslate() {
		// All that matters is whether a member on another subnet is on this segment even so.
		return [2]Endpoint{p.vip.endpoint(v.segment), p.vip.endpoint(v.segment)}
	}
	answer := Endpoint{Link: v.segment.Link.Index, Address: v.config.Address, MAC: p.vip.MAC}
	try := answer
	try.TryPort = v.config.Services[0].Port
	return [2]Endpoint{try, answer}
}

// echoEndpoint is where a member's liveness is probed.
func (v *vipState) echoEndpoint(p *peer) Endpoint {
	endpoint := p.vip.endpoint(v.segment)
	if p.routed() {
		endpoint.MAC = p.hop
	}
	return endpoint
}

// canTranslate reports whether this node has an address that a backend could reply to.
func (v *vipState) canTranslate() bool { return v.segment.Address.Is4() == v.config.Address.Is4() }

func (v *vipState) mayTranslate() bool {
	return v.config.Forwarding != config.ForwardingDirect && v.canTranslate()
}

// fixedPath returns the path of a member for which there is nothing to find out.
func (v *vipState) fixedPath(p *peer) (path Path, fixed bool) {
	switch {
	case p.vip.MAC == v.segment.Link.MAC && !p.routed():
		return PathNone, true // It is this machine before a reboot that changed its address, or a duplicate.
	case v.failoverOnly() || !v.mayTranslate() && !p.routed():
		return PathDirect, true
	case !v.mayTranslate():
		return "", false
	case v.config.Forwarding == config.ForwardingNAT || p.routed():
		return PathNAT, true
	default:
		return "", false
	}
}

// testPaths judges the last round's tests, and adds the probes for this round's.
func (v *vipState) testPaths(now time.Time, round int, echoes map[Endpoint]Echo, probes []Endpoint) []Endpoint {
	for _, p := range v.peers {
		halves := v.pathProbes(p)
		// A member can fail only if it answered its echo in this round, and the probes have had as long as that took.
		echo, echoed := echoes[v.echoEndpoint(p)]
		asked := !p.askedSince.IsZero()
		inFlight := asked && now.Sub(p.askedSince) < echo.RoundTrip
		if asked && echoed && !inFlight {
			for i, probe := range halves {
				_, answered := echoes[probe]
				p.halves[i].count(answered)
			}
		}

		_, fixed := v.fixedPath(p)
		due := inFlight || p.halves[0].inDoubt() || p.halves[1].inDoubt() || round%pathRounds == 0
		if fixed || !due || !v.active || p.reach != reachLive || !p.vip.Active || p.behind {
			p.askedSince = time.Time{}
			continue
		}
		if probes = append(probes, halves[:]...); !asked {
			p.askedSince = now
		}
	}
	return probes
}

// chooseRoutes gives each peer its route.
func (v *vipState) chooseRoutes(now time.Time, hops map[netip.Addr]table.MAC) {
	for _, p := range v.peers {
		before := p.route
		if p.hop = hops[p.vip.Address]; p.hop == p.vip.MAC {
			p.hop = table.MAC{} // Its own MAC is no router.
		}
		path, fixed := v.fixedPath(p)
		failed := p.halves[0].failed() || p.halves[1].failed()
		switch {
		case fixed:
			p.path = path
		case failed && v.mayTranslate():
			p.path = PathNAT
		case failed:
			p.path = PathNone
		case p.halves[0].passed && p.halves[1].passed:
			p.path = PathDirect
		case p.routed():
			p.path = ""
		}
		if p.path == PathDirect || p.stillTried && p.lastDirect.IsZero() {
			p.lastDirect = now
		}
		// A try would not get past a router.
		p.stillTried = p.path == PathNAT && !p.routed() && now.Sub(p.lastDirect) < directGrace
		v.changed = v.changed || p.route != before
	}
}

// adoptedRoutes returns the routes that an earlier agent had found.
func adoptedRoutes(previous table.VIP) map[table.MemberID]route {
	routes := map[table.MemberID]route{}
	for _, service := range previous.Services {
		for _, backend := range service.Backends {
			adopted := route{path: PathDirect}
			if backend.Roles&table.NAT != 0 {
				adopted = route{path: PathNAT, stillTried: backend.Roles&table.MayOwn != 0}
			}
			routes[backend.Member] = adopted
		}
	}
	return routes
}
