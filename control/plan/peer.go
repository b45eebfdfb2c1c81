package plan

import (
	"net/netip"
	"slices"
	"time"

	"github.com/xdplb/xdplb/loader/table"
)

// A reach is whether a machine's kernel can be reached.
type reach int

const (
	reachSuspect reach = iota // The zero value: a machine not yet heard from is Suspect, not Gone.
	reachLive
	reachGone
)

// A peer is another member as one VIP sees it.
type peer struct {
	record *record
	vip    *VIPReport
	// What vip.Hears comes to: this node is among them, and so is one that it has no report from.
	hearsUs, hearsUnknown bool

	contact
	verdict
	// shadowed marks an instance that has made way for another with the same ID.
	shadowed bool
	// showsLife says that it is Suspect, and yet its kernel answers other questions than echoes.
	showsLife bool
	paths     pathFinder
	reviewed  sighting // at the last settled step
	// dialledPorts are all at which it has offered a backend at its own address.
	dialledPorts []uint16
}

// A contact is the history of one member's echoes on one VIP's segment.
type contact struct {
	probed    bool // replies from before that were meant for another instance
	answered  bool // ever
	misses    rounds
	silence   silence
	roundTrip time.Duration
	// slowest follows the round trip up at once, and down slowly. lag is the whole rounds in it.
	slowest     time.Duration
	lag         rounds
	connections int
	// superseded says that another instance answers in its place: the machine has rebooted.
	superseded bool
}

func (c *contact) hear(echo Echo, t timers) {
	slowest := min(max(echo.RoundTrip, c.slowest-c.slowest/16), t.goneAfter/2)
	*c = contact{
		probed: true, answered: true, connections: echo.Connections,
		roundTrip: echo.RoundTrip, slowest: slowest, lag: rounds(slowest / t.round),
	}
}

func (c *contact) missedTooMany() bool { return c.misses >= missesToSuspect+c.lag }

// echoesDue is how many to send in this round. Loss must not pass for a death, so a miss is followed by many.
func (c *contact) echoesDue() int {
	if c.misses > 0 && c.misses < missesToSuspect {
		return echoesAfterMiss
	}
	return 1
}

// A verdict is all that the table takes from a machine's echoes or checks.
type verdict struct {
	reach reach
	// current says that it is live, and that what is known of its backends is kept up to date: by its agent,
	// or by this node's own checks.
	current bool
	// behind says that it has said something that this node has not received.
	behind bool
}

func (p *peer) id() table.MemberID { return p.record.report.ID }

func (p *peer) isAt(address netip.Addr) bool {
	return p.reach != reachGone && (p.vip.Address == address || p.id().Addr == address)
}

func (p *peer) isLive() bool         { return p.reach == reachLive }
func (p *peer) isSuspect() bool      { return p.reach == reachSuspect }
func (p *peer) isCandidate() bool    { return p.current && p.vip.Candidate }
func (p *peer) holdsWithAgent() bool { return p.current && p.vip.Claim.Held }
func (p *peer) hasFlows() bool       { return p.reach == reachLive && p.vip.Tied }
func (p *peer) mayNotKnowUs() bool   { return p.isSuspect() || p.current && !p.hearsUs }

// isUnreported reports whether it has an agent whose reports do not arrive.
func (p *peer) isUnreported() bool {
	return p.isLive() && !p.current && p.record.agentAnswers && p.behind
}

// hasJustMissedEchoes reports whether it was current a moment ago, and is Suspect.
func (p *peer) hasJustMissedEchoes(now time.Time) bool {
	return p.isSuspect() && p.record.hasAgent(now) && now.Sub(p.record.agentSeen) < exchangeTime
}

// isNeighbour reports whether its MAC is known to be on this node's segment. One from an adopted table may be a router's.
func (p *peer) isNeighbour() bool { return !p.paths.routed() && p.record.report.Revision > 0 }

// knowsMore reports whether it may know of members that this node does not. However long its reports have failed
// to arrive, that stays so.
func (p *peer) knowsMore() bool {
	return p.current && p.hearsUnknown || p.isLive() && p.record.agentAnswers && p.behind
}

// wouldTranslate reports whether, as the holder, it would reach this node by NAT, and so not its own connections.
func (p *peer) wouldTranslate() bool { return p.vip.Candidate && p.paths.way == nat{} }

// testable reports whether a probe that it leaves unanswered would say something about the path.
func (p *peer) testable() bool { return p.reach == reachLive && p.vip.Active && !p.behind }

// vouchesFor reports whether it hears a member that this node does not. A report that it has since replaced is no evidence.
func (p *peer) vouchesFor(silent *peer) bool {
	return p.current && !p.behind && slices.Contains(p.vip.Hears, silent.record.report.Instance)
}

// fallingSilent reports whether it has missed more than loss explains, and is not yet Gone.
func (p *peer) fallingSilent() bool {
	return p.reach != reachGone && p.misses >= missesToSuspect-1+p.lag
}

func (p *peer) lifeQuery(from Segment) LifeQuery {
	query := LifeQuery{Address: p.vip.Address, Link: from.Link.Index, MAC: p.vip.MAC}
	if targets := p.targets(netip.Addr{}); len(targets) > 0 {
		query.Target = targets[0]
	}
	return query
}

func (p *peer) station() station {
	return station{table.Member{ID: p.id(), Instance: p.record.report.Instance}, p.vip.Address, p.vip.MAC, p.record.report.looksReleased()}
}

// echoEndpoint is where its liveness is probed.
func (p *peer) echoEndpoint(from Segment) Endpoint {
	endpoint := Endpoint{Link: from.Link.Index, Address: p.vip.Address, MAC: p.vip.MAC}
	if p.paths.routed() {
		endpoint.MAC = p.paths.hop
	}
	return endpoint
}
