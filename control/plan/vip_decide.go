package plan

import (
	"slices"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/loader/table"
)

// decide adds a member's part in the VIP to the plan, and returns its report on it.
func (v *vip) decide(at *moment, self *Report, rosterFull bool, plan *Plan) VIPReport {
	v.join(at, rosterFull)
	report := v.describe(at, self.Priority, plan)

	tied := v.policy().holderServesAll || len(v.flows) > 0 || v.peers.any((*peer).wouldTranslate)
	anchored := tied && !at.Releasing && v.wouldStrandConnections(at, report.Services)
	allowed := v.rules(self.Priority)
	seeksHolder := tied && !v.election.claim.Held && v.canSurvey() && v.peers.mayHideHolder(at.now)
	if seeksHolder && v.peers.mayAnswerFor(at, v.config.Address) {
		allowed.mayClaim = false
	}
	v.election.run(at.now, bidOf(self, v.election.claimIn(report, tied, anchored)), &v.peers, allowed)
	report = *v.election.claimIn(report, tied, anchored)
	v.routeReplies(self.Instance, &report)

	news := v.peers.review(v.config.Address, v.segment.Address, v.timers)
	v.doubt(at, news)
	report.Announced = v.advertise(at, self, news, tied, plan)

	plan.Deaths = append(plan.Deaths, news.deaths...)
	if news.returned || v.wasDiscovering && !v.doubts.has(Discovering) {
		plan.Reunions = append(plan.Reunions, v.config.Address)
	}
	if !v.standing.active || seeksHolder {
		plan.Passive = append(plan.Passive, v.config.Address)
	}
	awaitsSuccessor := report.Claim.Held && !tied && v.peers.any((*peer).isCandidate)
	plan.HandedOver = plan.HandedOver && !awaitsSuccessor
	v.lastSegment, v.wasDiscovering = v.segment, v.doubts.has(Discovering)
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
	waiting := !v.standing.incumbent && v.peers.any((*peer).mayNotKnowUs)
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
	if at.Round || v.lastSegment.Link == (table.Link{}) {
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
	losesReplies := slices.ContainsFunc(report.Faults, Fault.isOutForItsRoute) && len(v.peers.carried()) > 0
	if v.assertions.givesUp(at.now, v.config.Notify) || losesReplies {
		report.Fitness--
	}
	return report
}

// routeReplies has a holder name the members whose replies it must carry, and any other node heed that.
func (v *vip) routeReplies(self table.Instance, report *VIPReport) {
	if report.Claim.Held {
		report.Carries, v.replyVia = v.peers.carried(), table.Tunnel{}
		return
	}
	var carrier table.Instance
	if carrier, v.replyVia = v.peers.carrierOf(self, v.replyVia); v.segment.Egress {
		report.RepliesVia = carrier
	}
}

// wouldStrandConnections reports whether a tied holder has connections that its successor could not deliver.
// Where nothing is forwarded, a drain or a failing backend must move the VIP all the same.
func (v *vip) wouldStrandConnections(at *moment, own []ServiceReport) bool {
	hasSome := func(s ServiceReport) bool {
		id := s.PortID().On(v.config.Address)
		if id.IsUDP() {
			return v.policy().holderServesAll && at.UDPFlows[id.AddrPort()].Open > 0
		}
		return at.Open[id.AddrPort()] > 0
	}
	if !slices.ContainsFunc(own, hasSome) {
		return false
	}
	if v.policy().holderServesAll {
		return !slices.ContainsFunc(own, func(s ServiceReport) bool { return s.Status != StatusReady && !s.Retired })
	}
	// A successor that needs no NAT to reach this node tries it like any other backend.
	hasSuccessor := v.peers.any((*peer).isCandidate)
	return !hasSuccessor || v.peers.any(func(p *peer) bool { return p.vip.Candidate && p.reach != reachGone && !p.paths.walks() })
}

func (v *vip) rules(priority config.Priority) rules {
	return rules{mayHold: v.config.HasHolder() && priority > 0, mayClaim: !v.doubts.has(Rejoining), pause: v.timers.goneAfter + exchangeTime}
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
	v.standing.pruneLeftovers(at.now, &v.peers)
	v.doubts.set(HolderUnknown, v.standing.awaitsAgent())
	v.doubts.set(PeerSuspect, v.peers.any((*peer).isSuspect))
	v.doubts.set(ReportMissing, v.peers.any((*peer).knowsMore))
	v.doubts.set(FlowsElsewhere, v.peers.any(func(p *peer) bool { return p.hasFlows() && (p.current || !v.election.claim.Held) }))
}
