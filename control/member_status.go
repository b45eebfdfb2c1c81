package control

import (
	"net/netip"
	"slices"

	"github.com/xdplb/xdplb/control/admin"
	"github.com/xdplb/xdplb/control/plan"
)

// review brings all that follows the planner's view up to date.
func (m *member) review() {
	m.cluster.SetKnown(m.planner.Reports())
	m.views = m.planner.View()
	m.discovery.update(m.network, m.sites, m.views)
	m.translator.findHops(m.sites, m.views)
	m.journal.compare(m.views)
}

func (m *member) warnings() []string {
	warnings := append(m.problems.warnings(), m.peers.Problems...)
	warnings = append(warnings, m.discovery.warnings(m.views)...)
	warnings = append(warnings, m.delivery.warnings(m.snapshot.Census)...)
	for _, service := range m.snapshot.Unauthorized {
		warnings = append(warnings, unauthorizedWarning(service))
	}
	for _, view := range m.views {
		for _, warning := range viewWarnings(view, m.last.Report.Config) {
			if !slices.Contains(warnings, warning) {
				warnings = append(warnings, warning)
			}
		}
	}
	return warnings
}

func (m *member) status() (admin.Status, error) {
	m.review()
	vips := make([]admin.VIP, len(m.views))
	for i, view := range m.views {
		if self := slices.IndexFunc(view.Members, func(m plan.MemberView) bool { return m.Self }); self >= 0 {
			view.Members[self].Connections = int(m.lease.Connections)
		}
		vips[i] = m.journal.describe(view)
		vips[i].Interface = m.sites[view.Address].Interface.Name
		vips[i].Attachment = m.attacher.describe(m.sites[view.Address].Link.Index)
		for _, service := range view.Services {
			vips[i].Connections[service.Port] = m.snapshot.Census.Open[netip.AddrPortFrom(view.Address, service.Port)]
		}
	}
	status, err := m.node.status(vips, m.warnings())
	status.Self, status.Relayed = m.id, m.delivery.relay.Open()
	return status, err
}

func (m *member) setDrained(drained bool) error { return m.memo.setDrained(drained) }
