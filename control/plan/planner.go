// Package plan decides what a member does: whom it believes alive, whether it holds a VIP, and what
// its dataplane's table says.
//
// It is pure. It has no I/O, goroutines or clock, so the same inputs always give the same plan and
// a whole cluster can be simulated in one test.
package plan

import (
	"net/netip"
	"slices"
	"time"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/loader/table"
)

// warmUpLimit is how long a restarted agent waits for a full picture before it acts on a partial one.
const warmUpLimit = 1500 * time.Millisecond

const (
	// beaconInterval is how often a member invites others to join it.
	beaconInterval = time.Second
	// searchBeaconInterval replaces it during a search, so that one lost beacon does not make a node think itself alone.
	searchBeaconInterval = discoveryTime / 4
)

// An Identity is who an agent is. Only its ID may change, by Rename.
type Identity struct {
	ID       table.MemberID
	Instance table.Instance
	Hostname string
	Version  string
}

// A Plan is what to do after one step. Commit the Table, send the Report, and then Announce: others
// may rely on a report as soon as they have it, and clients on an announcement. Successive plans share
// memory, so modify nothing in one.
type Plan struct {
	// Probes are the endpoints to send echoes to in the next round.
	Probes []Endpoint
	// Sync lists members with which to exchange all known reports.
	Sync []table.MemberID
	// Beacon asks for a beacon on every segment.
	Beacon bool

	// Settled is false while an agent that adopted a dataplane catches up. The fields below are
	// then empty, and the dataplane is best left to carry on by itself.
	Settled bool
	Table   table.Table
	// Passive lists the VIPs for which this node needs to know the Occupants.
	Passive []netip.Addr
	// Report is this node's own. When its Revision is new, send it to the Audience.
	Report   Report
	Audience []table.MemberID
	// Announce lists the VIPs to announce now.
	Announce []netip.Addr
	// Deaths are the members that have just become Gone.
	Deaths []Death
	// Reunions are the VIPs on which this node may have been taken for Gone, and is in touch again.
	Reunions []netip.Addr
	// HandedOver says that a stopping agent has no VIP left to wait for another to take.
	HandedOver bool
}

// A Death is a member's passing to Gone on one VIP's segment or, without an Instance, the loss of its address.
type Death struct {
	VIP      netip.Addr
	Instance table.Instance
	// Targets are where this node's own clients may have connections to it.
	Targets []netip.AddrPort
}

// A Planner is one member's state between steps.
type Planner struct {
	config config.Config
	self   Identity
	roster roster
	vips   []*vipState // in the config's order
	// report is pieced together from the adopted table at first, so that a joiner learns of this node
	// even while it catches up.
	report   Report
	revision Revision // the latest that any agent of this instance has used

	// What follows from the above, made anew only when that changes.
	probes   []Endpoint
	table    table.Table
	audience []table.MemberID

	started    time.Time
	settled    bool
	rounds     int
	lastRound  time.Time
	lastBeacon time.Time
}

// New returns the planner of an agent that starts now. If an earlier agent left a dataplane,
// adopted is its table and revision that of its last report.
func New(now time.Time, cfg config.Config, self Identity, adopted table.Table, revision Revision) *Planner {
	p := &Planner{
		self:      self,
		report:    adoptedReport(adopted, table.Member{ID: self.ID, Instance: self.Instance}),
		revision:  revision,
		started:   now,
		lastRound: now,
		settled:   len(adopted.VIPs) == 0,
	}
	p.Configure(now, cfg)
	p.roster.adopt(now, adopted)
	for _, vip := range p.vips {
		if previous, ok := adopted.VIP(vip.config.Address); ok && previous.Link != 0 {
			vip.adopt(now, previous, adopted.Self)
		}
	}
	return p
}

// Configure replaces the config. VIPs that stay keep their state.
func (p *Planner) Configure(now time.Time, cfg config.Config) {
	vips := make([]*vipState, len(cfg.VIPs))
	for i, wanted := range cfg.VIPs {
		if vips[i] = p.vip(wanted.Address); vips[i] == nil {
			vips[i] = newVIPState()
		}
		vips[i].configure(now, wanted)
	}
	p.config, p.vips = cfg, vips
	p.report.Config = "" // Makes the next report take the new fingerprint.
}

// Rename gives this node another ID, because it has lost the address that was its ID. It stays the same
// instance, so the others keep what they know of it.
func (p *Planner) Rename(id table.MemberID) {
	p.self.ID = id
	p.report.Config = "" // Makes the next step start a new revision.
}

func (p *Planner) vip(address netip.Addr) *vipState {
	if i := slices.IndexFunc(p.vips, func(v *vipState) bool { return v.config.Address == address }); i >= 0 {
		return p.vips[i]
	}
	return nil
}

// Receive takes in another member's report, first-hand or relayed, and says whether it was news.
func (p *Planner) Receive(now time.Time, report Report) (news bool, err error) {
	// The same address with another instance is this machine before a reboot.
	if report.Instance == p.self.Instance || report.ID == p.self.ID {
		return false, nil
	}
	return p.roster.receive(now, report)
}

// Reports returns what a member that syncs with this one should learn.
func (p *Planner) Reports() []Report {
	reports := p.roster.relayable()
	if p.report.Revision > 0 || len(p.report.VIPs) > 0 {
		reports = append(reports, p.report)
	}
	return reports
}

