package masters

import (
	"net/netip"
	"slices"
	"time"

	"github.com/xdplb/xdplb/control/plan"
)

// slowPace is the longest that a machine goes without a question.
const slowPace = Round(time.Second / RoundInterval)

// due returns those of the contacts that are to be asked in this round. Each answer costs a master a signature, so
// they take turns while one's word is as good as another's. Some master is still asked in every round.
func (l *List) due(addresses []netip.Addr) (due []netip.Addr) {
	speakers := slices.DeleteFunc(slices.Clone(addresses), func(address netip.Addr) bool { return !l.believes(l.contacts[address]) })
	turns := Round(1)
	if l.areUnanimous(speakers) {
		turns = min(Round(len(speakers)), slowPace)
	}
	for _, address := range addresses {
		var isDue bool
		if turn := slices.Index(speakers, address); turn >= 0 {
			isDue = Round(turn)%turns == l.round%turns
		} else { // One that has long been silent may have no agent.
			isDue = l.round-l.contacts[address].round <= patience || l.round%slowPace == 0
		}
		if isDue {
			due = append(due, address)
		}
	}
	return due
}

// passedOver returns the masters whose turn it has not been in this round.
func (l *List) passedOver() []netip.Addr {
	return slices.DeleteFunc(l.addresses(), func(address netip.Addr) bool {
		c := l.contacts[address]
		return !l.believes(c) || c.asked == l.round
	})
}

// question notes that they are asked in this round, and returns them.
func (l *List) question(addresses []netip.Addr) []netip.Addr {
	for _, address := range addresses {
		l.contacts[address].asked = l.round
	}
	return addresses
}

// areUnanimous reports whether each of the speakers has answered its latest question, and all have said the same.
func (l *List) areUnanimous(speakers []netip.Addr) bool {
	for _, address := range speakers {
		c := l.contacts[address]
		if c.round < c.asked || !c.answer.agreesWith(l.contacts[speakers[0]].answer) {
			return false
		}
	}
	return true
}

// agreesWith ignores who speaks, and the order of the list.
func (a *Answer) agreesWith(other *Answer) bool {
	isDisputed := func(m plan.Master) bool {
		i := indexOf(other.Masters, m.Address)
		if i < 0 {
			return true
		}
		m.Self = other.Masters[i].Self
		return m != other.Masters[i]
	}
	return len(a.Masters) == len(other.Masters) && !slices.ContainsFunc(a.Masters, isDisputed)
}
