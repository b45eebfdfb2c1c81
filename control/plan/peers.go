package plan

import (
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/xdplb/xdplb/loader/table"
)

// peers are the other members of one VIP, ordered by ID, judged by their echoes.
type peers struct {
	all     []*peer
	edition uint64 // of the roster that they come from
	// clashes has the addresses and MACs at which two live members were seen at once, and when they last were.
	clashes map[string]time.Time
}

func (ps *peers) any(is func(*peer) bool) bool { return slices.ContainsFunc(ps.all, is) }

func (ps *peers) find(instance table.Instance) *peer {
	if i := slices.IndexFunc(ps.all, func(p *peer) bool { return p.record.report.Instance == instance }); i >= 0 {
		return ps.all[i]
	}
	return nil
}

func (ps *peers) includes(address netip.Addr) bool {
	return ps.any(func(p *peer) bool { return p.isAt(address) })
}

// serves reports whether a live member has a backend for the port that listens.
func (ps *peers) serves(port table.PortID) bool {
	return ps.any(func(p *peer) bool {
		service, _ := p.vip.service(port)
		return p.isLive() && service.Status.listens()
	})
}

// meet brings the peers into line with the roster.
func (ps *peers) meet(r *roster, vip netip.Addr, self table.Instance) {
	if ps.edition == r.edition {
		return
	}
	known := ps.all
	ps.all, ps.edition = make([]*peer, 0, len(r.records)), r.edition
	for _, record := range r.records {
		report := record.report.vip(vip)
		if report == nil {
			continue
		}
		p := &peer{record: record, vip: report}
		if i := slices.IndexFunc(known, func(p *peer) bool { return p.record == record }); i >= 0 {
			p = known[i]
		}
		if p.vip.Address != report.Address || p.vip.MAC != report.MAC {
			p.probed = false // The echo that is under way went to where it no longer is.
		}
		if p.vip != report && p.reach != reachGone {
			p.silence.interrupt() // It has made a new report.
		}
		p.vip, p.hearsUs = report, slices.Contains(report.Hears, self)
		p.hearsUnknown = slices.ContainsFunc(report.Hears, func(i table.Instance) bool { return i != self && r.byInstance[i] == nil })
		ps.all = append(ps.all, p)
	}
}

// countRound takes in a round's echoes. One that is missed for want of carrier counts against nobody.
func (ps *peers) countRound(at *moment, from Segment, t timers) {
	for _, p := range ps.all {
		echo, answered := at.Echoes[p.echoEndpoint(from)]
		switch {
		case !p.probed:
			p.probed = true
		case answered && echo.Instance == p.record.report.Instance:
			if p.superseded { // So it had not rebooted: two machines take turns to answer there.
				ps.noteClash(at.now, p.vip.Address.String())
			}
			p.hear(echo, t)
			p.record.hear(at.now, echo)
		case answered:
			p.superseded, p.answered = true, false
		case at.Early && (!at.hurried || !p.holdsWithAgent()):
			// Its answer may be on its way.
		case from.Carrier:
			p.misses++
		case !p.missedTooMany():
			p.misses = 0
		}
	}
}

// findLive gives the peers that answer their verdicts. They come first, since they are the witnesses for the rest.
func (ps *peers) findLive(now time.Time) {
	for _, p := range ps.all {
		p.current, p.behind = false, p.record.behindFor(now, 0)
		if p.answered && !p.missedTooMany() {
			p.reach, p.current = reachLive, p.record.hasAgent(now)
		} else if p.reach == reachLive {
			p.reach = reachSuspect
		}
	}
}

