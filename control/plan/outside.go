package plan

import (
	"slices"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/loader/table"
)

// This file judges a backend from outside; docs/reachability.md has the reasoning. A member tests whether its
// own stack answers a SYN, and reports the Faults that it finds. The others put the same SYN to theirs, and
// report their Answers. A member takes its backend out only while a Ready one does better.

const (
	// maxMemberProbes is enough to tell a firewall that shuts out the members from one that shuts out one.
	maxMemberProbes = 3
	// MaxAnswers bounds the probes and the Answers that the others' Faults cause for one service.
	MaxAnswers = 16
)

// shownFault returns the Fault to tell an operator of, if a backend has one that costs clients.
func (b backend) shownFault() Fault {
	if !b.isMember() || !b.current {
		return Fault{}
	}
	for _, fault := range b.vip.faults(b.PortID()) {
		costsClients := b.Status == StatusReady && fault.isCertain() && !fault.ServesOthers
		if fault.TakenOut || costsClients {
			return fault
		}
	}
	return Fault{}
}

// An outsideView is how one of this node's backends compares with the other members'.
type outsideView struct {
	origin
	backend *ownBackend
	service *ServiceReport
	// others are the members that have an agent. A few lost echoes must not put a faulty backend back in.
	others []*peer
	// translator is the holder, if it sends this node's connections by NAT. It is then the only client.
	translator *peer
}

// judgeFromOutside adds this node's Faults and Answers to its report, takes out the backends that do worse
// than another, and adds to the plan what must go on being tested.
func (v *vip) judgeFromOutside(at *moment, report *VIPReport, plan *Plan) {
	if !v.segment.Carrier {
		return // Nothing would be answered, for a reason that is known already.
	}
	view := outsideView{origin: v.origin}
	var translator *peer
	for _, p := range v.peers.all {
		if p.current || p.hasJustMissedEchoes(at.now) {
			view.others = append(view.others, p)
		}
		if p.holdsWithAgent() && !v.election.claim.Held && p.paths.way.path() == PathNAT {
			translator = p
		}
	}
	for i := range report.Services {
		view.service, view.backend = &report.Services[i], v.own.byPort[report.Services[i].PortID()]
		// Where nothing is forwarded, a healthy service may have no server on its port, and no answer is due.
		testable := view.backend.Listener.IsValid()
		view.translator = nil
		if !view.id().IsUDP() { // A datagram is tested only as far as this node's own sockets, and never comes by NAT.
			view.translator, testable = translator, testable || view.backend.Redirected
		}
		// No test begins before the routes are in place. One that has begun outlasts a second look at them.
		_, begun := at.SelfTests[view.id()]
		if view.service.Status.listens() && testable && (begun || !v.segment.Unconfirmed) {
			view.judge(at, report, plan)
		}
	}
	report.extendRouteFaultsToUDP(view.others)
}

// extendRouteFaultsToUDP makes up for a datagram's test, which has no way back. A guess is not enough, since UDP flows
// leave a backend that steps aside.
func (r *VIPReport) extendRouteFaultsToUDP(others []*peer) {
	found := slices.IndexFunc(r.Faults, Fault.isOutForItsRoute)
	if found < 0 {
		return
	}
	for i, service := range r.Services {
		doesBetter := func(p *peer) bool {
			theirs, _ := p.vip.service(service.PortID())
			return theirs.Status == StatusReady && !slices.ContainsFunc(p.vip.Faults, Fault.lacksRoute)
		}
		if service.Protocol == table.UDP && service.Status == StatusReady && slices.ContainsFunc(others, doesBetter) {
			fault := r.Faults[found]
			fault.Port, fault.Protocol = service.Port, service.Protocol
			r.Services[i].stepAside(&fault)
			r.Faults = append(r.Faults, fault)
		}
	}
}

func (s *ServiceReport) stepAside(because *Fault) {
	s.Status, s.Cause, s.Reason, because.TakenOut = StatusListening, CauseUnreachable, because.String(), true
}

func (o outsideView) id() table.ServiceID { return o.service.PortID().On(o.config.Address) }

func (o outsideView) judge(at *moment, report *VIPReport, plan *Plan) {
	test := SelfTest{Service: o.id(), Members: o.memberProbes()}
	if o.backend.Listener.IsValid() && !test.Service.IsUDP() {
		test.ListenerPort = o.backend.service.TargetPort
	}
	result, tested := at.SelfTests[test.Service]
	report.SelfTested = report.SelfTested || tested

	var answers []Answer
	test.Asked, answers = o.answerOthers(result)
	report.Answers = append(report.Answers, answers...)

	faults := o.ownFaults(result)
	decisive := slices.IndexFunc(faults, func(fault Fault) bool { return o.isOutdone(at, fault, faults) })
	if decisive >= 0 && o.service.Status == StatusReady {
		o.service.stepAside(&faults[decisive])
		test.TakenOut = true
	}
	report.Faults = append(report.Faults, faults...)
	plan.Checks = append(plan.Checks, o.dialsOfUntested(faults)...)
	plan.SelfTests = append(plan.SelfTests, test)
}

