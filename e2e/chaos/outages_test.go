package chaos

import (
	"slices"
	"time"

	"github.com/xdplb/xdplb/control/config"
)

// outage is the time that the manual gives xdplb to get round a fault. For most it gives none.
func (c checker) outage(i incident) (period, excuse) {
	allowed, why := c.allowance(i)
	if why == unexcused {
		return period{}, why
	}
	end := earlier(c.firstAble(c.agents&^only(i.victim), i.onset.to), i.repair.to).Add(allowed)
	end = c.afterLeases(period{i.onset.from, end}, allowed)
	if i.causes(silent | parted) {
		return period{i.onset.from, c.afterEchoes(i, end)}, why
	}
	for _, hindrance := range c.hindrances(i) {
		if hindrance.overlaps(i.span()) {
			end = later(end, hindrance.to.Add(allowed))
		}
	}
	return period{i.onset.from, earlier(end, i.repair.to)}, why
}

// allowance is how long it may take while nothing else is wrong.
func (c checker) allowance(i incident) (allowed time.Duration, why excuse) {
	switch {
	case i.causes(silent):
		allowed, why = c.failover(), excuseFailover
	case i.causes(parted):
		allowed, why = c.failover(), excusePartition
	case i.causes(obstructed):
		allowed, why = selfTestTime, excuseObstructed
	case i.kind == pathChange:
		allowed, why = pathTime, excusePathChange
	}
	if c.agentless() && (i.causes(parted) || !c.agents.has(i.victim)) {
		allowed += slowestCheck + 2*checkTimeout
	}
	return allowed + *lateness, why
}

// afterLeases puts the end off where the agent that should act has just died, and is waited for until its lease ends.
func (c checker) afterLeases(outage period, allowed time.Duration) time.Time {
	for _, lost := range c.causing(unattended, reload) {
		leased := period{lost.onset.from, lost.onset.to.Add(leaseTime)}
		if lost.kind == reload { // It is noticed within a second, and may then switch the attach mode.
			leased.to = leased.to.Add(time.Second)
		}
		if leased.overlaps(outage) {
			outage.to = later(outage.to, leased.to.Add(allowed))
		}
	}
	return outage.to
}

// afterEchoes puts the end off where the members' echoes were not as usual before the fault.
func (c checker) afterEchoes(i incident, end time.Time) time.Time {
	// Those who had lost it already notice no change, and so do not announce.
	isParted := func(split incident) bool { return split.parts(only(i.victim)) }
	if i.causes(silent) && c.entered(i.onset).has(i.victim) && slices.ContainsFunc(c.of(partition).during(i.onset.reachingBack(healingTime)), isParted) {
		end = later(end, i.repair.to)
	}
	// A member that misses reports asks who answers for the VIP, in case another has taken it.
	if c.throughHolder() && len(c.causing(unreported).during(i.onset)) > 0 {
		end = end.Add(returnTime)
	}
	// Slow echoes go on arriving, and have made the others patient for as long again.
	for _, slow := range c.of(delayedControl).during(around(i.onset.from, returnTime, 0)) {
		end = end.Add(2 * slow.delay)
	}
	return end
}

// hindrances are the times in which members could not test their way round a fault, or compare their results.
func (c checker) hindrances(i incident) []period {
	if i.causes(obstructed) {
		return slices.Concat(c.absences(i.victim), c.jointAbsences(c.agents&^only(i.victim)),
			c.causing(parted|lossy|unreported).stretches(0), c.latencies(i))
	}
	all := c.causing(silent | parted | lossy).stretches(0)
	for i := range all {
		all[i].to = all[i].to.Add(returnTime) // A test that fails so soon after does not count.
	}
	for _, m := range c.agents.members() {
		all = append(all, c.absences(m)...)
	}
	return all
}

// latencies are the times in which a bad route could not show, because no new client came to its master.
func (c checker) latencies(i incident) []period {
	if i.kind != badRoute {
		return nil
	}
	latent := c.causing(notServing, drain).at(i.victim).stretches(0)
	arrival := slices.IndexFunc(c.load.entries, func(e entry) bool { return e.member == i.victim && e.at.After(i.onset.from) })
	if c.forwarding == config.ForwardingNone && arrival >= 0 {
		latent = append(latent, period{i.onset.from, c.load.entries[arrival].at})
	}
	return latent
}
