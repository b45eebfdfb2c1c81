package selftest

import (
	"net/netip"
	"slices"
	"time"

	"github.com/xdplb/xdplb/control/host"
	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/loader"
	"github.com/xdplb/xdplb/loader/table"
)

// A service is the history of one backend's tests. In each look it is asked to open, for its controls, and to conclude.
type service struct {
	test    plan.SelfTest
	site    host.Site
	network host.Network

	local, remote inquiry

	// membersFault is zero while a member is answered.
	membersFault plan.Fault
	answered     map[plan.Probe]plan.Response
	// asked and probedAt are about the members' last round that came to a conclusion, so a failed one is repeated.
	asked    []plan.Probe
	probedAt time.Time
	// probing says that this look has such a round.
	probing bool
}

func newService() *service {
	return &service{local: inquiry{clients: plan.ClientsLocal}, remote: inquiry{clients: plan.ClientsRemote}}
}

func (s *service) open(now time.Time, sightings []loader.Sighting) (probes []plan.Probe) {
	seen := map[*inquiry][]loader.Sighting{}
	for _, sighting := range sightings {
		if table.TCP.At(sighting.Service) == s.test.Service && !s.isForged(sighting.Client) {
			q := s.inquiryInto(sighting.Client)
			seen[q] = append(seen[q], sighting)
		}
	}
	probes = slices.Concat(s.local.open(now, s.test, seen[&s.local]), s.remote.open(now, s.test, seen[&s.remote]))

	// Another member is waiting for the answer to a new question.
	s.probing = now.Sub(s.probedAt) >= probeInterval || !slices.Equal(s.asked, s.test.Asked)
	if s.probing {
		probes = slices.Concat(probes, s.test.Members[:min(1, len(s.test.Members))], s.test.Asked)
	}
	return probes
}

func (s *service) inquiryInto(client netip.Addr) *inquiry {
	if s.site.Interface.OnLink(client) {
		return &s.local
	}
	return &s.remote
}

// isForged reports whether no client could have sent a SYN from that address to the VIP's interface. Only this
// node would fail to answer one from its own address, or from a network behind it.
func (s *service) isForged(client netip.Addr) bool {
	behindThisNode := slices.ContainsFunc(s.network, func(i host.Interface) bool { return !i.Physical() && i.InAddressPrefix(client) })
	ownAddress := s.network.Has(client) || client == s.test.Service.VIP
	otherFamily := client.Is4() != s.test.Service.VIP.Is4() // An IPv6 packet from ::ffff:a.b.c.d.
	return !client.IsGlobalUnicast() || otherFamily || ownAddress || behindThisNode && !s.site.Interface.OnLink(client)
}

func (s *service) controls(found outcomes) []plan.Probe {
	probes := slices.Concat(s.local.controls(found), s.remote.controls(found))
	if !s.probing || len(s.test.Members) == 0 || !found[s.test.Members[0]].failed() {
		return probes
	}
	probes = append(probes, s.test.Members...)
	if s.membersFault == (plan.Fault{}) {
		probes = append(probes, s.knownClients()...)
	}
	return probes
}

func (s *service) knownClients() []plan.Probe {
	return slices.Concat(s.local.known(), s.remote.known())
}

func (s *service) conclude(now time.Time, found outcomes) {
	s.local.conclude(now, found)
	s.remote.conclude(now, found)
	if s.membersFault != (plan.Fault{}) && (s.local.served || s.remote.served) {
		s.membersFault.ServesOthers = true
	}
	if !s.probing {
		return
	}

	s.asked, s.probedAt = s.test.Asked, now
	s.answered = map[plan.Probe]plan.Response{}
	for _, probe := range s.asked {
		if !found[probe].failed() {
			s.answered[probe] = plan.Response{Route: found[probe].route, Proven: s.inquiryInto(probe.From).isProven()}
		}
	}
	if len(s.test.Members) == 0 || found.countAnswered(s.test.Members) > 0 {
		s.membersFault = plan.Fault{}
		return
	}
	first := found[s.test.Members[0]]
	s.membersFault = plan.Fault{
		Port: s.test.Service.Port.Number, Protocol: s.test.Service.Port.Protocol, Clients: plan.ClientsMembers, Obstacle: first.obstacle, Route: first.route,
		ServesOthers: s.membersFault.ServesOthers || found.countAnswered(s.knownClients()) > 0,
	}
}

func (s *service) result() plan.SelfTestResult {
	if s.local.isMisled() || s.remote.isMisled() {
		return plan.SelfTestResult{Answered: s.answered}
	}
	faults := []plan.Fault{s.membersFault, s.local.fault, s.remote.fault}
	return plan.SelfTestResult{Faults: slices.DeleteFunc(faults, func(f plan.Fault) bool { return f == plan.Fault{} }), Answered: s.answered}
}

// countAnswered ignores the probes that were not put.
func (o outcomes) countAnswered(probes []plan.Probe) (count int) {
	for _, probe := range probes {
		if result, put := o[probe]; put && !result.failed() {
			count++
		}
	}
	return count
}
