package simulation

import (
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/xdplb/xdplb/control/admin"
	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/internal/agent"
	"github.com/xdplb/xdplb/internal/reconcile"
	"github.com/xdplb/xdplb/loader"
	"github.com/xdplb/xdplb/loader/table"
)

// inspectionInterval is how often the attachments are inspected without cause.
const inspectionInterval = 1500 * time.Millisecond

// reconcilers are internal/reconcile. Each has at most one call to the kernel under way.
type reconcilers struct {
	attaching, routing bool
	// routed says that this agent has set the routes at least once.
	routed bool
}

// Follow is that of every source and reconciler. It runs inside the step, so it only starts their work.
func (p *process) Follow(state *agent.State) {
	p.state = state
	p.followChecks(state.Plan.Checks)
	p.followQueries()
	p.checkDeaths(state.Plan.Deaths)
	p.endConnections(state.Plan.Deaths)
	if p.isClient() {
		return
	}
	p.followDestinations(state.Destinations)
	p.followRoutes()
	if state.Inspection > p.facts.Inspected || p.kernel.table.Tunnels() != (len(p.facts.Egress) > 0) {
		p.inspectAttachments()
	}
}

func (*process) Describe(*admin.Status) {}

// startReconcilers attaches before the first step, as the real agent does.
func (p *process) startReconcilers() {
	p.attach()
	p.facts.Attached = map[table.Ifindex]loader.Mode{linkIndex: loader.TC}
	var routed []netip.Addr
	for v := range p.world.vips {
		if p.kernel.routes[v] {
			routed = append(routed, v.address())
		}
	}
	p.facts.Routed = reconcile.RoutesAmong(p.kernel.table, routed)
	p.every(inspectionInterval, inspectionInterval, p.inspectAttachments)
}

func (p *process) attach() {
	if !p.kernel.attached {
		p.kernel.attachedAt = p.world.now
	}
	p.kernel.attached, p.kernel.echoAddress = true, p.facts.ID.Addr
}

func (p *process) inspectAttachments() {
	if p.attaching {
		return
	}
	p.attaching = true
	inspection := p.state.Inspection
	p.viaNetlink(func() {
		if !p.kernel.attached {
			p.world.logf("%s's programs are put back", p.name)
			p.post(func(facts *agent.Facts) { facts.Reattachments++ })
		}
		p.attach()
		p.attaching, p.kernel.egress = false, p.kernel.table.Tunnels()
		p.acknowledgeEgress()
		if inspection > p.facts.Inspected {
			p.post(func(facts *agent.Facts) { facts.Inspected = inspection })
		} else if p.state.Inspection > inspection {
			p.inspectAttachments()
		}
	})
}

func (p *process) acknowledgeEgress() {
	var links []table.Ifindex
	if p.kernel.egress {
		links = append(links, linkIndex)
	}
	if !slices.Equal(links, p.facts.Egress) {
		p.post(func(facts *agent.Facts) { facts.Egress = links })
	}
}

func (p *process) followRoutes() {
	if !p.state.Plan.Settled || p.routing {
		return
	}
	wanted := reconcile.RoutesOf(p.state.Plan.Table)
	if p.routed && maps.Equal(wanted, p.facts.Routed) {
		return
	}
	p.routing = true
	acknowledge := func() { p.post(func(facts *agent.Facts) { facts.Routed = wanted }) }
	if p.world.defect == defectEarlyRoutes {
		p.after(0, acknowledge)
	}
	p.viaNetlink(func() {
		p.setRoutes(wanted)
		p.routing, p.routed = false, true
		acknowledge()
	})
}

func (p *process) setRoutes(wanted map[netip.Addr]table.Ifindex) {
	for v := range p.world.vips {
		p.kernel.setRoute(v, wanted[v.address()] != 0)
	}
}

// endConnections closes this node's own connections to dead backends, and ends its flows to them.
func (p *process) endConnections(deaths []plan.Death) {
	w := p.world
	w.activity.deaths += len(deaths)
	if w.defect == defectIgnoresDeaths {
		return
	}
	for _, death := range deaths {
		w.logf("%s is told of a death on %s, and gives up %v", p.name, vipAt(death.VIP), death.Targets)
		w.closeAll(func(c *connection) bool {
			doomed := c.translator == p.kernel && slices.Contains(death.Targets, c.target)
			if doomed && c.viable() {
				w.judge(c, p.machine, p.excuseForClosing(c))
			}
			return doomed
		})
	}
}
