package plan

import (
	"cmp"
	"net/netip"
	"slices"
	"time"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/loader/table"
)

// agentless has the backends of one VIP that no agent speaks for, which this node judges by its own checks.
// On a client that is all of them.
type agentless struct {
	all []*checked // ordered by port and address
	// dead has the targets that have become Gone since takeDeaths.
	dead []netip.AddrPort
}

// A checked backend is one machine's for one service.
type checked struct {
	service config.Service
	address netip.Addr
	// listedAt is when it was last in the service's list. A former backend gets no new connections, and is
	// watched for as long as it may have old ones.
	listedAt time.Time
	former   bool
	// inherited says that it is in the adopted table, and stands in while a name can't be looked up.
	inherited bool
	// spared is why the masters would have it get no new connections.
	spared Cause

	verdict  Verdict
	listened bool // when it last answered
	silence  silence
	reach    reach
	paths    pathFinder
}

func (c *checked) compare(other *checked) int {
	return cmp.Or(c.service.PortID().Compare(other.service.PortID()), c.address.Compare(other.address))
}

func (c *checked) target() netip.AddrPort { return netip.AddrPortFrom(c.address, c.service.TargetPort) }

func (c *checked) station() station {
	return station{member: table.Member{ID: table.MemberID{Addr: c.address}}, address: c.address}
}

// list notes that a service has a backend now.
func (a *agentless) list(now time.Time, service config.Service, address netip.Addr) *checked {
	i, found := slices.BinarySearchFunc(a.all, &checked{service: service, address: address}, (*checked).compare)
	if !found {
		a.all = slices.Insert(a.all, i, &checked{address: address})
	}
	c := a.all[i]
	c.service, c.listedAt, c.former = service, now, false
	return c
}

// follow brings them into line with the lists and the checks.
func (a *agentless) follow(at *moment, from origin, isMember func(netip.Addr) bool) {
	for _, c := range a.all {
		_, configured := serviceOn(from.config, c.service.PortID())
		complete := at.Listings[c.service.PortID().On(from.config.Address)].Complete
		c.inherited = c.inherited && configured && !complete
		c.former = !c.inherited
	}
	for _, service := range from.config.Services {
		for _, address := range at.Listings[service.PortID().On(from.config.Address)].Addresses {
			if !isMember(address) {
				a.list(at.now, service, address)
			}
		}
	}
	a.all = slices.DeleteFunc(a.all, func(c *checked) bool {
		forgotten := c.former && (c.reach == reachGone || at.now.Sub(c.listedAt) >= forgetAfter)
		return forgotten || isMember(c.address) // A member speaks for itself.
	})

	for _, c := range a.all {
		c.paths.choose(at, from, c.station())
		c.spared = at.Listings[c.service.PortID().On(from.config.Address)].Spared[c.address]
		// The last verdict stands while a changed check has none yet, which makes a reload unnoticeable.
		verdict := at.Verdicts[checkOf(c.service, c.address)]
		if verdict.Outcome != Unchecked {
			c.verdict = verdict
		}
		c.verdict.Unanswered = c.verdict.Unanswered || verdict.Unanswered
	}
}

// judge gives each its verdict, and reports whether the silence of one can't be counted. A failed check means
// no new connections. It is silence, by every means of asking, that makes a backend Gone.
func (a *agentless) judge(h hearing, memberServes func(port table.PortID) bool) (unwitnessed bool) {
	for _, c := range a.all {
		if !c.verdict.Unanswered {
			c.silence = silence{}
		} else if c.reach != reachGone {
			witnessed := a.witnesses(h, c, memberServes(c.service.PortID()))
			c.silence.count(h, c.address, witnessed)
			unwitnessed = unwitnessed || !witnessed && c.reach == reachSuspect && !c.former
		}

		switch outcome := c.verdict.Outcome; {
		case outcome == Passed, outcome == Failed, outcome == Refused:
			c.reach, c.listened = reachLive, outcome != Refused
		case !c.silence.isFatal(h):
			c.reach = reachSuspect
		case c.reach != reachGone:
			c.reach, a.dead = reachGone, append(a.dead, c.target())
		}
	}
	return unwitnessed
}

// witnesses reports whether a backend's silence is its own. When all of a service's fall silent together, what
// has failed is more likely the way to them, and their clients would have nowhere else to go.
func (a *agentless) witnesses(h hearing, silent *checked, memberServes bool) bool {
	alone := true
	for _, other := range a.all {
		isSibling := other != silent && other.service.PortID() == silent.service.PortID()
		if isSibling && !other.former && other.reach != reachGone && !h.at.Signs[other.address].Own {
			alone = false
			if h.speaksFor(other.address, silent.address) || h.at.assumeWitness {
				return true
			}
		}
	}
	return (alone || memberServes) && h.witnesses(true)
}

// lifeQueries asks after those that are falling silent, and after the rest of their services.
func (a *agentless) lifeQueries(from Segment) (queries []LifeQuery) {
	var ports []table.PortID
	for _, c := range a.all {
		if c.verdict.Unanswered && c.reach != reachGone {
			ports = appendNew(ports, c.service.PortID())
		}
	}
	for _, c := range a.all {
		if c.reach != reachGone && slices.Contains(ports, c.service.PortID()) {
			queries = append(queries, LifeQuery{Address: c.address, Link: from.Link.Index, Target: c.target()})
		}
	}
	return queries
}

func (a *agentless) checks() (checks []Check) {
	for _, c := range a.all {
		checks = append(checks, checkOf(c.service, c.address))
	}
	return checks
}

// known reports whether each has been checked and, unless the host's own stack is to dial them, whether
// the way to those that listen has been found.
func (a *agentless) known(dialled bool) bool {
	return !slices.ContainsFunc(a.all, func(c *checked) bool {
		listens := c.verdict.Outcome == Passed || c.verdict.Outcome == Failed
		return c.verdict.Outcome == Unchecked || listens && !dialled && !c.paths.routed()
	})
}

func (a *agentless) takeDeaths(vip netip.Addr) (deaths []Death) {
	if len(a.dead) > 0 {
		deaths, a.dead = []Death{{VIP: vip, Targets: a.dead}}, nil
	}
	return deaths
}

// backends describes those that are listed as their own agents would.
func (a *agentless) backends() (backends []backend) {
	for _, c := range a.all {
		if c.former {
			continue
		}
		report := ServiceReport{Name: c.service.Name, Port: c.service.Port, Protocol: c.service.Protocol, Status: StatusIdle, Cause: CauseCheckFailed, Target: c.target()}
		switch outcome := c.verdict.Outcome; {
		case outcome == Passed && c.spared == "":
			report.Status, report.Cause = StatusReady, ""
		case outcome == Passed:
			report.Status, report.Cause = StatusListening, c.spared
		case outcome == Unchecked:
			report.Cause = CauseUnchecked
		case c.listened:
			report.Status = StatusListening
		}
		report.Reason = report.Cause.words(c.verdict.Reason)
		judged := verdict{reach: c.reach, current: c.reach == reachLive}
		backends = append(backends, backend{machine{station: c.station(), verdict: judged, route: c.paths.route, spared: c.spared}, report})
	}
	return backends
}

func serviceOn(vip *config.VIP, port table.PortID) (config.Service, bool) {
	for _, service := range vip.Services {
		if service.PortID() == port {
			return service, true
		}
	}
	return config.Service{}, false
}
