package plan

import (
	"net/netip"
	"testing"
	"time"
)

func TestSignsOfLifeAreVoidIfTheMachineIsFoundVacatedAtOnce(t *testing.T) {
	const round, goneAfter, silentFor = 20 * time.Millisecond, 2 * time.Second, 1500 * time.Millisecond
	address := netip.MustParseAddr("10.0.0.1")

	for name, c := range map[string]struct{ answersFor, soonest, latest time.Duration }{
		"it has rebooted":                    {100 * time.Millisecond, goneAfter, goneAfter + 100*time.Millisecond + round},
		"it lives, and then its agent stops": {3 * time.Second, silentFor + 3*time.Second + goneAfter*3/4, silentFor + 3*time.Second + goneAfter},
	} {
		var evidence silence
		start, elapsed := time.Now(), time.Duration(0)
		for fatal := false; !fatal; {
			elapsed += round
			at := &moment{now: start.Add(elapsed), sinceRound: round}
			at.Round = true
			if elapsed > silentFor {
				at.Signs = map[netip.Addr]Sign{address: {At: at.now, Vacated: elapsed > silentFor+c.answersFor}}
			}
			h := hearing{at: at, timers: timers{round, goneAfter}}
			evidence.count(h, address, true)
			fatal = evidence.isFatal(h)
		}
		if elapsed < c.soonest || elapsed > c.latest {
			t.Errorf("%s: Gone after %v, want %v to %v", name, elapsed, c.soonest, c.latest)
		}
	}
}
