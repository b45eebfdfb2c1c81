package simulation

import (
	"slices"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/control/plan"
)

// These are the exceptions to a recovery's deadlines, as excuses_test.go has those for a reset.

// repeatStranger tells the members that lost a stranger's announcement, if that may have stopped a holder without
// an agent. They would otherwise wait for that agent.
func (w *world) repeatStranger() {
	if !slices.ContainsFunc(w.machines, (*machine).abandoned) {
		return
	}
	for _, m := range those(w.machines, (*machine).member) {
		for v := range w.vips {
			if _, missed := m.missed[announcement{w.stranger, v}]; missed {
				m.noteRival(v, w.stranger.mac)
			}
		}
	}
}

// remindEarly does what the holder's next reminder will, for just those hosts that it can't know to
// need one: an announcement was lost, and no member has rejoined the holder since; a dataplane
// that the holder has never heard of at its address was left holding; or a member dropped the VIP while it held it,
// or stood in just as the holder lost its agent.
func (w *world) remindEarly(v vip) {
	holders := func() []*machine { return those(w.machines, func(m *machine) bool { return m.answersARP(v) }) }
	unnoticed := func(holder *machine, to, from *host) bool {
		at, missed := to.missed[announcement{from, v}]
		return missed && (at > holder.rejoinedAt || !holder.running())
	}
	for _, holder := range those(holders(), (*machine).running) {
		for _, m := range those(w.machines, (*machine).abandoned) {
			if holder.agent.met[m.kernel.instance].address != m.address || unnoticed(holder, m.host, holder.host) {
				m.noteRival(v, holder.mac)
			}
		}
	}
	for _, holder := range holders() {
		for _, c := range w.clients {
			misled := slices.ContainsFunc(w.machines, func(m *machine) bool {
				return m.member() && m.mac == c.cache[v] && (m.entry(v) == nil || holder.leftTied())
			})
			if misled || unnoticed(holder, c.host, holder.host) || unnoticed(holder, holder.host, w.hostAt(c.cache[v])) {
				w.learn(c, v, holder.mac)
			}
		}
	}
}

// leftTied reports whether its agent's last word was that it holds a VIP which should not move.
func (m *machine) leftTied() bool {
	return m.abandoned() && slices.ContainsFunc(m.kernel.report.VIPs, func(part plan.VIPReport) bool { return part.Tied })
}

// isRoutedTo reports whether a router sends it SYNs. With no backend left it takes them on any port that listens.
func (m *machine) isRoutedTo() bool {
	return m.member() && slices.ContainsFunc(m.config.VIPs, func(v config.VIP) bool { return !v.Announce })
}

// isIrreplaceable reports whether it has connections, and some member that could follow it could not try it.
func (m *machine) isIrreplaceable(v vip, eligible []*machine) bool {
	hasConnections := slices.ContainsFunc(m.world.connections, func(c *connection) bool { return c.vip == v && c.anchor() == m.kernel })
	filtered := slices.ContainsFunc(eligible, func(other *machine) bool { return other.filter == filterTunnel })
	forwarding := m.vipConfig(v).Forwarding
	return hasConnections && (forwarding == config.ForwardingNAT || fallsBackOnNAT(forwarding) && filtered)
}

func (c *connection) isStillConfigured() bool {
	_, configured := c.translator.serviceConfig(c.vip, c.port)
	return configured || !c.owner.agentless
}

// isOneOfSeveralDead reports whether its backend is one of a list of which none has power. That can't be told from a
// failure of the way to them.
func (c *connection) isOneOfSeveralDead() bool {
	service, _ := c.translator.serviceConfig(c.vip, c.port)
	listed, isClient := c.translator.agent.resolve(service.Backends), c.translator.agent.isClient()
	if isClient && len(listed) == 0 {
		listed = c.translator.agent.resolve(c.translator.config.Peers)
	}
	others := those(listed, func(m *machine) bool {
		return m != c.owner.machine && m != c.translator.machine && (m.agentless || isClient || m.kernel == nil)
	})
	return (c.owner.agentless || isClient) && len(others) > 0 && !slices.ContainsFunc(others, func(m *machine) bool { return m.kernel != nil })
}
