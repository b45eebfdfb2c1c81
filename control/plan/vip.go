package plan

import (
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/loader/table"
)

// retireAfter is the least time that a service stays after the config drops it. Its sockets may not
// all have been counted before that.
const retireAfter = 5 * time.Second

// linkSettlingTime covers the kernel's second between two attempts to find a neighbour. One that
// began without carrier holds up this node's replies until then.
const linkSettlingTime = 1200 * time.Millisecond

// vipState is this node's part in one VIP.
type vipState struct {
	config  config.VIP
	retired map[uint16]retiredService
	// listeners remembers where each backend last listened, so that a restarted one is found at once.
	listeners map[uint16]netip.Addr
	// redirected has the ports whose backends the host's netfilter leads to.
	redirected map[uint16]bool
	// proven has the ports whose backend on this node is known to have passed its check.
	proven map[uint16]bool
	// listeningSince has when each backend was first seen, or last seen not to listen.
	listeningSince map[uint16]time.Time

	attached bool // the VIP's interface exists
	segment  Segment
	own      VIPReport // its slices are reused by the next step
	// linkSettlesAt follows the last step without carrier.
	linkSettlesAt time.Time

	peers         []*peer
	rosterEdition uint64 // that the peers come from
	adoptedRoutes map[table.MemberID]route
	// changed says that the table has to be made anew.
	changed bool

	standing
	election
	vigil
	clashes
	translation
	announcer announcer
}

// A retiredService is gone from the config, but this node may still own connections to it.
type retiredService struct {
	name  string
	since time.Time
}

func newVIPState() *vipState {
	return &vipState{
		retired:        map[uint16]retiredService{},
		listeners:      map[uint16]netip.Addr{},
		redirected:     map[uint16]bool{},
		proven:         map[uint16]bool{},
		listeningSince: map[uint16]time.Time{},
		translation: translation{
			machines: map[uint16][]machine{}, natBackends: map[uint16]bool{}, translated: map[uint16]time.Time{},
		},
	}
}

func (v *vipState) configure(now time.Time, wanted config.VIP) {
	for _, service := range v.config.Services {
		v.retired[service.Port] = retiredService{service.Name, now}
	}
	for _, service := range wanted.Services {
		delete(v.retired, service.Port)
	}
	clear(v.machines)
	v.config, v.changed = wanted, true
}

// adopt carries on from an earlier agent: an incumbent looks for no stranger and needs no introduction.
func (v *vipState) adopt(now time.Time, previous table.VIP, self table.MemberID) {
	v.standing = standing{active: true, activeSince: now, introduced: true}
	v.wasSearching = true
	v.claim = Claim{Held: previous.Holder, StandIn: previous.Holder}
	v.adoptedRoutes = adoptedRoutes(previous)
	for _, service := range previous.Services {
		if service.Translating {
			v.translated[service.Port] = now
		}
		if target := service.Target.Addr(); target != previous.Address && !service.Redirected {
			v.listeners[service.Port] = target
		}
		v.proven[service.Port] = wasProven(service, self)
		served := slices.ContainsFunc(service.Backends, func(b table.Backend) bool { return b.Member == self })
		if _, configured := v.service(service.Port); served && !configured {
			v.retired[service.Port] = retiredService{service.Name, now}
		}
	}
}

func (v *vipState) service(port uint16) (config.Service, bool) {
	for _, service := range v.config.Services {
		if service.Port == port {
			return service, true
		}
	}
	return config.Service{}, false
}

func (v *vipState) failoverOnly() bool { return v.config.Forwarding == config.ForwardingNone }

func (v *vipState) observe(now time.Time, seen Observations) {
	address := v.config.Address
	segment, attached := seen.Segments[address]
	v.changed = v.changed || segment != v.segment || attached != v.attached
	v.segment, v.attached = segment, attached
	if attached && !segment.Carrier {
		v.linkSettlesAt = now.Add(linkSettlingTime)
	}
	rival, challenged := seen.Rivals[address]
	if challenged {
		v.lastAnnouncer = rival.MAC
	}
	// Without its address this node still hears ARP, but would never get the report of a better claim.
	if rival.Yielded || !v.attached || challenged && segment.lingers() {
		v.claim = Claim{}
	}
	if rival.Yielded || attached && !segment.Carrier {
		v.staleRounds = missesToSuspect + 1
	} else if seen.Round && v.staleRounds > 0 {
		v.staleRounds--
	}
	for _, service := range v.config.Services {
		v.observeBackend(service.Port, seen.Backends[netip.AddrPortFrom(address, service.Port)])
	}
	v.noteProofs(seen)
	maps.DeleteFunc(v.retired, func(port uint16, service retiredService) bool {
		return now.Sub(service.since) >= retireAfter && seen.Sockets[netip.AddrPortFrom(address, port)]+seen.Flows[netip.AddrPortFrom(address, port)] == 0
	})
}

