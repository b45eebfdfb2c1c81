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
	paths    pathFinder
	reviewed sighting // at the last settled step
}

// A contact is the history of one member's echoes on one VIP's segment.
type contact struct {
	probed      bool // replies from before that were meant for another instance
	answered    bool // ever
	misses      int
	silence     time.Duration
	roundTrip   time.Duration
	connections int
	// superseded says that another instance answers in its place: the machine has rebooted.
	superseded bool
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

func (p *peer) isSuspect() bool      { return p.reach == reachSuspect }
func (p *peer) isCandidate() bool    { return p.current && p.vip.Candidate }
func (p *peer) holdsWithAgent() bool { return p.current && p.vip.Claim.Held }
func (p *peer) hasFlows() bool       { return p.reach == reachLive && p.vip.Tied }
func (p *peer) knowsMore() bool      { return p.current && (p.behind || p.hearsUnknown) }
func (p *peer) mayNotKnowUs() bool   { return p.isSuspect() || p.current && !p.hearsUs }

// testable reports whether a probe that it leaves unanswered would say something about the path.
func (p *peer) testable() bool { return p.reach == reachLive && p.vip.Active && !p.behind }

// vouchesFor reports whether it hears a member that this node does not. A report that has yet to arrive
// might say so, which is enough to put a death off but not to undo one.
func (p *peer) vouchesFor(silent *peer, wasGone bool) bool {
	return p.current && (p.behind && !wasGone || slices.Contains(p.vip.Hears, silent.record.report.Instance))
}

func (p *peer) station() station {
	return station{member: table.Member{ID: p.id(), Instance: p.record.report.Instance}, address: p.vip.Address, mac: p.vip.MAC}
}

// echoEndpoint is where its liveness is probed.
func (p *peer) echoEndpoint(from Segment) Endpoint {
	endpoint := Endpoint{Link: from.Link.Index, Address: p.vip.Address, MAC: p.vip.MAC}
	if p.paths.routed() {
		endpoint.MAC = p.paths.hop
	}
	return endpoint
}
