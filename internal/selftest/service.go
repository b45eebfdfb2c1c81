package selftest

import (
	"net/netip"
	"slices"
	"time"

	"github.com/xdplb/xdplb/control/host"
	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/loader"
)

// A service is the history of one backend's tests. In each look it is asked to open, for its controls, and to conclude.
type service struct {
	test    plan.SelfTest
	site    host.Site
	network host.Network

	local, remote inquiry

	// membersFault is zero while a member is answered.
	membersFault plan.Fault
	answered     map[plan.Probe]plan.Route
	// These are the latest round's probes for the members, and whether that round is this look's.
	members, asked []plan.Probe
	probedAt       time.Time
	probing        bool
}

func newService() *service {
	return &service{local: inquiry{clients: plan.ClientsLocal}, remote: inquiry{clients: plan.ClientsRemote}}
}

func (s *service) open(now time.Time, sightings []loader.Sighting) (probes []plan.Probe) {
	var local, remote []loader.Sighting
	for _, sighting := range sightings {
		switch {
		case sighting.Service != s.test.Service, s.isForged(sighting.Client):
		case s.site.Interface.OnLink(sighting.Client):
			local = append(local, sighting)
		default:
			remote = append(remote, sighting)
		}
	}
	probes = slices.Concat(s.local.open(now, s.test, local), s.remote.open(now, s.test, remote))

	// Another member is waiting for the answer to a new question.
	s.probing = now.Sub(s.probedAt) >= probeInterval || !slices.Equal(s.asked, s.test.Asked)
	if s.probing {
		s.members, s.asked, s.probedAt = s.test.Members, s.test.Asked, now
		probes = slices.Concat(probes, s.members[:min(1, len(s.members))], s.asked)
	}
	return probes
}

// isForged reports whether no client could have sent a SYN from that address to the VIP's interface. Only this
// node would fail to answer one from its own address, or from a network behind it.
func (s *service) isForged(client netip.Addr) bool {
	behindThisNode := slices.ContainsFunc(s.network, func(i host.Interface) bool { return !i.Physical() && i.InAddressPrefix(client) })
	ownAddress := s.network.Has(client) || client == s.test.Service.Addr()
	return !client.IsGlobalUnicast() || ownAddress || behindThisNode && !s.site.Interface.OnLink(client)
}

func (s *service) controls(found outcomes) []plan.Probe {
	probes := slices.Concat(s.local.controls(found), s.remote.controls(found))
	if !s.probing || len(s.members) == 0 || !found[s.members[0]].failed() {
		return probes
	}
	probes = append(probes, s.members...)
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

	s.answered = map[plan.Probe]plan.Route{}
	for _, probe := range s.asked {
		if !found[probe].failed() {
			s.answered[probe] = found[probe].route
		}
	}
	if len(s.members) == 0 || found.countAnswered(s.members) > 0 {
		s.membersFault = plan.Fault{}
		return
	}
	first := found[s.members[0]]
	s.membersFault = plan.Fault{
		Port: s.test.Service.Port(), Clients: plan.ClientsMembers, Obstacle: first.obstacle, Route: first.route,
		ServesOthers: s.membersFault.ServesOthers || found.countAnswered(s.knownClients()) > 0,
	}
}

func (s *service) result() plan.SelfTestResult {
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
