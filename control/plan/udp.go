package plan

import (
	"slices"
	"time"

	"github.com/xdplb/xdplb/loader/table"
)

// Nothing in a datagram says whether its flow is new. While every flow is where the hash would put a new one, a
// datagram goes straight there. Otherwise the service seeks: its datagrams are first offered to the backends that may
// have their flows. docs/udp.md has the rules for operators.

// seekingTime lets each flow from before a change send again or end, and its backend then report it as displaced.
const seekingTime = table.UDPFlowLifetime + 2*stableFor

// UDPFlows counts those that this node's backend for one service has had more than one datagram of.
type UDPFlows struct {
	Open int
	// Displaced counts those that the hash alone would no longer bring here.
	Displaced int
}

// A spread is where a UDP service's new flows go, and since when.
type spread struct {
	takers []table.Weighted
	since  time.Time
}

// spreads has that of each UDP service of one VIP. A new agent takes each for changed.
type spreads map[uint16]spread

// follow brings them up to date, and returns the ports of the services that must seek.
func (s *spreads) follow(now time.Time, p picture) (seeking []uint16) {
	var next spreads
	services := p.services()
	divided := slices.ContainsFunc(services, func(s ServiceReport) bool { return s.Protocol == table.UDP }) && areDivided(p.members)
	for _, service := range services {
		if service.Protocol != table.UDP {
			continue
		}
		backends := p.backends(service.PortID())
		current := spread{takersAmong(rows(backends)), now}
		if last, known := (*s)[service.Port]; known && slices.Equal(last.takers, current.takers) {
			current = last
		}
		if next == nil {
			next = spreads{}
		}
		next[service.Port] = current
		if divided || now.Sub(current.since) < seekingTime || slices.ContainsFunc(backends, backend.mayHaveDisplacedFlows) {
			seeking = append(seeking, service.Port)
		}
	}
	*s = next
	return seeking
}

// mayHaveDisplacedFlows is true too of one whose agent can't say.
func (b backend) mayHaveDisplacedFlows() bool { return b.listens() && (b.Displaced || !b.current) }

// areDivided reports whether some member does not hear another. It can't tell which of its flows that one has displaced.
func areDivided(members []machine) bool {
	for _, m := range members {
		isUnheard := func(other machine) bool {
			return other.reach == reachLive && other.vip.Active && other.member != m.member && !slices.Contains(m.vip.Hears, other.member.Instance)
		}
		if m.current && m.vip.Active && slices.ContainsFunc(members, isUnheard) {
			return true
		}
	}
	return false
}

func takersAmong(placed []table.Backend) (takers []table.Weighted) {
	role := takersRole(placed)
	for _, entry := range placed {
		if entry.Roles&role != 0 {
			takers = append(takers, table.Weighted{Member: entry.Member, Weight: entry.Weight})
		}
	}
	return takers
}

// takersRole is that of the backends that get new flows. The service fails open, as for TCP.
func takersRole(placed []table.Backend) table.Roles {
	if slices.ContainsFunc(placed, func(entry table.Backend) bool { return entry.Roles&table.Ready != 0 }) {
		return table.Ready
	}
	return table.Fallback
}

// addUDPRoles gives the placed backends the roles that datagrams go by.
func addUDPRoles(placed []table.Backend, backends []backend, seeking bool) {
	role := takersRole(placed)
	for i, entry := range placed {
		b := backends[slices.IndexFunc(backends, func(b backend) bool { return b.member.ID == entry.Member })]
		if entry.Roles&role != 0 {
			placed[i].Roles |= table.Taker
		}
		// No reset would tell a UDP client to leave a backend that fails it, so its flows move while there is a better one.
		failing := b.Cause == CauseCheckFailed || b.Cause == CauseUnreachable
		mayListen := b.listens() || b.behind // Its missing report may say that it does.
		if seeking && entry.Roles&table.Live != 0 && mayListen && (!failing || role != table.Ready) {
			placed[i].Roles |= table.Sought
		}
	}
}
