package simulation

import (
	"fmt"
	"slices"
	"time"

	"github.com/xdplb/xdplb/control/config"
)

// An excuse is a reason for which a node could not help ending a viable connection. Each is stated in
// docs/guarantees.md or docs/limits.md, and is judged by what the simulation knows to have happened,
// never by what an agent believes. The owner of a connection under NAT is the node that has its flow.
type excuse string

const (
	noExcuse excuse = ""
	// The node had no echo from the owner, or no answer to its checks, for goneAfter.
	excuseGone excuse = "gone"
	// The node's agent has been dead or stalled since before the owner began to serve.
	excuseFrozen excuse = "frozen"
	// The owner began to serve a moment ago, and neither its report nor its echoes have said so yet.
	excuseJustStarted excuse = "just-started"
	// The service is not in the node's config, and no report that has it has arrived, or the two have only just met.
	excuseNewService excuse = "new-service"
	// The two have never met, and were apart until less than a beacon's time ago.
	excuseApart excuse = "apart"
	// The owner has no agent, and neither has any reachable member that knows of its part in the VIP.
	excuseOrphan excuse = "orphan"
	// The VIP has moved away from a holder that had the connection, and no try leads there.
	excuseMoved excuse = "moved"
	// A filter that stops the tunnel too came between the two, and the path probes have not come back for 10 s, or never have.
	excuseFiltered excuse = "filtered"
	// The node dialled a machine that had rebooted, by a table that still had it as it was before.
	excuseRebooted excuse = "rebooted"
	// Other software has detached the node's programs, and its bare stack got the packet.
	excuseDetached excuse = "detached"
)

var allExcuses = []excuse{
	excuseGone, excuseFrozen, excuseJustStarted, excuseNewService, excuseApart, excuseOrphan, excuseMoved, excuseFiltered,
	excuseRebooted, excuseDetached, excuseOutOfReach, excuseRecovered, excuseReturned, excuseLeft,
}

const (
	// noticeTime is how long it may take to hear of a change by echo, or else to miss the echoes.
	noticeTime = 6 * probeInterval
	// meetingTime is how long it may take two nodes that can talk to find each other.
	meetingTime = 1100 * time.Millisecond
	// filterGrace is how long direct connections outlast a filter.
	filterGrace = 10 * time.Second
)

func (w *world) judge(c *connection, by *machine, why excuse) {
	if !slices.Contains(w.tolerated, why) {
		deed := "ended"
		if c.isUDP() {
			deed = "moved or refused"
		}
		w.fail(fmt.Errorf("%s %s %s (excuse: %q)", by.name, deed, c, why))
		return
	}
	w.excused[why]++
}

func (w *world) excuseForReset(c *connection, by *machine) excuse {
	if !by.kernel.attached {
		if by.kernel.detachedAt == never {
			return noExcuse
		}
		return excuseDetached
	}
	owner, agent, plannedAt := c.anchor(), by.kernel.planned, by.kernel.plannedAt
	news := by.kernel.behindTable()
	heardAt, heard := news.heardAt[owner.instance]
	servingSince, serving := owner.servingSince[c.service()]
	tooEarly := !serving || plannedAt < servingSince+noticeTime
	known, met := agent.met[owner.instance]
	entry, _ := by.kernel.table.VIP(c.vip.address())
	_, listed := entry.ServiceOn(c.port)

	forwarding := by.vipConfig(c.vip).Forwarding
	provenAt := by.kernel.pathProvenAt(news, c.vip, owner)
	filtered := by.filteredAfter(provenAt) || owner.filteredAfter(provenAt)
	noDirectReturn := forwarding == config.ForwardingNAT || fallsBackOnNAT(forwarding) && filtered
	// A stand-in for a holder that has merely paused has to wait for it.
	paused := met && plannedAt-heardAt >= noticeTime
	unreported := !slices.Contains(known.services, c.service()) && (met || plannedAt < agent.startedAt+meetingTime)
	justMet := met && plannedAt < known.since+noticeTime

	switch {
	case forwarding == config.ForwardingNone:
		return excuseMoved
	case met && heard && plannedAt-heardAt >= goneAfter-probeInterval:
		return excuseGone
	case noDirectReturn && !c.forwarded && !paused && owner != by.kernel:
		return excuseMoved
	case fallsBackOnNAT(forwarding) && filtered && met && plannedAt-provenAt >= filterGrace:
		return excuseFiltered
	case tooEarly && w.now-plannedAt > probeInterval:
		return excuseFrozen
	case tooEarly && met:
		return excuseJustStarted
	case !listed && (unreported || justMet):
		return excuseNewService
	case met && unreported && known.revision == 0 && owner.abandoned():
		return excuseOrphan
	case met:
		return noExcuse
	case w.apartSince(by, owner.machine, plannedAt-meetingTime):
		return excuseApart
	case w.unintroduced(owner, by):
		return excuseOrphan
	default:
		return noExcuse
	}
}