// answerOthers returns the probes that the other members' Faults call for, and the Answers that there are so far.
func (o outsideView) answerOthers(result SelfTestResult) (asked []Probe, answers []Answer) {
	for _, p := range o.others {
		for _, fault := range p.vip.faults(o.service.PortID()) {
			probe := o.probeFor(fault, p)
			if probe.From.Is4() != probe.To.VIP.Is4() {
				continue
			}
			if !slices.Contains(asked, probe) && len(asked) < MaxAnswers {
				asked = append(asked, probe)
			}
			response, answered := result.Answered[probe]
			answer := Answer{fault.Port, fault.Protocol, fault.Source, response}
			if answered && !slices.Contains(answers, answer) && len(answers) < MaxAnswers {
				answers = append(answers, answer)
			}
		}
	}
	return asked, answers
}

// fromMember is the SYN that a member's own client would cause here, or under NAT anybody's.
func (o outsideView) fromMember(p *peer) Probe {
	to := o.id()
	if o.translator != nil && o.service.Target.IsValid() {
		to = table.TCP.At(o.service.Target)
	}
	return Probe{From: p.vip.Address, To: to}
}

func (o outsideView) memberProbes() (probes []Probe) {
	sources := o.others
	if o.translator != nil {
		sources = []*peer{o.translator}
	}
	for _, p := range sources {
		if p.vip.Address.Is4() == o.config.Address.Is4() && len(probes) < maxMemberProbes {
			probes = append(probes, o.fromMember(p))
		}
	}
	return probes
}

// probeFor returns the SYN that would arrive here in place of the one that a member leaves unanswered.
func (o outsideView) probeFor(fault Fault, of *peer) Probe {
	if fault.Clients == ClientsMembers || fault.isCertain() && o.translator != nil {
		return o.fromMember(of)
	}
	return Probe{From: fault.Source, To: o.id()}
}

func (o outsideView) ownFaults(result SelfTestResult) (faults []Fault) {
	for _, fault := range result.Faults {
		switch {
		case fault.Clients == ClientsMembers:
			fault.Source = o.segment.Address
			fault.ServesOthers = fault.ServesOthers && o.translator == nil
		case o.translator != nil:
			continue
		}
		faults = append(faults, fault)
	}
	return faults
}

// isOutdone reports whether a Ready member does not share one of this node's faults.
func (o outsideView) isOutdone(at *moment, fault Fault, own []Fault) bool {
	return slices.ContainsFunc(o.others, func(p *peer) bool {
		theirs, _ := p.vip.service(fault.portID())
		return theirs.Status == StatusReady && o.doesBetter(at, p, fault, own)
	})
}

// doesBetter is a strict order, so two members never step aside for each other, and one always stays.
func (o outsideView) doesBetter(at *moment, p *peer, fault Fault, own []Fault) bool {
	if !p.vip.SelfTested {
		// A dial shows only that it admits this node. Nothing shows that it serves any client better.
		return shutsOutAll(fault) && at.Verdicts[o.dialOf(p)].Outcome == Passed
	}

	for _, theirs := range p.vip.faults(fault.portID()) {
		shared := slices.ContainsFunc(own, func(f Fault) bool { return f.Clients == theirs.Clients && f.isCertain() })
		disqualifies := theirs.isCertain() && (theirs.Clients == fault.Clients || !shared)
		equallyUncertain := !theirs.isCertain() && !fault.isCertain()
		if disqualifies || equallyUncertain {
			return false
		}
	}
	return slices.ContainsFunc(p.vip.Answers, func(answer Answer) bool { return outdoes(answer, fault, p) })
}

// outdoes reports whether a member's Answer shows that it serves the clients of a Fault. Anybody can send SYNs
// under a kind of address that no client has, so one of the two must have served that kind.
func outdoes(answer Answer, fault Fault, of *peer) bool {
	switch {
	case answer.Port != fault.Port || answer.Protocol != fault.Protocol || answer.Source != fault.Source:
		return false
	case fault.Clients == ClientsMembers:
		return true
	case fault.isCertain():
		return fault.Proven || answer.Proven
	default:
		return answer.Proven && answer.Route != fault.Route && !of.paths.routed()
	}
}

// shutsOutAll reports whether no member is answered, and no client is known to be.
func shutsOutAll(fault Fault) bool { return fault.Clients == ClientsMembers && !fault.ServesOthers }

// dialsOfUntested find out whether the members that give no Answers admit this one.
func (o outsideView) dialsOfUntested(faults []Fault) (checks []Check) {
	if !slices.ContainsFunc(faults, shutsOutAll) {
		return nil
	}
	for _, p := range o.others {
		if dial := o.dialOf(p); !p.vip.SelfTested && dial.Target.IsValid() {
			checks = append(checks, dial)
		}
	}
	return checks
}

func (o outsideView) dialOf(p *peer) Check {
	own := o.backend.service
	theirs, _ := p.vip.service(o.service.PortID())
	if theirs.Status != StatusReady || o.id().IsUDP() {
		return Check{}
	}
	return Check{config.Check{Type: config.CheckTCP, Port: theirs.Target.Port(), Interval: own.Check.Interval, Timeout: own.Check.Timeout}, theirs.Target}
}
