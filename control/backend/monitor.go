// Package backend watches this node's own backends: where they listen, whether they are healthy,
// and which connections they have.
package backend

import (
	"context"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/control/health"
	"github.com/xdplb/xdplb/control/mailbox"
	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/control/pulse"
	"github.com/xdplb/xdplb/control/sockets"
	"github.com/xdplb/xdplb/loader"
	"github.com/xdplb/xdplb/loader/table"
)

const (
	// pollInterval is how often the dataplane is asked for new connections.
	pollInterval = 250 * time.Millisecond
	// listenerInterval is how long the list of listeners stands, unless a check's verdict changes.
	listenerInterval = 900 * time.Millisecond
)

// Targets say what to watch.
type Targets struct {
	VIPs []config.VIP
	// Addresses has this node's own address on each VIP's segment.
	Addresses map[netip.Addr]netip.Addr
	// Unlisted has the services that name their backends, but not this node.
	Unlisted map[netip.AddrPort]bool
}

// A Snapshot is the state of all backends, keyed by VIP and port. It is never modified.
type Snapshot struct {
	// Backends are those for TCP.
	Backends, UDPBackends map[netip.AddrPort]plan.Backend
	// Unauthorized lists the services whose check is answered with 401 or 403.
	Unauthorized []netip.AddrPort
	Census       Census
	// Problem gives the cause and the remedy while the kernel can't be asked for listeners or connections.
	// Those are then as last known, and no service that could not be counted has a count of zero.
	Problem error
}

// A Monitor makes snapshots. Put Targets in one mailbox, and take them from the other.
type Monitor struct {
	Targets   mailbox.Mailbox[Targets]
	Snapshots mailbox.Mailbox[Snapshot]

	kernel  kernel
	checks  *health.Pool
	counter censusTaker
	// checkAt remembers the address of each check, for the time that nothing listens.
	checkAt map[table.ServiceID]netip.Addr
	last    Snapshot

	listeners, udpListeners sockets.Listeners
	listenersRead           time.Time
}

// NewMonitor returns a monitor, which tells onLatency how long each check took. It also reclaims the
// dataplane's expired flows, as it counts them.
func NewMonitor(dataplane *loader.Dataplane, onLatency func(time.Duration)) *Monitor {
	return newMonitor(&hostKernel{Dataplane: dataplane}, onLatency)
}

func newMonitor(kernel kernel, onLatency func(time.Duration)) *Monitor {
	return &Monitor{
		Targets:   mailbox.New[Targets](),
		Snapshots: mailbox.New[Snapshot](),
		checks:    health.NewLocalPool(onLatency),
		counter:   censusTaker{kernel: kernel},
		kernel:    kernel,
	}
}

// Run watches until ctx ends, and never fails: what goes wrong is in Snapshot.Problem, and is tried again.
func (m *Monitor) Run(ctx context.Context) error {
	defer m.checks.Close()
	defer m.kernel.Close()

	// Nothing is swept before it is known which VIPs there are.
	var targets Targets
	select {
	case <-ctx.Done():
		return nil
	case targets = <-m.Targets:
	}
	for {
		m.look(targets)
		select {
		case <-ctx.Done():
			return nil
		case targets = <-m.Targets:
			m.listenersRead = time.Time{}
		case <-m.checks.Changed():
			m.listenersRead = time.Time{}
		case <-pulse.After(pollInterval):
		}
	}
}

// look makes a snapshot, and publishes it if it has news. What the kernel can't be asked stays as it was.
func (m *Monitor) look(targets Targets) {
	// The verdicts come first, or a listener that is newer than the list would pass for a redirection.
	verdicts := m.checks.Verdicts()
	listenersErr := m.refreshListeners(targets.VIPs)
	next := m.describe(targets, verdicts)
	changed := !maps.Equal(next.Backends, m.last.Backends) || !maps.Equal(next.UDPBackends, m.last.UDPBackends)

	// A backend leaves the rows when it has no listener and no socket, so the count that goes with
	// the loss of a listener must be a later one.
	counted := m.counter.refresh(targets.VIPs, changed)
	next.Census, next.Problem = m.counter.census, problem(listenersErr, m.counter.err)

	problemChanged := (next.Problem == nil) != (m.last.Problem == nil)
	if changed || counted || problemChanged {
		m.last = next
		m.Snapshots.Put(next)
	}
}

func (m *Monitor) refreshListeners(vips []config.VIP) error {
	if time.Since(m.listenersRead) < m.listenersLast() {
		return nil
	}
	listeners, err := m.kernel.Listeners()
	if err != nil {
		m.listenersRead = time.Time{}
		return err
	}
	m.listeners, m.listenersRead = listeners, time.Now()
	if err := m.refreshUDPListeners(vips); err != nil {
		m.listenersRead = time.Time{}
		return err
	}
	return nil
}

// problem tells an operator what the failures mean, or is nil without any.
func problem(listenersErr, censusErr error) error {
	const remedy = "if this lasts, load the modules inet_diag, tcp_diag and for UDP udp_diag, and check that the agent may use netlink " +
		"and has memory and file descriptors to spare"
	switch {
	case censusErr != nil:
		return fmt.Errorf("this node's connections can't be counted, so `xdplb drain --wait` keeps waiting, "+
			"and new clients are not told if the node dies: %w: %s", censusErr, remedy)
	case listenersErr != nil:
		return fmt.Errorf("this node's listeners can't be listed, so only the checks notice a backend that stops or starts: %w: %s", listenersErr, remedy)
	default:
		return nil
	}
}