func fallsBackOnNAT(forwarding config.Forwarding) bool {
	return forwarding == config.ForwardingAuto || forwarding == config.ForwardingTunnel
}

// excuseForClosing judges an agent that ends a flow, or its own process's connection, as one to a dead backend.
func (p *process) excuseForClosing(c *connection) excuse {
	heardAt, heard := p.kernel.heardAt[c.owner.instance]
	answeredAt, checked := p.answeredAt[c.target]
	silentFor := func(since moment) bool { return p.world.now-since >= goneAfter-probeInterval }
	switch {
	case heard && silentFor(heardAt), checked && silentFor(answeredAt):
		return excuseGone
	case c.mistaken:
		return excuseRebooted
	default:
		return noExcuse
	}
}

// behindTable leaves out what an agent has heard that is still catching up, and so has changed nothing.
func (k *kernel) behindTable() hearsay {
	if k.inherited.heardAt != nil {
		return k.inherited
	}
	return k.hearsay
}

// pathProvenAt returns when both of a node's path probes to another last came back, while the two have shared a VIP.
func (k *kernel) pathProvenAt(news hearsay, v vip, to *kernel) moment {
	at, ever := news.provenAt[path{v, to.instance}]
	if !ever || at < max(k.enteredAt[v], to.enteredAt[v]) {
		return never
	}
	return at
}

func (m *machine) filteredAfter(at moment) bool {
	return m.filter == filterTunnel || m.filteredUntil > at
}

// lossy reports whether so much is lost that every beacon of a search may be.
func (w *world) lossy() bool { return w.loss > 0.2 }

// noteSeparations precedes every repair of the network.
func (w *world) noteSeparations() {
	if w.lossy() {
		w.lossyAt = w.now
	}
	for _, m := range w.machines {
		for _, other := range w.machines {
			if !m.talksWith(other.host) {
				m.apartAt[other] = w.now
			}
		}
	}
}

// noteRejoining counts a healing only if both agents last long enough to see it.
func (w *world) noteRejoining(a, b *machine) {
	healedAt, agents := w.now, [2]*process{a.agent, b.agent}
	w.after(meetingTime, func() {
		if agents == [2]*process{a.agent, b.agent} && !w.apartSince(a, b, healedAt+1) {
			a.rejoinedAt, b.rejoinedAt = healedAt, healedAt
		}
	})
}

func (w *world) apartSince(a, b *machine, since moment) bool {
	at, ever := a.apartAt[b]
	return !a.talksWith(b.host) || ever && at >= since || w.lossy() || w.lossyAt >= since
}

// unintroduced reports whether no agent has had the time to tell a node of an owner.
func (w *world) unintroduced(owner *kernel, to *machine) bool {
	since := to.kernel.plannedAt - meetingTime
	return !slices.ContainsFunc(w.machines, func(m *machine) bool {
		if m == to || !m.member() || w.apartSince(m, to, since) {
			return false
		}
		known, met := m.agent.met[owner.instance]
		ableSince := max(m.agent.startedAt, m.agent.stalledUntil, known.since)
		knowsOwner := m == owner.machine || met && !w.apartSince(m, owner.machine, since-goneAfter)
		return knowsOwner && ableSince <= max(since, to.kernel.planned.startedAt)
	})
}
