package plan

import (
	"cmp"
	"time"
)

const (
	// pathRounds is how many rounds pass between two tests of a path that is not in doubt.
	pathRounds rounds = 25
	// pathFailures is how many tests in a row a live member must fail before its path is given up. It is
	// high because a lossy network is no reason to hide clients' addresses.
	pathFailures = 20
)

type pathProbe struct {
	Endpoint
	failure Cause // if it goes unanswered
}

// pathProbes must both be answered for a path to work. The zero value asks for no test.
type pathProbes [2]pathProbe

// A pathTest is the history of one path's probes to one machine.
type pathTest struct {
	probes     pathProbes
	records    [len(pathProbes{})]probeRecord
	askedSince time.Time // in every round; zero if not in the last
}

type probeRecord struct {
	passed   bool // since it last failed for good
	failures int  // in a row
}

func (r probeRecord) failed() bool  { return r.failures >= pathFailures }
func (r probeRecord) inDoubt() bool { return !r.failed() && (!r.passed || r.failures > 0) }

func (r *probeRecord) count(answered bool) {
	if answered {
		*r = probeRecord{passed: true}
		return
	}
	r.failures = min(r.failures+1, pathFailures)
	r.passed = r.passed && !r.failed()
}

func (t *pathTest) passed() bool  { return t.records[0].passed && t.records[1].passed }
func (t *pathTest) inDoubt() bool { return t.records[0].inDoubt() || t.records[1].inDoubt() }

// forgive keeps the failures so far from adding up, and the path in doubt if it is.
func (t *pathTest) forgive() {
	for i := range t.records {
		t.records[i].failures = min(t.records[i].failures, 1)
	}
}

// failure returns why the path does not work, if it is known not to.
func (t *pathTest) failure() Cause {
	switch {
	case t.records[0].failed():
		return t.probes[0].failure
	case t.records[1].failed():
		return t.probes[1].failure
	default:
		return ""
	}
}

// inFlight reports whether the probes have yet to have as long as the liveness echo took.
func (t *pathTest) inFlight(at *moment, liveness Endpoint) bool {
	return !t.askedSince.IsZero() && at.now.Sub(t.askedSince) < at.Echoes[liveness].RoundTrip
}

// judge takes in the last round's probes. A machine can fail them only if it answered its liveness echo in the same round.
func (t *pathTest) judge(at *moment, liveness Endpoint) {
	if t.askedSince.IsZero() {
		return
	}
	_, echoed := at.Echoes[liveness]
	for i, probe := range t.probes {
		if _, answered := at.Echoes[probe.Endpoint]; answered || echoed && !t.inFlight(at, liveness) {
			t.records[i].count(answered)
		}
	}
}

// ask returns this round's probes.
func (t *pathTest) ask(at *moment, liveness Endpoint, testable bool) []Endpoint {
	due := t.inFlight(at, liveness) || t.inDoubt() || at.round%pathRounds == 0
	if !due || !testable || t.probes == (pathProbes{}) {
		t.askedSince = time.Time{}
		return nil
	}
	t.askedSince = cmp.Or(t.askedSince, at.now)
	return []Endpoint{t.probes[0].Endpoint, t.probes[1].Endpoint}
}
