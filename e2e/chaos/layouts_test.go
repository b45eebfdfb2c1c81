package chaos

import (
	"cmp"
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
	// trackedSegment has security groups too, so that replies must go back through the holder.
	trackedSegment
	// racks have a member each, behind FRR with BFD.
	racks
)

// A place is where the load runs.
type place int

const (
	outside place = iota
	// onWorker is a node with `role: client`.
	onWorker
	// inPod is on the last member.
	inPod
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
	port   uint16
	udp    bool
	client place
	// released members begin with the last release. If there are any, an upgrade goes to it or comes back from it.
	released group
	// build, if set, takes the place of the binary under test.
	build string
	kinds []kind
	// byNameOnly leaves it out of "all".
	byNameOnly bool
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
	masters("stateful", 3).with(func(l *layout) { l.network, l.byNameOnly = trackedSegment, true }),
	masters("bgp", 3).with(func(l *layout) { l.network = racks }),
	masters("worker", 3).with(func(l *layout) { l.client = onWorker }),
	masters("pod", 3).with(func(l *layout) { l.client = inPod }),
	masters("udp", 3).with(func(l *layout) { l.udp = true }),
	masters("paths", 3).with(func(l *layout) { l.kinds = append(l.kinds, pathChange, pathChange, pathChange) }),
	masters("mixed", 3).with(func(l *layout) { l.released, l.kinds = only(0), append(slices.Clone(memberKinds), upgrade) }),
	masters("nat", 3).with(func(l *layout) { l.forwarding = config.ForwardingNAT }),
	masters("none", 3).with(func(l *layout) { l.forwarding = config.ForwardingNone }),
	masters("agentless", 5).with(func(l *layout) { l.agents, l.backends = first(2), first(5)&^first(2) }),
}

func (l layout) binary() string { return cmp.Or(l.build, binary) }

func (l layout) everyone() group { return l.agents | l.backends }

func (l layout) size() int { return len(l.everyone().members()) }

func (l layout) agentless() bool { return l.agents != l.backends }

func (l layout) translates() bool { return l.forwarding == config.ForwardingNAT || l.agentless() }

// throughHolder reports whether the holder is every connection's master too.
func (l layout) throughHolder() bool { return l.translates() || l.forwarding == config.ForwardingNone }

// clientsHost is the member that the load runs on, if there is one.
func (l layout) clientsHost() group {
	if l.client != inPod {
		return 0
	}
	return only(member(l.size() - 1))
}

// atOnce leaves an agent that no fault has singled out.
func (l layout) atOnce() int {
	if l.network == trackedSegment {
		return 1 // docs/limits.md has what faults together cost there.
	}
	return min(len(l.agents.members())-1, 4)
}

// suffers reports whether a member has what the fault strikes.
func (l layout) suffers(f fault) bool {
	if l.client == inPod && (f.kind == badRoute || l.clientsHost().has(f.victim) && f.strikesClients()) {
		return false // The one would spare the pod, and the others take it along.
	}
	switch f.kind {
	case partition:
		return l.network != trackedSegment // The lab can't tell there which two ports a frame goes between.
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
	case l.client == onWorker:
		return workerFailoverTime
	default:
		return failoverTime
	}
}
