package agent

import (
	"slices"
	"time"

	"github.com/xdplb/xdplb/control/admin"
	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/control/version"
)

// Status describes the node as of its last step, but for the dataplane's counters.
func (a *Agent) Status(now time.Time) admin.Status {
	views := a.view(now)
	for _, view := range views {
		if self := slices.IndexFunc(view.Members, func(m plan.MemberView) bool { return m.Self }); self >= 0 {
			view.Members[self].Connections = int(a.lease.Connections)
		}
	}
	status := a.describe(views)
	status.Version, status.Config, status.Events = version.String(), a.settings.Config.Fingerprint(), a.parts.Journal.recent()
	status.Judge()
	return status
}

func (a *Agent) describe(views []plan.VIPView) admin.Status {
	status := admin.Status{Agent: true, Role: a.settings.Config.Role, Self: a.id, Drained: a.state.Drained, Warnings: []string{}}
	census := a.state.Backends.Census
	for _, view := range views {
		vip := a.parts.Journal.describe(view)
		for _, service := range view.Services {
			switch id := service.PortID().On(view.Address); {
			case !a.id.IsValid():
			case id.IsUDP():
				vip.UDPFlows[service.Port] = census.UDPFlows[id.AddrPort()].Open
			default:
				vip.Connections[service.Port] = census.Open[id.AddrPort()]
			}
		}
		status.VIPs = append(status.VIPs, vip)
	}

	status.Warn(a.advertising)
	for _, follower := range a.parts.Followers {
		follower.Describe(&status)
	}
	for _, view := range views {
		for _, warning := range viewWarnings(view, a.state.Plan.Report.ConfigFull) {
			if !slices.Contains(status.Warnings, warning) {
				status.Warnings = append(status.Warnings, warning)
			}
		}
	}
	status.ConfigWarnings = a.settings.Config.Warnings()
	status.Warnings = append(status.Warnings, status.ConfigWarnings...)
	return status
}
