package chaos

import (
	"slices"
	"time"

	"github.com/xdplb/xdplb/lab/workload"
)

// The times that the manual names.
const (
	failoverTime = 100 * time.Millisecond
	leaseTime    = time.Second
	goneAfter    = 2 * time.Second
	healingTime  = 2 * time.Second
	resetTime    = 3 * time.Second
	sharingTime  = 250 * time.Millisecond
	auditTime    = 3500 * time.Millisecond
)

// slack is added to each of them, since the agents share a noisy machine.
const slack = 700 * time.Millisecond

// An excuse is a passage of docs/guarantees.md or docs/limits.md that allows a mishap.
type excuse string

const (
	unexcused         excuse = ""
	excuseFailover    excuse = "a member had just fallen silent"
	excuseTwoSuspects excuse = "one member was silent, and another's echoes went astray"
	excusePartition   excuse = "a partition, or its healing"
	excuseOwnerDied   excuse = "its backend died"
	excuseOwnerAway   excuse = "its master was cut off"
	excuseOwnerGone   excuse = "its master was silent for goneAfter"
	excuseReusedPort  excuse = "a master that was Gone had a socket for its port"
	excuseInTime      excuse = "by its deadline"
	excuseTakenTwice  excuse = "two masters had taken its SYN"
	excuseNobody      excuse = "no backend within reach"
	excuseUnshared    excuse = "its master had not shared it"
	excuseDoubt       excuse = "another member was in doubt"
	excuseListLost    excuse = "the members that store its connection list were down too"
)

func (h history) excuseLostSYN(a workload.Attempt) excuse {
	return h.excuseLoss(around(a.Start, 0, slack/2))
}

// excuseRetransmissions covers a wait in which the last few attempts to get through may all have been lost.
func (h history) excuseRetransmissions(wait period) (why excuse) {
	// TCP doubles its timeout, so each attempt comes twice as late as the one before.
	for late := wait.length(); late > workload.StallTime; late /= 2 {
		if why = h.excuseLoss(around(wait.from.Add(late), late/2, 0)); why == unexcused {
			break
		}
	}
	return why
}

// excuseLoss covers packets that were lost at some time in the period.
func (h history) excuseLoss(p period) excuse {
	h = h.during(period{p.from.Add(-longestFault), p.to})
	for _, silenced := range h.of(powerCut, cablePull) {
		others := h.where(func(i incident) bool { return i.victim != silenced.victim })
		outage := period{silenced.onset.from, silenced.onset.to.Add(failoverTime + slack)}
		// The agent that should act may be one that has just died, and is waited for until its lease ends.
		for _, lost := range others.of(killedAgent, frozenAgent, upgrade, reload) {
			leased := period{lost.onset.from, lost.onset.to.Add(leaseTime + slack)}
			if lost.kind == reload { // It is noticed within a second, and may then switch the attach mode.
				leased.to = leased.to.Add(time.Second)
			}
			if leased.overlaps(outage) && leased.to.After(outage.to) {
				outage.to = leased.to
			}
		}
		if outage.overlaps(p) {
			return excuseFailover
		}

		// A member that only seems silent is tried after a Suspect one ahead of it in the row.
		suspect := period{silenced.onset.from, silenced.onset.to.Add(goneAfter + slack)}
		if suspect.overlaps(p) && len(others.of(lostEchoes, delayedControl).during(period{p.from.Add(-slack), p.to})) > 0 {
			return excuseTwoSuspects
		}
	}
	if len(h.of(partition).during(period{p.from.Add(-healingTime), p.to})) > 0 {
		return excusePartition
	}
	return unexcused
}

func (h history) excuseBreak(owner member, life period) excuse {
	if len(h.of(powerCut, killedBackend).at(owner).startingIn(period{life.from.Add(-failoverTime), life.to})) > 0 {
		return excuseOwnerDied
	}
	for _, judge := range (everyone &^ only(owner)).members() {
		for _, silence := range h.separating(judge, owner).stretches(failoverTime) {
			gone := period{silence.from.Add(goneAfter - failoverTime), silence.to}
			if gone.length() > 0 && around(life.to, slack, 0).overlaps(gone) && !h.vouchedFor(owner, judge, around(life.to, slack, 0)) {
				return excuseOwnerGone
			}
		}
	}
	return unexcused
}

// excuseSecondTaker covers the reset of a connection whose first SYN may have been taken by a master
// that could not answer, and that has just come back.
func (h history) excuseSecondTaker(life period) excuse {
	for _, pull := range h.of(cablePull).during(period{life.from.Add(-firstRetransmission - slack), life.to}) {
		if pull.repair.overlaps(around(life.to, auditTime, 0)) {
			return excuseTakenTwice
		}
	}
	return unexcused
}

// vouchedFor reports whether some member could tell the judge all through the period that it hears the owner.
func (h history) vouchedFor(owner, judge member, p period) bool {
	h = h.during(period{p.from.Add(-slack), p.to})
	hindered := h.of(killedAgent, frozenAgent, upgrade, lostGossip, lostEchoes, delayedControl).victims()
	return !hindered.has(judge) && !hindered.has(owner) &&
		slices.ContainsFunc((everyone&^hindered&^only(owner)&^only(judge)).members(), func(witness member) bool {
			return len(h.separating(witness, owner))+len(h.separating(witness, judge)) == 0
		})
}

// excuseRefusal looks for a member that could reach no listener.
func (h history) excuseRefusal(at time.Time) excuse {
	h = h.during(around(at, slack, 0))
	listening := everyone &^ h.of(powerCut, killedBackend).victims()
	for _, holder := range (everyone &^ listening &^ h.of(cablePull).victims()).members() {
		if !slices.ContainsFunc(listening.members(), func(m member) bool { return len(h.separating(holder, m)) == 0 }) {
			return excuseNobody
		}
	}
	return unexcused
}

// excuseReuse covers the wait of a connection from the port of one that was reset, unknown to its master.
func excuseReuse(hung finding, all []finding) excuse {
	if hung.waited && hung.client.IsValid() && slices.ContainsFunc(all, func(earlier finding) bool {
		return earlier.excuse == excuseOwnerGone && earlier.client == hung.client &&
			around(earlier.at, 0, longestFault+auditTime+slack).overlaps(around(hung.began, 0, 0))
	}) {
		return excuseReusedPort
	}
	return unexcused
}
