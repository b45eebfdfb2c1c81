package simulation

import (
	"errors"
	"maps"
	"net/netip"
	"slices"
	"time"

	monitor "github.com/xdplb/xdplb/control/backend"
	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/internal/agent"
	"github.com/xdplb/xdplb/loader/table"
)

// checkOwn looks at this node's backends, and counts its connections.
func (p *process) checkOwn() {
	backends, udpBackends, udpFlows := p.describeBackends(table.TCP), p.describeBackends(table.UDP), p.kernel.countFlows()
	p.kernel.noteRecoveries(udpBackends)
	sockets, flows := map[netip.AddrPort]int{}, map[netip.AddrPort]int{}
	for _, c := range p.world.connections {
		switch {
		case c.translator == p.kernel:
			flows[c.service().AddrPort()]++
		case c.anchor() == p.kernel:
			sockets[c.service().AddrPort()]++
		}
	}
	last := p.facts.Backends
	var problem error
	if p.countsFail {
		// The last counts stand, and each configured service is taken to have a connection.
		problem, sockets, flows = errors.New("sockets can't be listed"), last.Census.Sockets, last.Census.Flows
		for service := range backends {
			sockets = with(sockets, service, max(1, sockets[service]))
		}
		for service := range udpBackends {
			counted := last.Census.UDPFlows[service]
			udpFlows = with(udpFlows, service, plan.UDPFlows{Open: max(1, counted.Open), Displaced: max(1, counted.Displaced)})
		}
	}
	open := map[netip.AddrPort]int{}
	maps.Copy(open, sockets)
	for service, count := range flows {
		open[service] += count
	}
	sameCounts := maps.Equal(sockets, last.Census.Sockets) && maps.Equal(flows, last.Census.Flows)
	sameUDP := maps.Equal(udpBackends, last.UDPBackends) && maps.Equal(udpFlows, last.Census.UDPFlows)
	if sameCounts && sameUDP && maps.Equal(backends, last.Backends) && (problem == nil) == (last.Problem == nil) {
		return
	}
	p.post(func(facts *agent.Facts) {
		census := monitor.Census{Sockets: sockets, Flows: flows, Open: open, UDPFlows: udpFlows}
		facts.Backends = monitor.Snapshot{Backends: backends, UDPBackends: udpBackends, Census: census, Problem: problem}
	})
}

func (p *process) describeBackends(protocol table.Protocol) map[netip.AddrPort]plan.Backend {
	backends := map[netip.AddrPort]plan.Backend{}
	for _, entry := range p.settings().VIPs {
		for _, service := range entry.Services {
			if id := service.PortID().On(entry.Address); service.Protocol == protocol {
				backends[id.AddrPort()] = p.describeBackend(id)
			}
		}
	}
	return backends
}

func (p *process) describeBackend(service table.ServiceID) plan.Backend {
	server := p.kernel.backends[service.Port]
	switch {
	case !service.IsUDP() && slices.Contains(p.state.Plan.Unlisted, service.AddrPort()):
		return plan.Backend{Checked: true, Unlisted: true}
	case !server.listening:
		return plan.Backend{Checked: true, Reason: "refused"}
	case server.boundAway:
		return plan.Backend{Checked: true, Healthy: server.ready, Listener: netip.AddrFrom4([4]byte{10, 9, 0, p.address.As4()[3]})}
	default:
		return plan.Backend{Checked: true, Healthy: server.ready, Listener: netip.IPv4Unspecified()}
	}
}

// followChecks starts those of other machines that are new, and ends those that are no longer wanted.
func (p *process) followChecks(wanted []plan.Check) {
	for check := range p.checkers {
		if !slices.Contains(wanted, check) {
			delete(p.checkers, check)
			p.facts.Verdicts = without(p.facts.Verdicts, check)
		}
	}
	for _, check := range wanted {
		if p.checkers[check] != nil {
			continue
		}
		p.checkers[check] = &checker{process: p, check: check}
		p.after(p.world.delay(), p.checkers[check].ask)
		p.answeredAt[check.Target] = p.world.now
	}
}

// unansweredAfter is when a check says that its connection is still pending.
const unansweredAfter = 100 * time.Millisecond

// A checker is control/health, at work on another machine's backend.
type checker struct {
	*process
	check    plan.Check
	timeouts int // in a row
}

func (c *checker) ask() {
	w, target := c.world, c.check.Target
	to := w.machineOf(target.Addr())
	result := c.connect(to, target)
	if result == lost || !w.asks(c.host, to.host) {
		c.timeouts++
		c.after(unansweredAfter, func() { c.report(plan.Verdict{Outcome: c.facts.Verdicts[c.check].Outcome, Unanswered: true}) })
		c.after(checkTimeout, func() { c.conclude(plan.Silent, 0) })
		return
	}
	c.timeouts, c.answeredAt[target] = 0, w.now
	switch {
	case result == reset:
		c.conclude(plan.Refused, checkInterval)
	case to.kernel.backends[tcp(target.Port())].ready:
		c.conclude(plan.Passed, checkInterval)
	default:
		c.conclude(plan.Failed, checkInterval)
	}
}

func (c *checker) conclude(outcome plan.Outcome, pause time.Duration) {
	if c.checkers[c.check] != c {
		return
	}
	c.after(pause, c.ask)
	before := c.facts.Verdicts[c.check].Outcome
	forgiven := c.timeouts == 1 && before != plan.Unchecked
	if !forgiven {
		c.report(plan.Verdict{Outcome: outcome, Unanswered: outcome == plan.Silent})
	}
}

func (c *checker) report(verdict plan.Verdict) {
	if c.checkers[c.check] == c && verdict != c.facts.Verdicts[c.check] {
		c.post(func(facts *agent.Facts) { facts.Verdicts = with(facts.Verdicts, c.check, verdict) })
	}
}
