package simulation

import (
	"net/netip"
	"time"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/loader"
	"github.com/xdplb/xdplb/loader/table"
)

// bootTime is the least that a kernel's clock shows when the first agent starts.
const bootTime = time.Second

// A kernel is what lasts from a machine's boot to its power cut.
type kernel struct {
	*machine
	instance table.Instance
	bootedAt moment
	backends map[table.PortID]backend

	// These are the dataplane's maps.
	table     table.Table
	claims    [config.MaxVIPs]claims
	leaseEnds moment
	revision  plan.Revision
	heartbeat heartbeat
	// lastingFlows are its notes of the UDP flows that have had more than one datagram.
	lastingFlows []*flowNote
	// echoAddress is where it answers echoes.
	echoAddress netip.Addr

	// attached says that its programs see the interface's frames, and routes which VIPs its stack takes.
	attached bool
	routes   [config.MaxVIPs]bool
	// egress says that a program sees what it sends.
	egress bool
	// exported has the priority of each VIP that it has a route to for the router.
	exported [config.MaxVIPs]config.Priority
	// blockedUntil is when netlink and the verifier answer again.
	blockedUntil moment

	history
}

// claims are other machines' announcements of one VIP.
type claims struct {
	mac table.MAC // the latest
	// seen counts them. The agent has read so many, and has acknowledged so many.
	seen, read, acknowledged int
	// unattended is the number of the latest that found no agent.
	unattended int
}

func (c *claims) yielded() bool { return c.unattended > c.acknowledged }

// history is what the checks need to know of a kernel's past.
type history struct {
	report plan.Report
	// planned is the agent, perhaps dead by now, that last renewed the lease, and plannedAt when it did.
	planned   *process
	plannedAt moment
	// servingSince has when its reports began to say so, for each service.
	servingSince map[table.ServiceID]moment
	// recoveredAt has since when each UDP backend has passed every check.
	recoveredAt map[table.ServiceID]moment
	hearsay
	// inherited is a copy of that from when the last agent that planned was followed by another.
	inherited hearsay
	// enteredAt is when each VIP came into its table.
	enteredAt [config.MaxVIPs]moment
	// detachedAt is when other software last detached its programs, and attachedAt when they were last put in place.
	detachedAt, attachedAt moment
	// translatedAt is when its agent last stood by a table that uses NAT.
	translatedAt moment
}

// hearsay is what a node's probes have shown.
type hearsay struct {
	// heardAt has the last echo from each member, or else its first report.
	heardAt map[table.Instance]moment
	// provenAt has when a try last came back: a wrapped one of full size, or a bare one together with an answer from the VIP.
	provenAt map[path]moment
}

type path struct {
	vip vip
	to  table.Instance
}

func newKernel(m *machine) *kernel {
	return &kernel{
		machine: m, instance: table.Instance(m.world.random.Uint64()), bootedAt: m.world.now - bootTime, backends: map[table.PortID]backend{},
		history: history{
			hearsay: hearsay{map[table.Instance]moment{}, map[path]moment{}}, servingSince: map[table.ServiceID]moment{},
			detachedAt: never, translatedAt: never,
		},
	}
}

func (k *kernel) timeAt(at moment) loader.KernelTime { return loader.KernelTime(at - k.bootedAt) }

func (k *kernel) runs() bool { return k.kernel == k }

// entry returns a VIP's part of the table, or nil if the dataplane leaves the VIP's frames alone.
func (m *machine) entry(v vip) *table.VIP {
	if m == nil || m.kernel == nil || !m.kernel.attached {
		return nil
	}
	entries, address := m.kernel.table.VIPs, v.address()
	for i := range entries {
		if entries[i].Address == address && entries[i].Link != 0 {
			return &entries[i]
		}
	}
	return nil
}

func (m *machine) leased() bool { return m.world.now < m.kernel.leaseEnds }

// handlesEchoes reports whether its dataplane answers echoes, and records the replies to its own.
func (m *machine) handlesEchoes() bool {
	return m != nil && m.kernel != nil && m.kernel.attached
}

// answersProbe is bpf/control.h.
func (m *machine) answersProbe(from *machine, probe plan.Endpoint) bool {
	switch {
	case !m.handlesEchoes():
		return false
	case !isVIP(probe.Address):
		return probe.Address == m.kernel.echoAddress
	case m.entry(vipAt(probe.Address)) == nil:
		return false
	case probe.Tunnel.AsReply:
		return from.tunnelsTo(m, probe.Tunnel.To) && m.listsNumber(vipAt(probe.Address), probe.TryPort) &&
			m.filter != filterAnswers && m.filter != filterState && from.filter != filterState
	case probe.Tunnel.To.IsValid():
		return from.tunnelsTo(m, probe.Tunnel.To) && probe.Tunnel.Size <= min(m.pathMTU, from.pathMTU)
	case probe.TryPort != 0:
		return m.filter.passesTries() && from.filter.passesTries()
	default:
		return m.filter != filterAnswers
	}
}

// tunnelsTo is bpf/unwrap.h: it reports whether a machine would unwrap what this one sends to an address.
func (m *machine) tunnelsTo(to *machine, address netip.Addr) bool {
	return to.handlesEchoes() && to.kernel.echoAddress == address && m.filter != filterTunnel && to.filter != filterTunnel
}

func (m *machine) lists(v vip, port table.PortID) (listed bool) {
	if entry := m.entry(v); entry != nil {
		_, listed = entry.ServiceOn(port)
	}
	return listed
}

func (m *machine) listsNumber(v vip, port uint16) bool {
	return m.lists(v, tcp(port)) || m.lists(v, table.PortID{Number: port, Protocol: table.UDP})
}

func (m *machine) echo(roundTrip time.Duration) plan.Echo {
	return plan.Echo{Instance: m.kernel.instance, Revision: m.kernel.revision, AgentPresent: m.leased(), RoundTrip: roundTrip}
}

// setRoute ends the connections that depend on a route that goes: the node has been told to leave that VIP.
func (k *kernel) setRoute(v vip, present bool) {
	k.routes[v] = present
	if !present {
		k.world.closeAll(func(c *connection) bool { return c.client != nil && c.vip == v && c.anchor() == k })
	}
}

// detach is what other software does when it takes the interface for its own programs.
func (m *machine) detach() {
	if m.kernel != nil && m.kernel.attached {
		m.kernel.attached, m.kernel.detachedAt = false, m.world.now
		m.world.exerciseAll()
	}
}

// runReleasedClient leaves the kernel as an agent of release 309003c with --role client does.
func (m *machine) runReleasedClient() {
	k := m.kernel
	if k == nil || m.agent != nil {
		return
	}
	entries := make([]table.VIP, len(m.config.VIPs))
	for i, entry := range m.config.VIPs {
		entries[i].Address = entry.Address
	}
	k.leaveCluster()
	k.table, k.leaseEnds, k.revision = table.Table{VIPs: entries}, m.world.now, 0
}

// leaveCluster is how an agent with --role client begins.
func (k *kernel) leaveCluster() {
	for v := range k.world.vips {
		k.setRoute(v, false)
	}
	clear(k.exported[:])
	k.attached = false
}

func reportOn(report plan.Report, v vip) plan.VIPReport {
	for _, part := range report.VIPs {
		if part.VIP == v.address() {
			return part
		}
	}
	return plan.VIPReport{}
}
