package chaos

import (
	"slices"
	"time"

	"github.com/xdplb/xdplb/control/config"
)

// A network is what lies between a layout's hosts.
type network int

const (
	oneSegment network = iota
	// filteredSegment has port security, so that only the tunnel gets through.
	filteredSegment
	// racks have a member each, behind FRR with BFD.
	racks
)

// calmBFD is an interval at which a busy machine does not pass for a dead node.
const calmBFD = 300 * time.Millisecond

// A layout is a way to deploy xdplb, with the faults that it is put through.
type layout struct {
	name string
	// agents run xdplb, and backends serve. A master is both.
	agents, backends group
	network          network
	// forwarding, unless empty, is set on each VIP.
	forwarding config.Forwarding
	// port, unless 0, is the VIPs' port in place of the backends'.
	port uint16
	// worker puts the load on a node with `role: client`.
	worker bool
	kinds  []kind
}

func masters(name string, count int) layout {
	return layout{name: name, agents: first(count), backends: first(count), kinds: slices.Concat(memberKinds, networkKinds)}
}

func (l layout) with(change func(*layout)) layout {
	change(&l)
	return l
}

var segment = masters("segment", 5).with(func(l *layout) { l.kinds = memberKinds })

var layouts = []layout{
	segment,
	masters("pair", 2),
	masters("three", 3),
	masters("twelve", 12),
	masters("port", 3).with(func(l *layout) { l.port = 443 }),
	masters("tunnel", 3).with(func(l *layout) { l.network = filteredSegment }),
	masters("bgp", 3).with(func(l *layout) { l.network = racks }),
	masters("worker", 3).with(func(l *layout) { l.worker = true }),
	masters("nat", 3).with(func(l *layout) { l.forwarding = config.ForwardingNAT }),
	masters("none", 3).with(func(l *layout) { l.forwarding = config.ForwardingNone }),
	masters("agentless", 5).with(func(l *layout) { l.agents, l.backends = first(2), first(5)&^first(2) }),
}

func (l layout) everyone() group { return l.agents | l.backends }

func (l layout) size() int { return len(l.everyone().members()) }

func (l layout) agentless() bool { return l.agents != l.backends }

func (l layout) translates() bool { return l.forwarding == config.ForwardingNAT || l.agentless() }

// throughHolder reports whether the holder is every connection's master too.
func (l layout) throughHolder() bool { return l.translates() || l.forwarding == config.ForwardingNone }

// atOnce leaves an agent that no fault has singled out.
func (l layout) atOnce() int { return min(len(l.agents.members())-1, 4) }

// suffers reports whether a member has what the fault strikes.
func (l layout) suffers(f fault) bool {
	switch f.kind {
	case lostEchoes, delayedControl:
		// The tunnel shares the echoes' port, so there these would strike the connections themselves.
		return l.agents.has(f.victim) && l.network == oneSegment
	case killedAgent, frozenAgent, upgrade, reload, drain, lostGossip:
		return l.agents.has(f.victim)
	case killedBackend, unreadyBackend, firewall, badRoute:
		return l.backends.has(f.victim)
	default:
		return true
	}
}

// failover is how long new connections may go to a member that has fallen silent.
func (l layout) failover() time.Duration {
	switch {
	case l.network == racks:
		return 3*calmBFD + failoverTime
	case l.worker:
		return workerFailoverTime
	default:
		return failoverTime
	}
}
