package admin

import (
	"fmt"
	"slices"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/control/plan"
)

// A Condition sums a Status up.
type Condition string

// The conditions, from best to worst.
const (
	Serving  Condition = "serving"
	Degraded Condition = "degraded" // clients are served, but something needs attention
	Down     Condition = "down"     // some service can't take a connection, and is not merely Awaited
)

var conditions = []Condition{Serving, Degraded, Down}

// Judge works out the Condition and its Reason from the other fields.
func (s *Status) Judge() {
	s.Condition, s.Reason = Serving, ""
	if len(s.VIPs) == 0 {
		s.worsen(Down, "this node serves no VIP")
	}
	for _, vip := range s.VIPs {
		// While this node is passive for a stranger, serving the VIP is the stranger's business.
		if vip.Passive == plan.PassiveStranger || vip.Passive == plan.PassiveAddress {
			continue
		}
		if vip.Passive != "" {
			s.worsen(Down, "this node takes no part in %s (%s)", vip.Address, vip.Passive)
		}
		if s.Agent && s.Role == config.RoleMember && vip.isUndrawn() {
			s.worsen(Down, "no member holds or announces %s", vip.Address)
		}
		for _, service := range vip.Services {
			s.judgeService(vip, service)
		}
	}
	if len(s.Warnings) > len(s.ConfigWarnings) {
		s.worsen(Degraded, "see the warnings")
	}
}

// worsen keeps the first reason that is given for the worst condition.
func (s *Status) worsen(to Condition, format string, args ...any) {
	if slices.Index(conditions, to) > slices.Index(conditions, s.Condition) {
		s.Condition, s.Reason = to, fmt.Sprintf(format, args...)
	}
}

// isUndrawn reports whether xdplb should bring the VIP's traffic to some member, and does not.
func (v VIP) isUndrawn() bool {
	if !v.AnnounceBy.NeedsSubnet() {
		return !slices.ContainsFunc(v.Members, func(m plan.MemberView) bool { return m.Live && m.Announced })
	}
	return v.Announce && !v.Holder.IsValid()
}

func (s *Status) judgeService(vip VIP, service plan.ServiceView) {
	id := service.PortID().On(vip.Address)
	switch ailing := slices.IndexFunc(service.Backends, plan.BackendView.Ails); {
	case vip.Awaits(service):
		s.worsen(Degraded, "%s at %s has no backend yet", service.Name, id)
	case service.Configured && !service.TakesConnections():
		s.worsen(Down, "no backend takes connections to %s at %s", service.Name, id)
	case ailing >= 0:
		s.worsen(Degraded, "%s is not Ready for %s", service.Backends[ailing].Member, service.Name)
	}
}
