package chaos

import (
	"cmp"
	"time"
)

// absences are the times in which a member's agent was not at work, or had only just begun.
func (c checker) absences(m member) []period {
	absences := c.causing(absent).at(m).stretches(0)
	for i := range absences {
		end, settling := around(absences[i].to, 0, 0), returnTime
		// One that has booted waits for a silent member to acknowledge it.
		if len(c.of(powerCut).at(m).endingIn(end)) > 0 && len(c.causing(silent).among(c.agents&^only(m)).during(end)) > 0 {
			settling = joinTime
		}
		absences[i].to = absences[i].to.Add(settling)
	}
	return absences
}

// jointAbsences are the times in which none of the members had an agent at work.
func (c checker) jointAbsences(among group) (joint []period) {
	for _, m := range among.members() {
		for _, away := range c.absences(m) {
			if end := c.firstAble(among, away.from); end.After(away.from) {
				joint = append(joint, period{away.from, end})
			}
		}
	}
	return joint
}

// firstAble returns the first moment from t on at which one of the members had an agent at work.
func (c checker) firstAble(among group, t time.Time) (first time.Time) {
	for _, m := range among.members() {
		able := t
		for _, away := range c.absences(m) {
			if away.overlaps(around(able, 0, 0)) {
				able = away.to
			}
		}
		first = earlier(cmp.Or(first, able), able)
	}
	return first
}
