package chaos

import (
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/internal/lastrelease"
	"github.com/xdplb/xdplb/lab"
	"github.com/xdplb/xdplb/lab/fleet"
	"github.com/xdplb/xdplb/lab/labtest"
)

// These show that the checks can fail.

// planted returns the build with that patch from testdata.
func planted(t *testing.T, name string) string {
	t.Helper()
	builds := os.Getenv("XDPLB_TEST_PLANTED")
	if builds == "" {
		t.Skip("needs builds with planted faults: run `make test-planted`")
	}
	return filepath.Join(builds, name, "bin", "xdplb")
}

func (*rig) closedOwnPorts() []fault {
	return []fault{
		{kind: lostEchoes, victim: 1, percent: 100, length: 5 * time.Second},
		{kind: lostGossip, victim: 1, percent: 100, length: 5 * time.Second},
	}
}

// displacement opens connections that are not on their first choice, and then moves the VIPs to a member without hints.
func (r *rig) displacement() (faults []fault) {
	holder := member(slices.Index(r.Nodes, labtest.Must(fleet.Holder(r.t.Context(), r.vips[0], r.Nodes...))(r.t)))
	for _, m := range (r.layout.backends &^ only(holder)).members()[1:] {
		faults = append(faults, fault{kind: unreadyBackend, victim: m, length: longestFault})
	}
	return append(faults, fault{kind: drain, victim: holder, start: longestFault, length: 2 * time.Second})
}

func (r *rig) suffer(faults []fault) history {
	r.t.Helper()
	happened := labtest.Must(r.inflict(faults))(r.t)
	labtest.Check(r.t, r.aftermath())
	return happened
}

// expectObjection names the harm, so that a stray mishap does not do.
func (r *rig) expectObjection(to mishap, happened history) {
	r.t.Helper()
	verdict := r.judge(happened)
	r.t.Log("\n" + verdict.summary())
	if !slices.ContainsFunc(verdict.objections(), func(f finding) bool { return f.mishap == to }) {
		r.t.Errorf("the checker has no objection of the kind %q", to)
	}
}

func TestCheckerCatchesPlantedFaults(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		layout layout
		faults func(*rig) []fault
		harm   mishap
	}{
		"evidence": {masters("three", 3), (*rig).closedOwnPorts, stalled},
		"tunnel":   {segment.with(func(l *layout) { l.network = filteredSegment }), (*rig).displacement, broke},
		"hints":    {segment, (*rig).displacement, stalled},
	} {
		t.Run(name+"/planted", func(t *testing.T) {
			t.Parallel()
			r := startCalmRig(t, c.layout.with(func(l *layout) { l.build = planted(t, name) }))
			r.expectObjection(c.harm, r.suffer(c.faults(r)))
		})
		t.Run(name+"/sound", func(t *testing.T) {
			t.Parallel()
			planted(t, name)
			r := startCalmRig(t, c.layout)
			r.expectExcused(r.judge(r.suffer(c.faults(r))))
		})
	}
}

func TestLedgerCatchesAPlantedLeak(t *testing.T) {
	t.Parallel()
	r := startCalmRig(t, segment.with(func(l *layout) { l.build = planted(t, "leak") }))
	if grown := r.restartAgents(*restarts).growth(); len(grown) == 0 {
		t.Error("the ledger shows no leak")
	}
}

// It goes on sending clients to a master whose firewall drops them.
func TestCheckerCatchesTheLastRelease(t *testing.T) {
	t.Parallel()
	faults := []fault{{kind: firewall, victim: 1, length: longestFault}}
	r := startCalmRig(t, masters("three", 3).with(func(l *layout) { l.build, l.released = lastrelease.Binary(t), l.agents }))
	r.expectObjection(lostSYN, r.suffer(faults))

	sound := startCalmRig(t, masters("three", 3))
	sound.expectExcused(sound.judge(sound.suffer(faults)))
}

// A walk that ends at its first miss can't find an owner that is no longer the first choice.
func TestCheckerCatchesABrokenWalk(t *testing.T) {
	t.Parallel()
	const ttl, hopLimit, markMask, miss = 8, 7, 0xf0, 0xb0
	// The agents would otherwise notice, and do without misses.
	r := startCalmRig(t, segment.with(func(l *layout) { l.forwarding = config.ForwardingDirect }))
	lostMisses := labtest.Must(r.Lab.Drop(
		lab.Match{Protocol: lab.TCP, Bits: lab.HeaderBits{Offset: ttl, Mask: markMask, Value: miss}},
		lab.Match{Protocol: lab.TCP, Bits: lab.HeaderBits{Offset: hopLimit, Mask: markMask, Value: miss}},
	))(t)
	happened := r.suffer(r.displacement())
	labtest.Check(t, lostMisses.Remove())
	r.expectObjection(stalled, happened)
}
