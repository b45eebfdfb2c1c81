package masters

import (
	"net/netip"
	"slices"
)

// maxKeys is more than the two of a rotation.
const maxKeys = 8

func (l *List) trusts(c *contact) bool {
	return c.answer != nil && slices.Contains(l.record.Keys, c.answer.Key)
}

// believes reports whether a machine has given a list that counts.
func (l *List) believes(c *contact) bool { return l.trusts(c) && len(c.answer.Masters) > 0 }

// isStranger reports whether the machine at an address answers for another cluster.
func (l *List) isStranger(address netip.Addr) bool {
	c := l.contacts[address]
	return c != nil && c.answer != nil && len(l.record.Keys) > 0 && !l.trusts(c)
}

// followKeys follows a rotation. It trusts what the masters vouch for, and forgets a key once none of them does.
func (l *List) followKeys() {
	var keys []PublicKey
	for _, c := range l.contacts {
		if l.trusts(c) {
			keys = append(keys, c.answer.Key, c.answer.AlsoKey)
		}
	}
	slices.SortFunc(keys, PublicKey.compare)
	if keys = slices.Compact(keys); len(keys) > 0 && len(keys) <= maxKeys {
		l.record.Keys = keys
	}
}

// chooseKey takes a key that nobody has vouched for. It runs between rounds, so that being quick to answer gains nothing.
func (l *List) chooseKey() {
	switch {
	case len(l.record.Keys) == 0:
		// At first the config's peers are all that there is to go by.
		if key, votes := l.commonestKey(l.peers); votes > 0 {
			l.record.Keys = []PublicKey{key}
		}
	case l.isStranded():
		// The worker may have been off during a rotation. One machine is never enough to say so.
		if key, votes := l.commonestKey(l.record.Masters); votes > max(1, len(l.record.Masters)/2) {
			l.record.Keys = []PublicKey{key}
		}
	}
}

// commonestKey returns the one under which the most of these machines list masters. A tie gives no votes.
func (l *List) commonestKey(among []netip.Addr) (commonest PublicKey, votes int) {
	tally, tied := map[PublicKey]int{}, false
	for _, address := range among {
		c := l.contacts[address]
		if c == nil || c.answer == nil || len(c.answer.Masters) == 0 {
			continue
		}
		key := c.answer.Key
		tally[key]++
		if tally[key] >= votes {
			commonest, votes, tied = key, tally[key], tally[key] == votes
		}
	}
	if tied {
		return PublicKey{}, 0
	}
	return commonest, votes
}
