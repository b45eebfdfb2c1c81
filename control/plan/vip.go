package plan

import (
	"slices"
	"time"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/loader/table"
)

// A vip is this node's part in one VIP. Each of its parts keeps one kind of history, and knows nothing of
// the others: only the methods in this file pass between them.
type vip struct {
	origin
	timers   timers
	client   bool // this node only steers its own connections
	attached bool // the VIP's interface exists

	own       ownBackends
	peers     peers
	agentless agentless
	flows     flows

	doubts    doubts
	standing  standing
	election  election
	reminders reminders

	// As of the last settled step.
	lastLink       table.Link
	wasDiscovering bool
	hears          []table.Instance
}

func newVIP(node config.Config, wanted config.VIP) *vip {
	v := &vip{own: newOwnBackends(), flows: flows{}, doubts: doubts{}, reminders: newReminders()}
	v.configure(time.Time{}, node, wanted)
	if !v.client {
		v.doubts.raise(Unacknowledged, roundsToJudge)
		v.startDiscovering()
	}
	return v
}

func (v *vip) configure(now time.Time, node config.Config, wanted config.VIP) {
	v.own.configure(now, wanted.Services)
	v.config, v.client = &wanted, node.Role == config.RoleClient
	v.timers = timers{RoundInterval(node), node.GoneAfter}
}

func (v *vip) startDiscovering() {
	v.doubts.raise(Discovering, v.timers.rounds(exchangeTime))
	v.doubts.raise(Alone, v.timers.rounds(v.timers.goneAfter))
}

// observe brings the view up to date, and adds to the plan what the node must go on looking at.
func (v *vip) observe(at *moment, plan *Plan) {
	v.segment, v.attached = at.Segments[v.config.Address]
	if at.Round {
		v.doubts.passRound()
	}
	if !v.client {
		v.observeAsMember(at, plan)
	}
	v.judge(at, plan)
	v.probe(at, plan)

	waited := at.round >= max(roundsToJudge, v.timers.rounds(syncInterval))
	if v.agentless.known(v.client) && v.peers.known(waited) && (!v.attached || v.own.known()) {
		v.doubts.resolve(CatchingUp)
	}
}

// judge says which machines are Live, Suspect and Gone, and asks for the evidence that it lacks.
func (v *vip) judge(at *moment, plan *Plan) {
	heardNobody := !v.peers.any((*peer).isLive)
	v.peers.findLive(at.now)
	if heardNobody && v.election.claim.StandIn && v.peers.any((*peer).isLive) {
		v.doubts.raise(Rejoining, v.peers.roundsToJudge()) // The real holder may be the next to answer.
	}

	h := v.timers.hearing(at, v.segment, v.client, !v.peers.mayBeCutOff())
	v.peers.judgeSilent(h)
	v.agentless.follow(at, v.origin, v.peers.includes)
	unwitnessed := v.agentless.judge(h, v.peers.serves)

	queries := v.agentless.lifeQueries(v.segment)
	for _, p := range v.peers.all {
		if p.fallingSilent() {
			queries = append(queries, p.lifeQuery(v.segment))
			unwitnessed = unwitnessed || p.isSuspect() && !h.witnesses(p.paths.routed())
		}
	}
	v.doubts.set(Unwitnessed, unwitnessed)
	if len(queries) > 0 && (v.client || v.attached) {
		plan.Queries = appendNew(plan.Queries, queries...)
		plan.WitnessesOn = appendNew(plan.WitnessesOn, v.segment.Link.Index)
	}
}

// probe decides each member's path, and asks for the echoes and checks that keep the view current.
func (v *vip) probe(at *moment, plan *Plan) {
	plan.Checks = append(plan.Checks, v.agentless.checks()...)
	for _, p := range v.peers.all {
		if at.Round && v.attached {
			plan.Probes = append(plan.Probes, p.paths.test(at, p.echoEndpoint(v.segment), v.standing.active && p.testable())...)
		}
		p.paths.choose(at, v.origin, p.station())
		if echo := p.echoEndpoint(v.segment); v.attached && !slices.Contains(plan.Probes, echo) {
			for range p.echoesDue() {
				plan.Probes = append(plan.Probes, echo)
			}
		}
	}
}

