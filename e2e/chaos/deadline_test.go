package chaos

import (
	"slices"
	"time"

	"github.com/xdplb/xdplb/lab/workload"
)

const (
	// recoveryTime is how long members may take after a fault to talk freely again: a hung stream's timeout, or a join.
	recoveryTime = 2 * time.Second
	// patienceTime is how long after a fault a holder may go on doubting.
	patienceTime = time.Second
)

// challengeDelays are some of the times after a death at which its idle clients are challenged.
var challengeDelays = []time.Duration{650 * time.Millisecond, 2200 * time.Millisecond, 4200 * time.Millisecond, 8200 * time.Millisecond}

// retransmissions are some of the times at which Linux repeats a packet, on a quick network.
var retransmissions = []time.Duration{3 * time.Second, 6200 * time.Millisecond, 12600 * time.Millisecond}

// resetDeadline returns by when a client must have learnt of its master's power cut, or why it need not.
func (c checker) resetDeadline(s workload.Session, cut incident) (time.Time, excuse) {
	c.history = c.during(period{s.OpenedAt.Add(-recoveryTime), cut.onset.to.Add(time.Minute)})
	// A quick reboot gives a death away early, and a report that is overdue puts it off.
	death := period{earlier(cut.onset.from.Add(goneAfter), cut.repair.from), cut.onset.to.Add(goneAfter)}
	if len(c.causing(unreported|parted).during(period{cut.onset.from, death.to})) > 0 {
		death.to = death.to.Add(recoveryTime)
	}

	// The count starts anew once the network works.
	for _, hiatus := range c.causing(lossy).stretches(0) {
		if hiatus.overlaps(period{cut.onset.from, death.to}) {
			death.to = hiatus.to.Add(goneAfter + recoveryTime)
		}
	}

	deadline, why := c.challengeDeadline(s, cut, death)
	if retry, due := c.retryDeadline(s, cut, death); due && (why != unexcused || retry.Before(deadline)) {
		return retry, unexcused
	}
	return deadline, why
}

// retryDeadline is for a busy client, which needs no challenge: the first of its repeated packets that meets no doubt is reset.
func (c checker) retryDeadline(s workload.Session, cut incident, death period) (deadline time.Time, due bool) {
	wait, waited := lastWait(s)
	// Earlier trouble has changed its timer.
	if !waited || len(s.Stalls) > 1 || wait.from.Before(cut.onset.from.Add(-slack)) || s.RetransmittedSYN ||
		len(c.causing(lossy).during(period{s.OpenedAt, wait.from})) > 0 {
		return time.Time{}, false
	}
	for _, after := range retransmissions {
		retry := period{wait.from.Add(after), wait.from.Add(after + after/5 + slack)}
		if retry.from.After(death.to) && !c.doubted(retry, cut) {
			return retry.to, true
		}
	}
	return time.Time{}, false
}

// challengeDeadline needs a member that has the master's list of connections.
func (c checker) challengeDeadline(s workload.Session, cut incident, death period) (time.Time, excuse) {
	why, size := excuseUnshared, member(c.size())
	if c.translates() {
		return time.Time{}, excuseDoubt
	}
	for _, after := range challengeDelays {
		challenge := period{death.from.Add(after), death.to.Add(after + slack)}
		for _, store := range []member{(cut.victim + 1) % size, (cut.victim + 2) % size} {
			switch {
			case !c.shared(s, cut, store):
			case len(c.causing(absent, reload).at(store).during(period{cut.onset.from.Add(-leaseTime), challenge.to})) > 0:
				why = excuseListLost
			case c.doubted(challenge, cut):
				why = excuseDoubt
			default:
				return challenge.to, unexcused
			}
		}
	}
	return time.Time{}, why
}

// slowSharingTime allows for floods and other labs, which make a member list its connections less often.
func (l layout) slowSharingTime() time.Duration {
	if l.port != 0 {
		return 5 * time.Second // It walks the whole machine's conntrack table.
	}
	return 2 * time.Second
}

// shared reports whether the store must have had the connection in its list at the cut.
func (c checker) shared(s workload.Session, cut incident, store member) bool {
	c.history = c.where(func(i incident) bool { return i.onset.from.Before(cut.onset.from) })
	// A store forgets the list with its agent, and when it takes the master for dead.
	forgetting := slices.Concat(c.causing(forgetful).at(store), c.separating(cut.victim, store))
	mute := c.causing(unattended|misheard|unreported, reload)
	hindering := slices.Concat(forgetting, mute.at(cut.victim), mute.at(store), c.causing(lossy))

	for end := cut.onset.from; end.Sub(s.OpenedAt) >= c.slowSharingTime(); end = end.Add(-failoverTime) {
		sharing := around(end, recoveryTime+sharingTime+slack, 0)
		if len(hindering.during(sharing))+len(forgetting.during(period{end, cut.onset.from})) == 0 {
			return true
		}
	}
	return false
}

// doubted reports whether a holder may have been unsure of some member, or without an agent, during the period.
func (c checker) doubted(p period, cut incident) bool {
	return slices.ContainsFunc(c.history, func(i incident) bool {
		switch i.kind {
		case powerCut, cablePull, frozenMachine:
			// Between the two it is Gone.
			suspect := period{i.onset.from, i.onset.to.Add(goneAfter + slack)}
			returning := period{i.repair.from, i.repair.to.Add(recoveryTime)}
			return i != cut && suspect.overlaps(p) || returning.overlaps(p)
		case killedBackend, unreadyBackend, drain, flood, firewall, reload:
			return false
		default:
			return period{i.onset.from, i.repair.to.Add(patienceTime + slack)}.overlaps(p)
		}
	})
}
