package chaos

import (
	"cmp"
	"math"
	"slices"
	"time"

	"github.com/xdplb/xdplb/lab/workload"
)

func (c checker) excuseLostSYN(a workload.Attempt) excuse { return c.excuseLossAt(a.Start) }

// excuseLossAt covers a packet that the client sent at once after that time.
func (c checker) excuseLossAt(t time.Time) excuse { return c.excuseLoss(around(t, 0, *lateness/2)) }

// excuseRetransmissions covers a wait in which the last few attempts to get through may all have been lost.
func excuseRetransmissions(wait period, excuseLoss func(period) excuse) (why excuse) {
	// TCP doubles its timeout, so each attempt comes twice as late as the one before.
	for late := wait.length(); late > workload.StallTime; late /= 2 {
		if why = excuseLoss(around(wait.from.Add(late), late/2, 0)); why == unexcused {
			break
		}
	}
	return why
}

// excuseLoss covers a packet that any backend could have taken, and that was lost at some time in the period.
// Plain TCP must have suffered too, unless the fault is one that it can't feel.
func (c checker) excuseLoss(p period) excuse {
	c.history = c.during(p.reachingBack(longestFault))
	recently := p.reachingBack(c.failover() + *lateness)
	return cmp.Or(c.excuseByTheNetwork(p, recently), c.excuseByAnOutage(p, recently), c.excuseByTwoFaults(p, recently))
}

// excuseByTheNetwork covers what no balancer could get round.
func (c checker) excuseByTheNetwork(p, recently period) excuse {
	losing := c.twins.losing(recently)
	switch {
	// A starved machine makes twins fail too, which is no excuse.
	case losing|c.clientsHost() == c.everyone() && slices.ContainsFunc(c.during(recently), incident.strikesClients):
		return excuseNetwork
	case len(c.of(steadyLoss).during(recently)) > 0:
		return excuseChance
	case len(c.of(killedBackend).startingIn(p)) > 0:
		return excuseOwnerDied
	// A kernel whose frames were lost takes up to a second to find its neighbours again.
	case len(c.causing(lossy).during(p.reachingBack(healingTime))) > 0 && losing != 0,
		c.returningUnheralded(p)&losing != 0:
		return excuseRecovering
	case c.network == racks && len(c.causing(lossy).during(p.reachingBack(healingTime+slack))) > 0:
		return excuseSessions
	default:
		return unexcused
	}
}

// returningUnheralded are the members that have just come back, and can't have asked the others to wait. One asks only
// after it has lost carrier.
func (c checker) returningUnheralded(p period) group {
	lately := p.reachingBack(returnTime)
	mute := c.causing(unattended | unreported).during(lately).victims()
	return c.of(frozenMachine).endingIn(lately).victims() | c.of(cablePull).endingIn(lately).victims()&mute
}

// excuseByAnOutage covers the time that xdplb takes to notice a fault.
func (c checker) excuseByAnOutage(p, recently period) excuse {
	for _, i := range c.history {
		if outage, why := c.outage(i); outage.overlaps(p) && (!i.strikesClients() || c.twins.lostTo(i.victim, i.span())) {
			return why
		}
	}
	if len(c.of(partition).endingIn(recently)) > 0 {
		return excusePartition
	}
	return unexcused
}

// excuseByTwoFaults covers the limits that the manual gives for faults together.
func (c checker) excuseByTwoFaults(p, recently period) excuse {
	astray := c.causing(misheard).during(recently)
	// A member that only seems silent is tried after a Suspect one ahead of it in the row.
	isSuspectMeanwhile := func(i incident) bool {
		return len(astray.among(c.agents&^only(i.victim))) > 0 && p.overlaps(period{i.onset.from, i.onset.to.Add(goneAfter + slack)})
	}
	switch {
	// The tunnel has the echoes' port.
	case len(astray) > 0 && len(c.of(pathChange).during(p.reachingBack(pathTime))) > 0:
		return excuseChance
	case c.network == racks && c.mostDiedBeforeBFD(p):
		return excuseSessions
	case c.repliesWereTurning(p):
		return excuseRepliesAstray
	case c.leftWithoutChoice(p):
		return excuseNobody
	case slices.ContainsFunc(c.causing(silent), isSuspectMeanwhile):
		return excuseTwoSuspects
	default:
		return unexcused
	}
}