func appendNew[T comparable](list []T, items ...T) []T {
	for _, item := range items {
		if !slices.Contains(list, item) {
			list = append(list, item)
		}
	}
	return list
}

func (v *vip) observeAsMember(at *moment, plan *Plan) {
	rival, challenged := at.Rivals[v.config.Address]
	if challenged {
		v.election.lastAnnouncer = rival.MAC
	}
	// Without its address this node still hears ARP, but would never get the report of a better claim.
	if rival.Yielded || !v.attached || challenged && v.segment.lingers() {
		v.election.claim = Claim{}
	}
	if rival.Yielded || v.attached && !v.segment.Carrier {
		v.doubts.raise(Rejoining, v.peers.roundsToJudge())
	}
	if stalled := at.sinceRound >= v.timers.round+exchangeTime; stalled || !v.segment.Carrier {
		v.startDiscovering()
	}

	v.own.observe(at, v.origin)
	plan.Unlisted = append(plan.Unlisted, v.own.unlisted(v.config)...)
	v.flows.observe(at, v.config.Address)

	if at.Round && v.attached {
		v.peers.countRound(at, v.segment, v.timers)
	}
}

// decide adds a member's part in the VIP to the plan, and returns its report on it.
func (v *vip) decide(at *moment, self *Report, rosterFull bool, plan *Plan) VIPReport {
	v.join(at, rosterFull)
	report := v.describe(at, self.Priority, plan)

	tied := v.policy().holderServesAll || len(v.flows) > 0
	anchored := tied && v.wouldStrandConnections(at, report.Services)
	v.election.run(at.now, bidOf(self, v.election.claimIn(report, tied, anchored)), &v.peers, v.rules(self.Priority))
	report = *v.election.claimIn(report, tied, anchored)

	news := v.peers.review(v.config.Address, v.segment.Address)
	v.doubt(at, news)
	v.advertise(at, news, tied, plan)

	plan.Deaths = append(plan.Deaths, news.deaths...)
	if news.returned || v.wasDiscovering && !v.doubts.has(Discovering) {
		plan.Reunions = append(plan.Reunions, v.config.Address)
	}
	if !v.standing.active {
		plan.Passive = append(plan.Passive, v.config.Address)
	}
	awaitsSuccessor := report.Claim.Held && !tied && v.peers.any((*peer).isCandidate)
	plan.HandedOver = plan.HandedOver && !awaitsSuccessor
	v.lastLink, v.wasDiscovering = v.segment.Link, v.doubts.has(Discovering)
	return report
}

// join takes the node from passive to active, and on to acknowledged. It never goes back.
func (v *vip) join(at *moment, rosterFull bool) {
	// Members that do not acknowledge a joiner must not keep it out, or one broken member could stop a cluster.
	patience := v.timers.rounds(answerLimit + 2*exchangeTime)

	if !v.standing.active {
		// The table goes in first, a step ahead of any claim.
		v.doubts.raise(Unacknowledged, patience)
		v.standing.survey(at, v.origin, &v.peers, !v.doubts.has(Discovering))
		if v.standing.active && len(v.peers.all) > 0 {
			v.doubts.raise(MembersArriving, v.timers.rounds(arrivalTime)) // Others may be starting to serve just now.
		}
		return
	}
	if !v.doubts.has(Unacknowledged) {
		return
	}
	waiting := v.peers.any((*peer).mayNotKnowUs)
	switch {
	// The members of a full cluster are not slow to acknowledge a joiner: they refuse it.
	case v.segment.Unconfirmed, waiting && rosterFull:
		v.doubts.raise(Unacknowledged, patience)
	case !waiting:
		v.doubts.resolve(Unacknowledged)
	}
}

// describe returns this node's report on the VIP, but for its claim.
func (v *vip) describe(at *moment, priority config.Priority, plan *Plan) VIPReport {
	// Once a round is enough. When many join at once, each one's report would otherwise cause another from all.
	if at.Round || v.lastLink == (table.Link{}) {
		v.hears = v.peers.heard()
	}
	answerers := at.IdleAnswerers[v.config.Address]
	joined := !v.doubts.has(Unacknowledged)
	able := v.segment.Carrier && !v.segment.Remote && !at.Stopping
	report := VIPReport{
		VIP:           v.config.Address,
		Address:       v.segment.Address,
		MAC:           v.segment.Link.MAC,
		Attach:        v.segment.Attach,
		Active:        v.standing.active,
		Candidate:     joined && able && v.rules(priority).mayHold,
		IdleAnswerers: answerers[:min(len(answerers), maxIdleAnswerers)],
		Hears:         v.hears,
	}

	var absence Cause
	if !v.standing.active {
		absence = CausePassive
	} else if !joined {
		absence = CauseJoining
	}
	report.Services = v.own.describe(at, v.origin, absence)
	v.judgeFromOutside(at, &report, plan)
	report.Fitness = v.policy().fitness(at.Drained, report.Services)
	return report
}

