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

// pathProbes must both be answered for a path to work. The zero value asks for no test.
type pathProbes [2]Endpoint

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
func (t *pathTest) failed() bool  { return t.records[0].failed() || t.records[1].failed() }
func (t *pathTest) inDoubt() bool { return t.records[0].inDoubt() || t.records[1].inDoubt() }

// step judges the last round's probes, and returns this round's. A machine can fail them only if it answered
// its liveness echo in the same round, and they have had as long as that took.
func (t *pathTest) step(at *moment, liveness Endpoint, testable bool) []Endpoint {
	echo, echoed := at.Echoes[liveness]
	asked := !t.askedSince.IsZero()
	inFlight := asked && at.now.Sub(t.askedSince) < echo.RoundTrip
	for i, probe := range t.probes {
		if _, answered := at.Echoes[probe]; asked && (answered || echoed && !inFlight) {
			t.records[i].count(answered)
		}
	}

	due := inFlight || t.inDoubt() || at.round%pathRounds == 0
	if !due || !testable || t.probes == (pathProbes{}) {
		t.askedSince = time.Time{}
		return nil
	}
	t.askedSince = cmp.Or(t.askedSince, at.now)
	return t.probes[:]
}