// Step takes in what the node sees and returns what it should do.
func (p *Planner) Step(now time.Time, seen Observations) Plan {
	p.observe(now, seen)
	plan := Plan{Probes: p.testPaths(now, seen), Sync: p.syncs(now)}
	p.settled = p.settled || p.caughtUp(seen) || now.Sub(p.started) >= warmUpLimit
	if p.settled {
		p.decide(now, seen, &plan)
	}

	interval := beaconInterval
	if slices.ContainsFunc(p.vips, func(v *vipState) bool { return v.segment.Carrier && v.searching() }) {
		interval = searchBeaconInterval
	}
	if plan.Beacon = plan.Beacon || now.Sub(p.lastBeacon) >= interval; plan.Beacon {
		p.lastBeacon = now
	}
	return plan
}

// observe judges the other members. Only time in which this node was probing counts against one:
// not a stall, however long, and not time without carrier.
func (p *Planner) observe(now time.Time, seen Observations) {
	sinceRound := now.Sub(p.lastRound)
	probedFor := min(sinceRound, 2*p.config.ProbeInterval)
	for _, vip := range p.vips {
		vip.observe(now, seen)
		vip.meet(&p.roster, p.self.Instance)
		if seen.Round && vip.attached {
			vip.countRound(now, probedFor, seen.Echoes)
			vip.searched += probedFor
		}
		if !vip.segment.Carrier || sinceRound >= p.config.ProbeInterval+discoveryTime {
			vip.searched = 0 // A member may have joined unseen.
		}
		vip.judge(now, p.config.GoneAfter)
		if seen.Round {
			vip.noteClashes(now, vip.peers)
		}
		vip.observeNAT(now, seen)
	}
	if seen.Round {
		p.lastRound = now
		p.rounds++
	}
	p.roster.tally(now, p.vips)
}

// testPaths returns the next round's probes: the echoes, and the tests of any path that is due.
func (p *Planner) testPaths(now time.Time, seen Observations) []Endpoint {
	var tests []Endpoint
	for _, vip := range p.vips {
		if seen.Round && vip.attached {
			tests = vip.testPaths(now, p.rounds, seen.Echoes, tests)
		}
		vip.chooseRoutes(now, seen.Hops)
	}
	if p.changed() {
		p.probes = p.endpoints()
	}
	if tests == nil {
		return p.probes
	}
	return append(tests, p.probes...)
}

func (p *Planner) changed() bool {
	return slices.ContainsFunc(p.vips, func(v *vipState) bool { return v.changed })
}

func (p *Planner) decide(now time.Time, seen Observations, plan *Plan) {
	plan.Settled, plan.HandedOver = true, true
	for _, vip := range p.vips {
		if !vip.attached {
			continue
		}
		address := vip.config.Address
		vip.updateStanding(now, &p.roster, seen)
		vip.describeSelf(now, p.config.Priority, seen)
		vip.elect(now, p.self.ID, p.config.Priority)

		news := vip.review(now, p.config.GoneAfter, seen)
		plan.Deaths = append(plan.Deaths, news.deaths...)
		if news.reunion {
			plan.Reunions = append(plan.Reunions, address)
		}
		announce, beacon := vip.announcer.step(now, vip.own.Claim.Held && vip.staleRounds == 0, news)
		if announce {
			plan.Announce = append(plan.Announce, address)
			vip.noteAnnouncement()
		}
		plan.Beacon = plan.Beacon || beacon
		if !vip.active {
			plan.Passive = append(plan.Passive, address)
		}
		plan.HandedOver = plan.HandedOver && !vip.awaitsSuccessor()
	}
	if p.updateReport(seen) || p.changed() || seen.NATPorts != p.table.NATPorts {
		p.table, p.audience = p.makeTable(now), p.roster.audience()
		p.table.NATPorts = seen.NATPorts
		for _, vip := range p.vips {
			vip.changed = false
		}
	}
	plan.Table, plan.Report, plan.Audience = p.table, p.report, p.audience
}

func (p *Planner) endpoints() (endpoints []Endpoint) {
	listed := map[Endpoint]bool{}
	for _, vip := range p.vips {
		for _, peer := range vip.peers {
			if endpoint := vip.echoEndpoint(peer); vip.attached && !listed[endpoint] {
				endpoints, listed[endpoint] = append(endpoints, endpoint), true
			}
		}
	}
	return endpoints
}

// syncs finds the members with which a report must have been lost, in either direction.
func (p *Planner) syncs(now time.Time) (members []table.MemberID) {
	introductions := syncInterval
	if p.roster.full() {
		introductions = crowdedSyncInterval
	}
	for _, vip := range p.vips {
		shouldBeKnown := vip.active && now.Sub(vip.activeSince) >= syncInterval
		for _, peer := range vip.peers {
			record := peer.record
			if !vip.segment.Carrier || peer.reach != reachLive || !record.agentAnswers {
				continue
			}
			if record.overdue(now, p.config.ProbeInterval) && record.maySync(now, syncInterval) ||
				(shouldBeKnown && !peer.hearsUs || peer.hearsUnknown) && record.maySync(now, introductions) {
				members = append(members, peer.id())
			}
		}
	}
	return members
}

// caughtUp reports whether a table made now would be as good as the adopted one.
func (p *Planner) caughtUp(seen Observations) bool {
	for _, vip := range p.vips {
		for _, peer := range vip.peers {
			if peer.reach != reachLive && p.rounds <= missesToSuspect || peer.reach == reachLive && peer.record.agentAnswers && peer.behind {
				return false
			}
		}
		for _, service := range vip.config.Services {
			if vip.attached && !seen.Backends[netip.AddrPortFrom(vip.config.Address, service.Port)].Checked {
				return false
			}
			if slices.ContainsFunc(vip.machines[service.Port], func(m machine) bool {
				return m.Reason == ReasonUnchecked || m.Listening && m.hop == table.MAC{}
			}) {
				return false
			}
		}
	}
	return true
}
