package plan

import (
	"maps"
	"slices"
	"time"
)

// clashMemory spans the moments in which only one of two members with the same MAC is heard.
const clashMemory = 5 * time.Second

// clashes has the addresses and MACs at which two live members were seen at once, and when they last were.
type clashes struct {
	lastSeen map[string]time.Time
}

func (c *clashes) noteClash(now time.Time, shared string) {
	if c.lastSeen == nil {
		c.lastSeen = map[string]time.Time{}
	}
	c.lastSeen[shared] = now
}

func (c *clashes) noteClashes(now time.Time, peers []*peer) {
	maps.DeleteFunc(c.lastSeen, func(_ string, seen time.Time) bool { return now.Sub(seen) >= clashMemory })
	for i, a := range peers {
		for _, b := range peers[:i] {
			// One that has missed an echo may have just passed its address or MAC to the other.
			if a.reach != reachLive || b.reach != reachLive || a.misses+b.misses > 0 {
				continue
			}
			if a.vip.Address == b.vip.Address {
				c.noteClash(now, a.vip.Address.String())
			}
			if a.vip.MAC == b.vip.MAC && !a.routed() && !b.routed() {
				c.noteClash(now, a.vip.MAC.String())
			}
		}
	}
}

func (c *clashes) shared() []string { return slices.Sorted(maps.Keys(c.lastSeen)) }