// judgeSilent weighs the evidence against those that have missed an echo.
func (ps *peers) judgeSilent(h hearing) {
	// A report that has yet to arrive might vouch for one, which is enough to put its death off.
	awaitsWord := ps.any(func(p *peer) bool { return p.current && p.behind })
	for _, p := range ps.all {
		p.shadowed, p.showsLife = false, false
		if p.misses > 0 && p.reach != reachGone {
			p.silence.count(h, p.vip.Address, h.witnesses(p.paths.routed()))
		}
		switch {
		case p.reach == reachLive:
		case p.superseded:
			p.reach = reachGone
		case ps.any(func(witness *peer) bool { return witness.vouchesFor(p) }):
			p.reach = reachSuspect
			p.silence.interrupt()
		case p.silence.isFatal(h) && !awaitsWord:
			p.reach = reachGone
		}
		p.showsLife = p.isSuspect() && h.answers(p.vip.Address)
	}
	ps.markShadowed()
	if h.at.Round {
		ps.findClashes(h.at.now)
	}
}

// roundsToJudge is how long it takes to find out about all of them.
func (ps *peers) roundsToJudge() rounds {
	var lag rounds
	for _, p := range ps.all {
		lag = max(lag, p.lag)
	}
	return roundsToJudge + lag
}

// markShadowed leaves one instance for each ID: the most alive. Instances of an ID are adjacent.
func (ps *peers) markShadowed() {
	vitality := [...]int{reachGone: 0, reachSuspect: 1, reachLive: 2}
	var best *peer
	for _, p := range ps.all {
		switch {
		case best == nil || p.id() != best.id():
			best = p
		case vitality[p.reach] > vitality[best.reach]:
			best.shadowed, best = true, p
		default:
			p.shadowed = true
		}
	}
}

func (ps *peers) findClashes(now time.Time) {
	// Much of the time only one of two members with the same MAC is heard.
	maps.DeleteFunc(ps.clashes, func(_ string, seen time.Time) bool { return now.Sub(seen) >= stableFor })
	// One that has missed an echo may have just passed its address or MAC to the other.
	present := func(p *peer) bool { return p.reach == reachLive && p.misses == 0 }
	for i, a := range ps.all {
		for _, b := range ps.all[:i] {
			if !present(a) || !present(b) {
				continue
			}
			if a.vip.Address == b.vip.Address {
				ps.noteClash(now, a.vip.Address.String())
			}
			if a.vip.MAC == b.vip.MAC && a.isNeighbour() && b.isNeighbour() {
				ps.noteClash(now, a.vip.MAC.String())
			}
		}
	}
}

func (ps *peers) noteClash(now time.Time, shared string) {
	if ps.clashes == nil {
		ps.clashes = map[string]time.Time{}
	}
	ps.clashes[shared] = now
}

// known reports whether a new agent has found out who is there, and what each has said. It knows no round trips
// yet, so the caller says whether it has waited long enough for the first answers.
func (ps *peers) known(waited bool) bool {
	return !ps.any(func(p *peer) bool {
		if p.reach == reachLive {
			return p.record.agentAnswers && p.behind
		}
		return !waited
	})
}

// heard returns the active members that answer.
func (ps *peers) heard() (instances []table.Instance) {
	for _, p := range ps.all {
		if p.reach == reachLive && p.vip.Active {
			instances = append(instances, p.record.report.Instance)
		}
	}
	return instances
}

// headcount counts this node among those that it hears.
func (ps *peers) headcount() (heard, silent int) {
	heard = 1
	for _, p := range ps.all {
		switch {
		case p.reach == reachLive:
			heard++
		case !p.shadowed:
			silent++
		}
	}
	return heard, silent
}

// mayBeCutOff reports whether this node is as likely to be the absent one as those that it does not hear.
func (ps *peers) mayBeCutOff() bool {
	heard, silent := ps.headcount()
	return heard <= max(silent, 1)
}

func (ps *peers) machines() []machine {
	machines := make([]machine, 0, len(ps.all))
	for _, p := range ps.all {
		if !p.shadowed {
			machines = append(machines, machine{station: p.station(), verdict: p.verdict, route: p.paths.route, report: p.record.report, vip: p.vip})
		}
	}
	return machines
}
