package health

import "github.com/xdplb/xdplb/control/config"

// timeoutsToBelieve is more than one, since a timeout may be one lost packet or a busy moment.
const timeoutsToBelieve = 2

type result int

const (
	passed result = iota + 1
	failed
	timedOut
)

// attempt is what a single check saw, with the status that the backend gets if that is believed.
type attempt struct {
	result result
	status Status
}

// verdict folds attempts into a Status.
type verdict struct {
	check    config.Check
	status   Status
	failures int    // how many checks in a row did not pass
	last     result // zero before the first check
	streak   int    // how many checks in a row ended as the last did
}

// record takes in one attempt and reports whether the status is new.
func (v *verdict) record(seen attempt) bool {
	first, before := v.last == 0, v.status
	if seen.result != v.last {
		v.last, v.streak = seen.result, 0
	}
	v.streak++
	v.failures++
	if seen.result == passed {
		v.failures = 0
	}

	switch {
	case first, v.believes(seen.result):
		v.status = seen.status
	case seen.result == passed && v.status.Unreachable: // One answer proves that the machine is there.
		v.status.Failure, v.status.Unreachable = Failed, false
	}
	return first || v.status != before
}

// believes reports whether enough checks have ended like the latest to change the status.
func (v *verdict) believes(latest result) bool {
	rise, fall := v.check.Thresholds()
	switch {
	case latest == passed:
		return v.streak >= rise
	case v.status.Healthy && fall > 1:
		return v.failures >= fall
	default:
		return latest == failed || v.streak >= timeoutsToBelieve
	}
}