// listenersLast is nothing while a backend is missing or new: no check may tell when it starts to listen.
func (m *Monitor) listenersLast() time.Duration {
	for _, backends := range []map[netip.AddrPort]plan.Backend{m.last.Backends, m.last.UDPBackends} {
		for _, backend := range backends {
			if !backend.Unlisted && (!backend.Healthy || !backend.Listener.IsValid() && !backend.Redirected) {
				return 0
			}
		}
	}
	return listenerInterval
}

// A survey is one look at all backends.
type survey struct {
	verdicts map[health.Subject]health.Status
	// subjects and checkAt are what it leaves for the next.
	subjects map[health.Subject]struct{}
	checkAt  map[table.ServiceID]netip.Addr
}

// ask returns a subject's verdict, if it has one yet, and keeps it checked.
func (s survey) ask(subject health.Subject) (verdict health.Status, checked bool) {
	s.subjects[subject] = struct{}{}
	verdict, checked = s.verdicts[subject]
	return verdict, checked
}

func (m *Monitor) describe(targets Targets, verdicts map[health.Subject]health.Status) Snapshot {
	snapshot := Snapshot{Backends: map[netip.AddrPort]plan.Backend{}, UDPBackends: map[netip.AddrPort]plan.Backend{}}
	look := survey{verdicts, map[health.Subject]struct{}{}, map[table.ServiceID]netip.Addr{}}

	for _, vip := range targets.VIPs {
		own, attached := targets.Addresses[vip.Address]
		if !attached {
			continue
		}
		for _, service := range vip.Services {
			id, backends := service.PortID().On(vip.Address), snapshot.Backends
			key := id.AddrPort()
			if id.IsUDP() {
				backends = snapshot.UDPBackends
			} else if targets.Unlisted[key] {
				backends[key] = plan.Backend{Checked: true, Unlisted: true}
				continue
			}
			var unauthorized bool
			if backends[key], unauthorized = m.describeOne(look, service, vip.Address, own); unauthorized {
				snapshot.Unauthorized = append(snapshot.Unauthorized, key)
			}
		}
	}
	m.checkAt = look.checkAt
	m.checks.Watch(look.subjects)
	return snapshot
}

func (m *Monitor) describeOne(look survey, service config.Service, vip, own netip.Addr) (_ plan.Backend, unauthorized bool) {
	id, listeners := service.PortID().On(vip), m.listeners
	if id.IsUDP() {
		listeners = m.udpListeners
	}
	look.checkAt[id] = checkAddress(m.listeners[service.Check.Port], vip, own, m.checkAt[id])
	verdict, checked := look.ask(health.Subject{Check: service.Check, Target: netip.AddrPortFrom(look.checkAt[id], service.Check.Port)})

	backend := plan.Backend{Listener: listenerFor(listeners[service.TargetPort], vip, own), Checked: checked, Healthy: verdict.Healthy, Reason: verdict.Reason}
	if !backend.Listener.IsValid() && mayBeRedirected(service, vip, own) {
		backend.Redirected = true
		for _, probe := range redirectionProbes(service, vip, own) {
			answer, answered := look.ask(probe)
			backend.Redirected, backend.Checked = backend.Redirected && answer.Healthy, backend.Checked && answered
		}
	}
	return backend, verdict.Unauthorized
}

// mayBeRedirected reports whether a backend without a listener could be served. Netfilter may translate
// the service's own port, and the dataplane would then disown what it can't find in conntrack.
func mayBeRedirected(service config.Service, vip, own netip.Addr) bool {
	samePort := service.TargetPort == service.Port
	if service.Protocol == table.UDP {
		// No relay would lead it to another port. A datagram that is dropped is not refused either, hence the check.
		return own.Is4() == vip.Is4() && samePort && service.Check.Type != config.CheckNone
	}
	return own.Is4() == vip.Is4() && (loader.AsksConntrack() || !samePort)
}

// redirectionProbes asks whether a port without a listener takes connections all the same. The service's
// own check can't tell: it may ask another port or nothing, and its verdict may be older than the
// listener's death. The path, which a TCP check ignores, keeps the two subjects apart.
func redirectionProbes(service config.Service, vip, own netip.Addr) []health.Subject {
	if service.Protocol == table.UDP { // Clients outside come to the first, and those on the nodes to the second.
		return []health.Subject{health.LocalUDPPort(netip.AddrPortFrom(vip, service.Port)), health.LocalUDPPort(netip.AddrPortFrom(own, service.Port))}
	}
	check := config.Check{Type: config.CheckTCP, Path: "redirection", Port: service.TargetPort, Interval: service.Check.Interval, Timeout: service.Check.Timeout}
	return []health.Subject{{Check: check, Target: netip.AddrPortFrom(own, service.TargetPort)}}
}

// listenerFor picks the address of the listener that should get a VIP's connections. One on loopback
// is never picked: it was put there to be out of the network's reach.
func listenerFor(listening []netip.Addr, vip, own netip.Addr) (best netip.Addr) {
	for _, address := range listening {
		switch {
		case address.Is4() != vip.Is4():
		case address.IsUnspecified():
			return address
		case address == own, address.IsGlobalUnicast() && best != own && (!best.IsValid() || address.Less(best)):
			best = address
		}
	}
	return best
}

// checkAddress picks where to send a check. It is never the VIP, which the connect hook may steer away.
func checkAddress(listening []netip.Addr, vip, own, previous netip.Addr) netip.Addr {
	listening = slices.DeleteFunc(slices.Clone(listening), func(address netip.Addr) bool { return address == vip })
	switch bound := listenerFor(listening, vip, own); {
	case bound.IsUnspecified():
		return own
	case bound.IsValid():
		return bound
	}
	if i := slices.IndexFunc(listening, netip.Addr.IsLoopback); i >= 0 {
		return listening[i]
	}
	if len(listening) == 0 && previous.IsValid() {
		return previous
	}
	return own
}
