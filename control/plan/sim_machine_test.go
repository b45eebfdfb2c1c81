package plan_test

import (
	"net/netip"
	"time"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/loader/table"
)

// A machine is a node, without its agent.
type machine struct {
	*host
	world *world
	id    table.MemberID

	// These are on its disk.
	config  config.Config
	drained bool
	// proxiesARP makes its kernel answer for the VIP until the dataplane has that.
	proxiesARP bool

	kernel *kernel // nil without power
	agent  *agent  // nil while none runs
	// planned is the agent, perhaps dead by now, that made the table.
	planned *agent

	// apartAt is when it last could not talk with another machine.
	apartAt map[*machine]moment
	// rejoinedAt is when a partition between it and another member last healed.
	rejoinedAt moment
}

// A kernel is what lasts from boot to power cut.
type kernel struct {
	instance table.Instance
	table    table.Table
	backends map[uint16]*backend
	sockets  map[netip.AddrPort]int

	leaseEnds moment
	revision  plan.Revision
	rivals    map[netip.Addr]plan.Rival

	// What the checks need to know of its agents' past.
	report       plan.Report
	plannedAt    moment                    // the last settled step
	heardAt      map[table.Instance]moment // the last echo from each member, or else its first report
	servingSince map[uint16]moment         // when its reports began to say so
}

type backend struct{ listening, ready bool }

func (w *world) addMachine(name string) *machine {
	m := &machine{
		host: w.addHost(name), world: w, apartAt: map[*machine]moment{}, rejoinedAt: never,
		id: table.MemberID{Addr: netip.AddrFrom4([4]byte{10, 0, 0, byte(len(w.machines) + 1)})},
		config: config.Config{
			Priority: config.DefaultPriority, ProbeInterval: probeInterval, GoneAfter: goneAfter,
			VIPs: []config.VIP{{
				Address: vip, Forwarding: config.ForwardingAuto, Announce: true, OnConflict: config.ConflictWait,
				Services: servicesOn(apiPort),
			}},
		},
	}
	w.machines = append(w.machines, m)
	return m
}

func servicesOn(ports ...uint16) (services []config.Service) {
	for _, port := range ports {
		services = append(services, config.Service{Name: "service", Port: port, TargetPort: port})
	}
	return services
}

func (m *machine) vipConfig() config.VIP { return m.config.VIPs[0] }

func (m *machine) boot() {
	if m.kernel == nil {
		m.kernel = &kernel{
			instance: table.Instance(m.world.random.Uint64()),
			backends: map[uint16]*backend{}, sockets: map[netip.AddrPort]int{}, rivals: map[netip.Addr]plan.Rival{},
			heardAt: map[table.Instance]moment{}, servingSince: map[uint16]moment{},
		}
	}
	m.startAgent()
}

func (m *machine) cutPower() { m.kernel, m.agent = nil, nil }

func (m *machine) setCarrier(carrier bool) {
	m.world.noteSeparations()
	m.unplugged = !carrier
	if a := m.agent; a != nil {
		a.do(func() { a.step(false) })
	}
}

// readdress replaces its address with one that differs in the third byte.
func (m *machine) readdress() {
	bytes := m.id.As4()
	bytes[2]++
	m.id.Addr = netip.AddrFrom4(bytes)
	if a := m.agent; a != nil {
		a.do(func() {
			a.planner.Rename(m.id)
			a.step(false)
		})
	}
}

// changeBackends applies to those of the configured services. The agent notices at its next check.
func (m *machine) changeBackends(change func(port uint16, b *backend)) {
	if m.kernel == nil {
		return
	}
	for _, service := range m.vipConfig().Services {
		if m.kernel.backends[service.Port] == nil {
			m.kernel.backends[service.Port] = new(backend)
		}
		change(service.Port, m.kernel.backends[service.Port])
	}
}

func (k *kernel) listens(port uint16) bool {
	return k.backends[port] != nil && k.backends[port].listening
}

// entry returns the VIP's part of the table, or nil if the dataplane ignores the VIP.
func (m *machine) entry() *table.VIP {
	if m == nil || m.kernel == nil || len(m.kernel.table.VIPs) == 0 {
		return nil
	}
	return &m.kernel.table.VIPs[0]
}

func (m *machine) leased() bool { return m.world.now < m.kernel.leaseEnds }

func (m *machine) answersARP() bool {
	return m.entry() != nil && m.entry().Holder && !m.kernel.rivals[vip].Yielded
}

func (m *machine) answersByProxy() bool { return m.proxiesARP && m.kernel != nil && m.entry() == nil }

func (m *machine) noteRival(mac table.MAC) {
	if m.entry() == nil {
		return
	}
	yielded := m.kernel.rivals[vip].Yielded || !m.leased()
	if yielded && m.answersARP() {
		m.world.logf("%s's dataplane yields", m.name)
	}
	m.kernel.rivals[vip] = plan.Rival{MAC: mac, Yielded: yielded}
}

// address is the one at which its dataplane answers echoes.
func (m *machine) address() netip.Addr {
	if m.kernel == nil || len(m.kernel.table.Links) == 0 {
		return netip.Addr{}
	}
	return m.kernel.table.Links[0].IPv4
}

func (m *machine) echo(roundTrip time.Duration) (plan.Echo, bool) {
	if m.kernel == nil || len(m.kernel.table.Links) == 0 {
		return plan.Echo{}, false
	}
	return plan.Echo{Instance: m.kernel.instance, Revision: m.kernel.revision, AgentPresent: m.leased(), RoundTrip: roundTrip}, true
}

// running reports whether it has an agent that is neither stalled nor on its way out.
func (m *machine) running() bool {
	return m.agent != nil && !m.agent.stalled() && !m.agent.seen.Stopping
}

// candidate reports whether it has a running agent that could hold the VIP.
func (m *machine) candidate() bool {
	return m.running() && len(m.kernel.report.VIPs) > 0 && m.kernel.report.VIPs[0].Candidate
}
