package chaos

import "slices"

// These are the limits of a network whose ports have stateful filters.

// repliesWentAstray reports whether the VIP has moved while a master's agent, which must turn its replies, did not know.
func (c checker) repliesWentAstray(masters group, p period) bool {
	return c.network == trackedSegment && slices.ContainsFunc(c.causing(unattended|unreported).among(masters), func(i incident) bool {
		return period{i.onset.from, i.repair.to.Add(pathTime)}.overlaps(p) && c.moved(period{i.onset.from, p.to})
	})
}

// repliesWereTurning reports whether the VIP has just moved, or two holders may be unable to talk.
func (c checker) repliesWereTurning(p period) bool {
	return c.network == trackedSegment && (c.moved(p.reachingBack(pathTime)) || len(c.of(lostGossip).during(p)) > 0)
}
