package plan

import (
	"net/netip"

	"github.com/xdplb/xdplb/loader/table"
)

// A rank orders a service's backends for new connections, which go to the best rank that there is. So a
// service fails open: a backend that is not Ready is still better than a refusal.
type rank int

const (
	rankReady     rank = iota
	rankListening      // its check fails, or nobody keeps its status current
	rankDrained        // it works, and an operator wants it spared
	rankDoubted        // its check passes, and the masters do not vouch for it
	rankJoining        // it may be listening before it has joined its cluster
	rankRefusing       // it does not listen, or has not been checked
	rankSilent
)

func (b backend) rank() rank {
	switch {
	case b.ready():
		return rankReady
	case b.listens():
		return b.rankIfListening()
	case b.reach == reachLive, b.Cause == CauseUnchecked && !b.isMember():
		return rankRefusing
	default:
		return rankSilent
	}
}

func (b backend) rankIfListening() rank {
	switch {
	case b.MayBeJoining:
		return rankJoining
	case b.drained():
		return rankDrained
	case b.spared == "":
		return rankListening
	case b.Cause == CauseCheckFailed:
		return rankJoining // Among doubted ones, the checks still decide.
	default:
		return rankDoubted
	}
}

// bestRank returns the best among the eligible backends.
func bestRank(backends []backend, eligible func(backend) bool) rank {
	best := rankSilent
	for _, b := range backends {
		if eligible(b) {
			best = min(best, b.rank())
		}
	}
	return best
}

// rows places the backends for traffic that the dataplane forwards.
func rows(backends []backend) (placed []table.Backend) {
	// A SYN's second pass goes down to this rank. A Ready backend can crash before its check notices.
	fallback := max(bestRank(backends, backend.takesSYNs), rankListening)

	for _, b := range backends {
		// A member whose latest report is missing may have started to serve.
		if !b.takesPart() || b.Status == StatusIdle && !b.behind {
			continue
		}
		if entry := b.way.place(b, b.roles(fallback)); entry.Roles != 0 {
			entry.Weight = b.weight()
			placed = append(placed, entry)
		}
	}
	return placed
}

func (b backend) roles(fallback rank) table.Roles {
	roles := table.MayOwn
	// A Suspect member could swallow a SYN that a live one would take. Without such a one there is nothing to lose.
	if fallback == rankSilent && b.Status.listens() {
		roles |= table.Fallback
	}
	// One that may still be passive comes last, since it would swallow a try rather than send it back.
	if b.reach != reachLive || b.passive() {
		return roles
	}
	roles |= table.Live
	// One that has only connections left may listen again at any moment.
	wanted := b.Status != StatusIdle && !b.Retired && b.Cause != CauseUnlisted
	if wanted && b.rankIfListening() <= fallback {
		roles |= table.Fallback
	}
	if b.ready() {
		roles |= table.Ready
	}
	return roles
}

// dialled returns where this node's own clients go while its own backend is not Ready: to the best of the
// others, if those are worth leaving for. The host's stack dials them, so their paths do not matter.
func dialled(backends []backend, ownIsProven bool) (targets []netip.AddrPort) {
	isOther := func(b backend) bool { return !b.self && b.takesPart() && b.Target.IsValid() }
	best := bestRank(backends, isOther)
	if best > worthLeavingFor(backends, ownIsProven) {
		return nil
	}
	for _, b := range backends {
		if isOther(b) && b.rank() == best {
			targets = append(targets, b.Target)
		}
	}
	return targets
}

// worthLeavingFor returns the worst rank that this node's own clients should be sent to.
func worthLeavingFor(backends []backend, ownIsProven bool) rank {
	if len(backends) == 0 || !backends[0].self {
		return rankRefusing // One that only refuses is still better than the VIP, where nothing may answer at all.
	}
	// A backend that has never been Ready may be joining its cluster, and must not be sent to itself.
	own := backends[0]
	switch {
	case own.Status == StatusListening && ownIsProven:
		return rankReady
	case own.Status == StatusListening && !own.MayBeJoining:
		return rankDrained
	default:
		return rankJoining
	}
}

// dialledAtHolder replaces dialled where nothing is forwarded: this node's own clients go where all others do.
func dialledAtHolder(members []machine, port table.PortID) []netip.AddrPort {
	holder, held := holderOf(members)
	if !held || holder.self {
		return nil
	}
	if service, _ := holder.vip.service(port); service.Target.IsValid() {
		return []netip.AddrPort{service.Target}
	}
	return nil
}

// holderOf prefers this node's own claim, then one with an agent behind it.
func holderOf(members []machine) (holder machine, held bool) {
	for _, m := range members {
		claims := m.vip.Claim.Held && m.reach == reachLive
		if claims && (!held || m.current && !holder.current) {
			holder, held = m, true
		}
	}
	return holder, held
}