// mostDiedBeforeBFD reports whether the others were too few to outbid a member that died just after its session was broken.
func (c checker) mostDiedBeforeBFD(p period) bool {
	lately := c.causing(silent).during(p.reachingBack(goneAfter))
	return 2*len(lately.victims().members()) > len(c.agents.members()) && slices.ContainsFunc(lately.during(p), func(death incident) bool {
		return len(slices.Concat(c.causing(lossy), c.causing(absent).at(death.victim)).endingIn(around(death.onset.from, 2*healingTime, 0))) > 0
	})
}

// leftWithoutChoice reports whether some member had no Ready backend in reach, and so had to try one that is hard to reach.
func (c checker) leftWithoutChoice(p period) bool {
	lately := p.reachingBack(returnTime + *lateness)
	c.history = c.during(lately)
	fit := c.backends &^ c.causing(absent|notServing|obstructed, drain).victims()
	// A machine that is booting answers plain TCP before it takes what is for the VIP.
	if fit == 0 && (c.twins.losing(lately) != 0 || len(c.of(powerCut)) > 0 || c.repliesWentAstray(c.backends, p)) {
		return true
	}
	splits := c.of(partition).during(p)
	return len(splits) > 0 && slices.ContainsFunc(c.agents.members(), func(holder member) bool {
		return !slices.ContainsFunc(fit.members(), func(m member) bool { return m == holder || len(splits.separating(holder, m)) == 0 })
	})
}

// missedAReturn reports whether a master came back while an agent was down, whose successor then got no reports.
func (c checker) missedAReturn(masters group, p period) bool {
	return slices.ContainsFunc(c.causing(forgetful), func(restart incident) bool {
		deaf := c.of(lostGossip).at(restart.victim).during(around(restart.repair.to, 0, 0))
		return len(deaf.during(p.reachingBack(slack))) > 0 && len(c.causing(silent).among(masters).endingIn(restart.span())) > 0
	})
}

// excuseWait covers a packet that only the connection's own masters could take.
func (c checker) excuseWait(masters group, p period) excuse {
	if c.throughHolder() {
		masters = c.everyone() // A second holder draws the packets away.
	}
	holders := c.entered(p.reachingBack(healingTime))
	if c.network == trackedSegment {
		masters |= holders
	}
	isBetween := func(split incident) bool { return split.separates(holders, masters) }
	switch {
	// Once back, it has to find its neighbours.
	case len(c.of(badRoute).among(masters).during(p))+len(c.of(cablePull, frozenMachine).among(masters).during(p.reachingBack(returnTime))) > 0:
		return excuseOwnerAway
	case slices.ContainsFunc(c.of(partition).during(p.reachingBack(healingTime)), isBetween):
		return excuseOwnerAcross
	case c.throughHolder() && len(c.prolongedRivalries().during(p.reachingBack(slack))) > 0:
		return excuseTwoHolders
	case c.repliesWentAstray(masters, p):
		return excuseRepliesAstray
	case c.unintroduced(p), c.missedAReturn(masters, p):
		return excuseUnintroduced
	default:
		// Another master's firewall, routes and backend are not in its way.
		c.history = c.where(func(i incident) bool { return masters.has(i.victim) || !i.causes(obstructed|notServing) })
		return c.excuseLoss(p)
	}
}

// checkChance holds the SYNs that were lost under steady loss, and no other fault, against the odds.
func (c checker) checkChance(attempts workload.Attempts) (findings []finding) {
	// To the holder, on to a backend, back as a miss or a reply, and to the client. A router doubles each.
	crossings := 4.0
	if c.network == racks {
		crossings *= 2
	}
	for _, loss := range c.of(steadyLoss) {
		var lost int
		var expected float64
		during := attempts.Between(loss.onset.to, loss.repair.from)
		others := c.causing(absent | obstructed | lossy | parted | misheard).where(func(i incident) bool { return i != loss })
		for _, a := range during {
			if len(others.during(around(a.Start, healingTime, *lateness))) > 0 {
				continue
			}
			expected += 1 - math.Pow(1-float64(loss.percent)/100, crossings)
			if a.RetransmittedSYN || !a.Local.IsValid() {
				lost++
			}
		}
		if lost > mostByChance(expected) {
			findings = append(findings, finding{mishap: lostOften, at: loss.onset.to, connection: during})
		}
	}
	return findings
}
