package health

// An Outcome is how a check ended.
type Outcome int

const (
	// Failed means that the backend accepted the connection, and the check then failed or timed out.
	// It also covers a check that this node could not make, as for want of a file: that is no sign of a death.
	Failed Outcome = iota
	// Passed means that the backend is healthy.
	Passed
	// Refused means that the machine answered, and nothing listens on the port.
	Refused
	// Unroutable means that an error said that there is no way to the machine.
	Unroutable
	// Silent means that connecting timed out.
	Silent
)

// Status is the standing verdict on a backend. It is comparable with ==.
type Status struct {
	Healthy bool
	// Failure says why the backend is not healthy. Read it through Outcome.
	Failure Outcome
	// Reason says the same for people, in one short printable line. Nothing is decided by it.
	Reason string
	// Unauthorized means that the backend answered 401 or 403, so the check may only lack credentials.
	Unauthorized bool
	// Unreachable means that the outcome is Unroutable or Silent: the machine itself may be gone.
	Unreachable bool
}

// Outcome returns that of the checks on which the verdict rests.
func (s Status) Outcome() Outcome {
	switch {
	case s.Healthy:
		return Passed
	case s.Unreachable && s.Failure != Unroutable:
		return Silent
	default:
		return s.Failure
	}
}

// Silent reports whether the backend was found Unreachable by waiting, and not by an error that came at once.
func (s Status) Silent() bool { return s.Outcome() == Silent }

// Listening reports whether the backend accepted the check's connection, whatever it then said.
func (s Status) Listening() bool { return s.Outcome() == Passed || s.Outcome() == Failed }