// wouldStrandConnections reports whether a tied holder has connections that its successor could not deliver.
// Where nothing is forwarded, a drain or a failing backend must move the VIP all the same.
func (v *vip) wouldStrandConnections(at *moment, own []ServiceReport) bool {
	if !slices.ContainsFunc(own, func(s ServiceReport) bool { return at.hasConnections(serviceKey(v.config, s.Port)) }) {
		return false
	}
	if v.policy().holderServesAll {
		return !slices.ContainsFunc(own, func(s ServiceReport) bool { return s.Status != StatusReady && !s.Retired })
	}
	// A successor that has a direct path to this node tries it like any other backend.
	hasSuccessor := v.peers.any((*peer).isCandidate)
	return !hasSuccessor || v.peers.any(func(p *peer) bool { return p.vip.Candidate && p.reach != reachGone && p.paths.way != direct{} })
}

func (v *vip) rules(priority config.Priority) rules {
	return rules{mayHold: v.config.Announce && priority > 0, mayClaim: !v.doubts.has(Rejoining)}
}

// doubt raises and resolves the doubts that come from the other members.
func (v *vip) doubt(at *moment, news news) {
	rival, challenged := at.Rivals[v.config.Address]
	isReminder := !v.election.claim.Held && v.peers.any(func(p *peer) bool { return p.holdsWithAgent() && p.vip.MAC == rival.MAC })
	if news.arrived || challenged && !isReminder {
		v.doubts.raise(MembersArriving, v.timers.rounds(arrivalTime))
	}
	if len(v.peers.all) > 0 {
		v.doubts.resolve(Alone)
	}
	v.doubts.set(PeerSuspect, v.peers.any((*peer).isSuspect))
	v.doubts.set(ReportMissing, v.peers.any((*peer).knowsMore))
	v.doubts.set(FlowsElsewhere, v.peers.any(func(p *peer) bool { return p.hasFlows() && (p.current || !v.election.claim.Held) }))
}

// advertise adds the VIP to those that the node draws, if it holds it.
func (v *vip) advertise(at *moment, news news, tied bool, plan *Plan) {
	if !v.election.claim.Held || v.doubts.has(Rejoining) {
		v.reminders.withdraw()
		return
	}
	if news.changed && !at.Stopping || v.segment.Link != v.lastLink {
		v.reminders.startBurst()
	}
	// A holder on its way out lets a successor have the last word, unless it is to keep the VIP.
	if _, challenged := at.Rivals[v.config.Address]; challenged && (!at.Stopping || tied) {
		v.reminders.owesDefence = true
	}
	if !v.segment.Unconfirmed && v.reminders.step(at.now, v.config.Address, v.segment.Link) {
		v.election.lastAnnouncer = v.segment.Link.MAC
		if v.peers.mayBeCutOff() {
			v.doubts.raise(Announcing, v.peers.roundsToJudge())
			plan.Beacon = true
		}
	}
	if v.reminders.advertisement.VIP.IsValid() {
		plan.Advertised = append(plan.Advertised, v.reminders.advertisement)
	}
}

// picture returns all that the table and the view take from the VIP, given this node's latest report.
func (v *vip) picture(self *Report) picture {
	p := picture{
		frame: frame{
			origin: v.origin, client: v.client, attached: v.attached, active: v.standing.active,
			holder: v.election.claim.Held, inDoubt: len(v.doubts) > 0,
		},
		agentless: v.agentless.backends(),
	}
	p.segment.Unconfirmed = false // It changes no table.
	if v.attached {
		p.members = append([]machine{ownMachine(self, v.config.Address)}, v.peers.machines()...)
		p.local, p.translated = v.own.targets(v.origin), v.flows.ports()
	}
	return p
}
