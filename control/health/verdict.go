package health

// A timeout may be one lost packet or a busy moment, and a pass may be a backend on its way down again.
const (
	timeoutsToFail  = 2
	passesToRestore = 2
)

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
	status Status
	last   result // zero before the first check
	streak int    // how many checks in a row ended as the last did
}

// record takes in one attempt and reports whether the status is new.
func (v *verdict) record(seen attempt) bool {
	first, before := v.last == 0, v.status
	if seen.result != v.last {
		v.last, v.streak = seen.result, 0
	}
	v.streak++

	switch {
	case first:
		v.status = seen.status
	case seen.result == timedOut && v.streak < timeoutsToFail:
	case seen.result == passed && v.streak < passesToRestore:
		if v.status.Unreachable { // One answer proves that the machine is there.
			v.status.Failure, v.status.Unreachable = Failed, false
		}
	default:
		v.status = seen.status
	}
	return first || v.status != before
}