func (v *vipState) observeBackend(port uint16, backend Backend) {
	if backend.Listener.IsValid() && backend.Listener != v.listeners[port] {
		v.listeners[port], v.changed = backend.Listener, true
	}
	if backend.Redirected != v.redirected[port] {
		v.redirected[port], v.changed = backend.Redirected, true
	}
	if backend.Redirected {
		delete(v.listeners, port)
	}
}

// boundTo returns the one address that the service's backend listens on, if it does not listen on all.
func (v *vipState) boundTo(port uint16) (netip.Addr, bool) {
	listener := v.listeners[port]
	return listener, listener.IsValid() && !listener.IsUnspecified()
}

// describeSelf fills in this node's report on the VIP, but for its claim.
func (v *vipState) describeSelf(now time.Time, priority config.Priority, seen Observations) {
	// Once a round is enough. When many join at once, each one's report would otherwise cause another from all.
	if seen.Round || !v.own.VIP.IsValid() {
		v.own.Hears = v.own.Hears[:0]
		for _, peer := range v.peers {
			if peer.reach == reachLive && peer.vip.Active {
				v.own.Hears = append(v.own.Hears, peer.record.report.Instance)
			}
		}
	}
	v.own = VIPReport{
		VIP:       v.config.Address,
		Address:   v.segment.Address,
		MAC:       v.segment.Link.MAC,
		Attach:    v.segment.Attach,
		Active:    v.active,
		Candidate: v.introduced && v.config.Announce && priority > 0 && v.segment.Carrier && !v.segment.Remote && !seen.Stopping,
		Hears:     v.own.Hears,
		Services:  v.own.Services[:0],
	}
	answerers := seen.IdleAnswerers[v.config.Address]
	v.own.IdleAnswerers = answerers[:min(len(answerers), maxIdleAnswerers)]
	if !seen.Drained {
		v.own.Fitness = 1
	}
	for _, service := range v.config.Services {
		report := v.describeBackend(now, service, seen)
		v.own.Services = append(v.own.Services, report)
		if v.failoverOnly() && report.Status == StatusReady {
			v.own.Fitness++
		}
	}
	for port, service := range v.retired {
		v.own.Services = append(v.own.Services, ServiceReport{
			Name: service.name, Port: port, Status: StatusOwning, Reason: "no longer in its config", Retired: true,
		})
	}
	slices.SortFunc(v.own.Services[len(v.config.Services):], compareByPort)
}

func (v *vipState) describeBackend(now time.Time, service config.Service, seen Observations) ServiceReport {
	key := netip.AddrPortFrom(v.config.Address, service.Port)
	backend := seen.Backends[key]
	report := ServiceReport{Name: service.Name, Port: service.Port, Status: StatusListening}

	reachableAt, bound := v.boundTo(service.Port)
	if !bound {
		reachableAt = v.segment.Address
	}
	if reachableAt.Is4() == v.config.Address.Is4() && reachableAt != v.config.Address {
		report.Target = netip.AddrPortFrom(reachableAt, service.TargetPort)
	}

	// A holder that serves everything needs only to be healthy: no packet has to find its backend.
	listens := !backend.Unlisted && (backend.Listener.IsValid() || backend.Redirected || v.failoverOnly() && backend.Healthy)
	absence := "not listening"
	if backend.Unlisted {
		absence = reasonUnlisted
	}
	switch {
	case !v.active:
		report.Status, report.Reason = StatusIdle, "passive"
	case !v.introduced:
		report.Status, report.Reason = StatusIdle, "joining"
	case !listens && seen.Sockets[key]+seen.Flows[key] > 0:
		report.Status, report.Reason = StatusOwning, absence
	case !listens:
		report.Status, report.Reason = StatusIdle, absence
	case seen.Drained:
		report.Reason = "drained"
	case !backend.Checked:
		report.Reason = ReasonUnchecked
	case !backend.Healthy:
		report.Reason = backend.Reason
	case !v.proven[service.Port]:
		report.Reason = "its apiserver has not been Ready since it began to listen"
	case now.Before(v.linkSettlesAt) && !v.failoverOnly():
		report.Reason = "its link was just down"
	default:
		report.Status = StatusReady
	}
	joining := v.mayBeJoining(now, service.Port, listens)
	report.MayBeJoining = joining && report.Status != StatusIdle && !backend.Unlisted
	return report
}
