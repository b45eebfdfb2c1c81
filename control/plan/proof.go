package plan

import (
	"net/netip"
	"slices"
	"time"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/loader/table"
)

// RKE2 opens its supervisor's port before it has joined its cluster, and starts the apiserver only after.
const rke2SupervisorPort, rke2APIServerPort = 9345, 6443

// joiningTime is how long a backend that has never been Ready is suspected of being about to join its cluster.
// After that its check is more likely at fault, and it gets its share when the service fails open.
const joiningTime = 2 * time.Minute

// mayBeJoining notes whether a backend listens, and reports whether it is both unproven and new.
func (v *vipState) mayBeJoining(now time.Time, port uint16, listens bool) bool {
	if _, known := v.listeningSince[port]; !known || !listens {
		v.listeningSince[port] = now
	}
	return !v.proven[port] && now.Sub(v.listeningSince[port]) < joiningTime
}

// noteProofs records which of this node's backends have passed their checks.
func (v *vipState) noteProofs(seen Observations) {
	backendOf := func(service config.Service) Backend {
		return seen.Backends[netip.AddrPortFrom(v.config.Address, service.Port)]
	}
	for _, service := range v.config.Services {
		backend := backendOf(service)
		before := v.proven[service.Port]
		apiserver, supervises := v.supervisedBy(service)
		switch {
		case !supervises || backendOf(apiserver).Unlisted:
			v.proven[service.Port] = v.proven[service.Port] || backend.Healthy
		case backend.Checked && !backend.Listener.IsValid() && !backend.Redirected:
			v.proven[service.Port] = false // The next one may be joining anew.
		case backend.Healthy && backendOf(apiserver).Healthy:
			v.proven[service.Port] = true
		}
		v.changed = v.changed || v.proven[service.Port] != before
	}
}

// supervisedBy returns the apiserver's service, if this one is RKE2's supervisor with a check that any
// listener passes. Only the apiserver's check then tells that the server has joined.
func (v *vipState) supervisedBy(service config.Service) (apiserver config.Service, found bool) {
	if service.TargetPort != rke2SupervisorPort || service.Check.Type != config.CheckTCP {
		return apiserver, false
	}
	i := slices.IndexFunc(v.config.Services, func(s config.Service) bool { return s.TargetPort == rke2APIServerPort })
	if i < 0 {
		return apiserver, false
	}
	return v.config.Services[i], true
}

// wasProven reports whether an earlier agent's table shows that this node's backend had been Ready. One
// that never was is no fallback beside a Ready backend, and sends its own clients to any other listener.
func wasProven(service table.Service, self table.MemberID) bool {
	var own, others table.Roles
	for _, backend := range service.Backends {
		if backend.Member == self {
			own = backend.Roles
		} else if backend.Roles&table.Live != 0 {
			others |= backend.Roles
		}
	}
	keptItsClients := others&table.Fallback != 0 && len(service.Peers) == 0
	return service.Accepting || own&table.Fallback != 0 && (others&table.Ready != 0 || keptItsClients)
}
