package chaos

import (
	"slices"
	"time"

	"github.com/xdplb/xdplb/control/config"
)

// excuseBreak covers the reset of a connection whose masters live. unsure is the time since it was last seen to work.
func (c checker) excuseBreak(masters group, opened time.Time, unsure period) excuse {
	end := unsure.reachingBack(slack)
	for _, master := range masters.members() {
		if c.client == onWorker && c.workerTookForDead(master, end) {
			return excuseOwnerGone
		}
		for _, judge := range (c.agents &^ only(master)).members() {
			if c.tookForDead(judge, master, end) {
				return excuseOwnerGone
			}
		}
	}
	rivalries := slices.Concat(c.rivalries(), c.prolongedRivalries())
	contested := unsure.reachingBack(healingTime + slack)
	switch {
	case c.forwarding == config.ForwardingNone && masters != c.everyone() && c.entered(end) == masters:
		return unexcused // Its master had the VIP throughout.
	case c.forwarding == config.ForwardingNone && len(c.causing(obstructed, drain, unreadyBackend).among(masters).during(end)) > 0:
		return excuseVIPLeft
	case c.throughHolder() && len(rivalries.during(around(opened, healingTime, 0))) > 0 && len(rivalries.during(contested)) > 0:
		return excuseTwoHolders
	case c.throughHolder() && slices.ContainsFunc(slices.Concat(rivalries, c.of(delayedControl)).during(contested), c.caughtAnAgentAway):
		return excuseUnfairContest
	case c.throughHolder() && slices.ContainsFunc(c.causing(unattended).during(end), c.couldNotReclaim):
		return excuseUnfairContest
	case c.unintroduced(period{opened, unsure.to}):
		return excuseUnintroduced
	default:
		return unexcused
	}
}

// rivalries are the faults that can make a second holder.
func (c checker) rivalries() history {
	return slices.Concat(c.of(cablePull, frozenMachine).among(c.agents), c.causing(parted|lossy))
}

// prolongedRivalries are the losses of reports that kept two holders from settling it.
func (c checker) prolongedRivalries() history {
	rivalries := c.rivalries()
	return c.of(lostGossip).where(func(i incident) bool { return len(rivalries.endingIn(i.span())) > 0 })
}

// showsBy returns a test of whether a death may have been answered with resets by then. A silence is not, at first.
func (c checker) showsBy(t time.Time) func(incident) bool {
	return func(death incident) bool {
		return death.kind == killedBackend || c.throughHolder() || t.After(earlier(death.onset.from.Add(goneAfter-failoverTime), death.repair.from))
	}
}

// caughtAnAgentAway reports whether another fault kept some member from making its case between two holders.
func (c checker) caughtAnAgentAway(rivalry incident) bool {
	c.history = c.causing(unattended, powerCut)
	return slices.ContainsFunc(c.agents.members(), func(m member) bool { return slices.ContainsFunc(c.absences(m), rivalry.span().overlaps) })
}

// couldNotReclaim reports whether an agent was changing its attach mode after a contest, and so left without announcing.
func (c checker) couldNotReclaim(absence incident) bool {
	return slices.ContainsFunc(c.of(reload).at(absence.victim).startingIn(around(absence.onset.from, longestFault, 0)), func(change incident) bool {
		return len(c.rivalries().endingIn(period{change.onset.from, absence.onset.from})) > 0
	})
}

// unintroduced reports whether, in the period, a member had booted and found no other agent to meet.
func (c checker) unintroduced(p period) bool {
	const longest = 3 * longestFault
	c.history = c.causing(absent | unreported | parted | lossy).during(period{p.from.Add(-2 * longest), p.to.Add(longest)})
	return slices.ContainsFunc(c.of(powerCut).among(c.agents).endingIn(p.reachingBack(longest)), func(cut incident) bool {
		met := c.firstAble(c.agents&^only(cut.victim), cut.repair.to)
		for _, apart := range slices.Concat(c.of(lostGossip).at(cut.victim), c.of(partition, switchPause)).stretches(0) {
			if apart.overlaps(around(met, 0, 0)) {
				met = apart.to.Add(returnTime)
			}
		}
		return met.After(cut.repair.to) && p.overlaps(period{cut.repair.to, met})
	})
}

