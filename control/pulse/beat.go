package pulse

import "time"

// beat is the grid on which an agent does its chores. To wake with cold caches costs more than most of them
// do, so they share their wake-ups. It follows the wall clock, so that other members' beacons share them too.
const beat = 250 * time.Millisecond

// Align shortens a wait of whole beats so that it ends on one. The waits that follow it then keep their length.
func Align(wait time.Duration) time.Duration {
	if wait <= 0 || wait%beat != 0 {
		return wait
	}
	return wait - time.Duration(time.Now().UnixNano())%beat
}

// After is time.After for a chore that is repeated, and may come up to a beat early.
func After(wait time.Duration) <-chan time.Time { return time.After(Align(wait)) }
