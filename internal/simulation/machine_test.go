package simulation

import (
	"net/netip"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/internal/masters"
	"github.com/xdplb/xdplb/loader/table"
)

// A machine is a node or a plain server, without its agent.
type machine struct {
	*host
	world   *world
	address netip.Addr

	// These are on its disk.
	agentless bool
	config    config.Config
	drained   bool
	memory    masters.Memory
	// proxiesARP makes its kernel answer for a VIP until the dataplane has that.
	proxiesARP bool
	// countsFail makes its kernel refuse to list sockets.
	countsFail bool
	// sessionsDown keeps its routes from the router.
	sessionsDown bool

	// muted says that the gossip port is blocked, to it and from it.
	muted  bool
	filter filter
	// filteredUntil is when a filterTunnel last went, and statefulUntil a filterState.
	filteredUntil, statefulUntil moment
	// pathMTU is the largest packet that gets to it or from it.
	pathMTU table.MTU

	kernel *kernel  // nil without power
	agent  *process // nil while none runs
	// starting says that an agent is waiting for the kernel, before its first step.
	starting bool

	// apartAt is when it last could not talk with another machine.
	apartAt map[*machine]moment
	// readdressedAt is when it last got a new address.
	readdressedAt moment
	// rejoinedAt is when a partition between it and another member last healed.
	rejoinedAt moment
}

// A backend is the server on one port, for every VIP.
type backend struct {
	listening, ready bool
	// boundAway says that it listens only on an address that no other machine knows.
	boundAway bool
}

func (b backend) healthy() bool { return b.listening && b.ready }

func (w *world) addMachine(name string) *machine {
	m := &machine{
		host: w.addHost(name), world: w, apartAt: map[*machine]moment{}, readdressedAt: never, rejoinedAt: never,
		filteredUntil: never, statefulUntil: never, pathMTU: linkMTU,
		address: netip.AddrFrom4([4]byte{10, 0, 0, byte(len(w.machines) + 1)}),
		config:  defaultConfig(),
	}
	w.machines = append(w.machines, m)
	return m
}

func (m *machine) id() table.MemberID { return table.MemberID{Addr: m.address} }

// onSubnet reports whether its address is in the VIPs' subnet.
func (m *machine) onSubnet() bool { return m.subnet() == 0 }

func (m *machine) subnet() byte { return m.address.As4()[1] }

// leaveSubnet gives it an address in another: one on the same switch, or one beyond the router.
func (m *machine) leaveSubnet(behindRouter bool) {
	bytes := m.address.As4()
	bytes[1] = 1
	if behindRouter {
		bytes[1], m.behindRouter = 2, true
	}
	m.address = netip.AddrFrom4(bytes)
}

// readdress replaces its address with one that differs in the third byte.
func (m *machine) readdress() {
	bytes := m.address.As4()
	bytes[2]++
	m.address, m.readdressedAt = netip.AddrFrom4(bytes), m.world.now
	if m.agent != nil {
		m.agent.followHost()
	}
}

func (m *machine) boot() {
	if m.kernel == nil {
		m.kernel = newKernel(m)
	}
	m.startAgent()
}

func (m *machine) killAgent() { m.agent, m.starting = nil, false }

func (m *machine) cutPower() {
	m.killAgent()
	m.kernel = nil
}

func (m *machine) setCarrier(carrier bool) {
	m.world.noteSeparations()
	m.unplugged = !carrier
	if m.agent != nil {
		m.agent.followHost()
	}
}

func (m *machine) setFilter(next filter) {
	if m.filter == filterTunnel {
		m.filteredUntil = m.world.now
	}
	if m.filter == filterState {
		m.statefulUntil = m.world.now
	}
	m.filter = next
}

// changeBackends applies to those on the given ports, or else to those of the configured services.
// An agent notices at its next check.
func (m *machine) changeBackends(ports []table.PortID, change func(port table.PortID, b *backend)) {
	if m.kernel == nil {
		return
	}
	if len(ports) == 0 {
		ports = portsOf(m.config)
	}
	for _, port := range ports {
		b := m.kernel.backends[port]
		change(port, &b)
		m.kernel.backends[port] = b
	}
}

// running reports whether it has an agent that is neither stalled nor on its way out.
func (m *machine) running() bool {
	return m.agent != nil && !m.agent.stalled() && !m.agent.facts.Stopping
}

// abandoned reports whether it is a node that has power and no agent.
func (m *machine) abandoned() bool { return m.kernel != nil && m.agent == nil && !m.agentless }

// member reports whether it has such an agent in the member role.
func (m *machine) member() bool { return m.running() && !m.agent.isClient() }

// candidate reports whether it has a running agent that has said that it could hold a VIP.
func (m *machine) candidate(v vip) bool {
	return m.member() && reportOn(m.kernel.report, v).Candidate
}

// candidateForAll reports whether it is one for every VIP that it announces.
func (m *machine) candidateForAll() bool {
	for v := range m.world.vips {
		if m.vipConfig(v).HasHolder() && !m.candidate(v) {
			return false
		}
	}
	return m.member()
}