// workerTookForDead goes by the worker's own hearing, which a master's routes affect too.
func (c checker) workerTookForDead(master member, then period) bool {
	return slices.ContainsFunc(c.causing(silent, badRoute).at(master).stretches(failoverTime), func(silence period) bool {
		return silence.length() >= goneAfter-failoverTime && then.overlaps(period{silence.from.Add(goneAfter - failoverTime), silence.to})
	})
}

// tookForDead reports whether the judge, on a network that worked, may have missed the master for goneAfter by then.
func (c checker) tookForDead(judge, master member, then period) bool {
	deaf := slices.Concat(c.causing(silent).at(judge), c.of(switchPause)).where(func(i incident) bool { return i.length >= slack })
	unheard := c.separating(judge, master).where(func(i incident) bool { return i.kind == partition || i.victim == master })
	for _, silence := range unheard.stretches(failoverTime) {
		verdict := silence.from.Add(goneAfter - failoverTime)
		for _, deafness := range deaf.stretches(0) {
			if deafness.overlaps(period{silence.from, verdict.Add(-slack)}) {
				verdict = deafness.to.Add(goneAfter - failoverTime - slack)
			}
		}
		gone := period{verdict, silence.to}
		// The verdict stands until the two can hear each other again.
		for _, pause := range c.of(switchPause).during(around(silence.to, 0, failoverTime)) {
			gone.to = later(gone.to, pause.repair.to)
		}
		if verdict.Before(silence.to) && then.overlaps(gone) && !c.vouchedFor(master, judge, then) {
			return true
		}
	}
	return false
}

// vouchedFor reports whether some member could tell the judge all through the period that it hears the owner.
func (c checker) vouchedFor(owner, judge member, p period) bool {
	c.history = c.during(p.reachingBack(slack))
	hindered := c.causing(unattended | misheard | unreported).victims()
	if len(c.of(steadyLoss)) > 0 {
		return false
	}
	return !hindered.has(judge) && !hindered.has(owner) &&
		slices.ContainsFunc((c.agents&^hindered&^only(owner)&^only(judge)).members(), func(witness member) bool {
			return len(c.separating(witness, owner))+len(c.separating(witness, judge)) == 0
		})
}

// excuseRefusal looks for a member that could reach no listener.
func (c checker) excuseRefusal(at time.Time) excuse {
	lately := around(at, slowestCheck+slack, 0)
	// A holder that keeps the VIP without an agent checks nothing.
	unchecked := c.throughHolder() && len(c.causing(unattended).during(lately)) > 0
	// A check over the network can be refused only if it gets there.
	hindered := (c.translates() || c.client == onWorker) && len(c.causing(lossy).during(around(at, checkTimeout+slowestCheck, 0))) > 0
	for _, kill := range c.of(killedBackend).during(around(at, slack, 0)) {
		if unchecked || hindered || c.throughHolder() && kill.onset.overlaps(lately) {
			return excuseUnchecked
		}
	}
	// Its kernel is back before its server, and before a check has missed either.
	if c.agentless() && len(c.of(powerCut).among(c.backends).endingIn(around(at, *lateness, 0))) > 0 {
		return excuseUnchecked
	}
	// It has never seen a backend answer.
	if c.agentless() && c.unintroduced(around(at, 0, 0)) {
		return excuseUnintroduced
	}
	// One that has booted waits for a silent member to acknowledge it.
	joining := c.of(powerCut).during(around(at, joinTime+slack, 0)).victims()
	// After a pause of the switches, members take a moment to find each other.
	paused := len(c.of(switchPause).during(around(at, failoverTime+*lateness, 0))) > 0
	c.history = c.during(around(at, slack, 0))
	// The listener may close between the dataplane's look and the stack's.
	if len(c.of(killedBackend).startingIn(around(at, 10*time.Millisecond, 0))) > 0 {
		return excuseOwnerDied
	}
	listening := c.backends &^ c.of(killedBackend).victims() &^ joining
	for _, holder := range (c.agents &^ listening &^ c.of(cablePull).victims()).members() {
		if paused || !slices.ContainsFunc(listening.members(), func(m member) bool { return len(c.separating(holder, m)) == 0 }) {
			return excuseNobody
		}
	}
	return unexcused
}
