package plan

import (
	"slices"
	"time"

	"github.com/xdplb/xdplb/loader/table"
)

// missesToSuspect is how many echoes in a row a member may leave unanswered.
const missesToSuspect = 3

// A reach is whether a member's kernel can be reached on one VIP's segment.
type reach int

const (
	reachSuspect reach = iota // The zero value: a member not yet heard from is Suspect, not Gone.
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
	pathTests
	route
	sighted sighting // at the last settled step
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

// A verdict is all that the table takes from a member's echoes.
type verdict struct {
	reach reach
	// agent says that it is live and that its report speaks for an agent that is there.
	agent bool
	// behind says that it has said something that this node has not received.
	behind bool
	// shadowed marks an instance that has made way for another with the same ID.
	shadowed bool
}

func (p *peer) id() table.MemberID { return p.record.report.ID }

// meet brings the peers into line with the roster.
func (v *vipState) meet(r *roster, self table.Instance) {
	if v.rosterEdition == r.edition {
		return
	}
	known := v.peers
	v.peers, v.rosterEdition, v.changed = make([]*peer, 0, len(r.records)), r.edition, true
	for _, record := range r.records {
		report := record.report.vip(v.config.Address)
		if report == nil {
			continue
		}
		var p *peer
		if i := slices.IndexFunc(known, func(p *peer) bool { return p.record == record }); i >= 0 {
			p = known[i]
			// The echo that is under way went to where it no longer is.
			if p.vip.Address != report.Address || p.vip.MAC != report.MAC {
				p.probed = false
			}
		} else {
			p = &peer{record: record, route: v.adoptedRoutes[record.report.ID]}
			delete(v.adoptedRoutes, record.report.ID)
		}
		p.vip, p.hearsUs = report, slices.Contains(report.Hears, self)
		p.hearsUnknown = slices.ContainsFunc(report.Hears, func(i table.Instance) bool { return i != self && r.byInstance[i] == nil })
		v.peers = append(v.peers, p)
	}
}

func (v *vipState) countRound(now time.Time, elapsed time.Duration, echoes map[Endpoint]Echo) {
	for _, p := range v.peers {
		echo, answered := echoes[v.echoEndpoint(p)]
		switch {
		case !p.probed:
			p.probed = true
		case answered && echo.Instance == p.record.report.Instance:
			if p.superseded { // So it had not rebooted: two machines take turns to answer there.
				v.noteClash(now, p.vip.Address.String())
			}
			p.contact = contact{probed: true, answered: true, roundTrip: echo.RoundTrip, connections: echo.Connections}
			p.record.hear(now, echo)
		case answered:
			p.superseded, p.answered = true, false
		case v.segment.Carrier:
			p.misses++
			p.silence += elapsed
		case p.misses < missesToSuspect:
			p.misses = 0
		}
	}
}

// judge gives each peer its verdict.
func (v *vipState) judge(now time.Time, goneAfter time.Duration) {
	before := make([]verdict, 0, maxRecords)
	for _, p := range v.peers {
		before = append(before, p.verdict)
		p.verdict = verdict{behind: !p.record.behindSince.IsZero()}
		if p.answered && p.misses < missesToSuspect {
			p.reach, p.agent = reachLive, p.record.hasAgent(now)
		}
	}
	for i, p := range v.peers {
		if p.reach != reachLive && (p.superseded || p.silence >= goneAfter && !v.vouchedFor(p, before[i].reach)) {
			p.reach = reachGone
		}
	}
	markShadowed(v.peers)
	for i, p := range v.peers {
		v.changed = v.changed || p.verdict != before[i]
	}
}

// headcount counts this node among those that it hears.
func (v *vipState) headcount() (heard, silent int) {
	heard = 1
	for _, p := range v.peers {
		switch {
		case p.reach == reachLive:
			heard++
		case !p.shadowed:
			silent++
		}
	}
	return heard, silent
}

// vouchedFor reports whether another member hears a silent one. A report that has yet to arrive
// might say so, which is enough to put a death off but not to undo one.
func (v *vipState) vouchedFor(silent *peer, was reach) bool {
	return slices.ContainsFunc(v.peers, func(p *peer) bool {
		return p.agent && (p.behind && was != reachGone || slices.Contains(p.vip.Hears, silent.record.report.Instance))
	})
}

// markShadowed leaves one instance for each ID: the most alive. Instances of an ID are adjacent.
func markShadowed(peers []*peer) {
	vitality := [...]int{reachGone: 0, reachSuspect: 1, reachLive: 2}
	best := 0
	for i := 1; i < len(peers); i++ {
		switch {
		case peers[i].id() != peers[best].id():
			best = i
		case vitality[peers[i].reach] > vitality[peers[best].reach]:
			peers[best].shadowed, best = true, i
		default:
			peers[i].shadowed = true
		}
	}
}
