package pulse

import (
	"testing"
	"testing/synctest"
	"time"
)

func TestOnlyWaitsOfWholeBeatsAreShortened(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const ms = time.Millisecond
		time.Sleep(30 * ms)
		for wait, want := range map[time.Duration]time.Duration{0: 0, 20 * ms: 20 * ms, 250 * ms: 220 * ms, 400 * ms: 400 * ms, 1500 * ms: 1470 * ms} {
			if got := Align(wait); got != want {
				t.Errorf("%v becomes %v, want %v", wait, got, want)
			}
		}
		<-After(time.Second)
		if got := Align(time.Second); got != time.Second {
			t.Errorf("the next second lasts %v", got)
		}
	})
}
