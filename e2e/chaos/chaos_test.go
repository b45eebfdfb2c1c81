package chaos

import (
	"cmp"
	"errors"
	"flag"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/xdplb/xdplb/lab/fleet"
)

var (
	seed        = flag.Uint64("seed", 1, "decides the faults; 0 picks one")
	faults      = flag.Int("faults", 14, "how many faults to inflict on each layout")
	layoutNames = flag.String("layout", "", "layouts, with commas between them, or all")
)

const allLayouts = "all"

func inChosenLayouts(t *testing.T, byDefault string, test func(*testing.T, layout)) {
	t.Helper()
	names := strings.Split(cmp.Or(*layoutNames, byDefault), ",")
	chosen := slices.DeleteFunc(slices.Clone(layouts), func(l layout) bool {
		return (names[0] != allLayouts || l.byNameOnly) && !slices.Contains(names, l.name)
	})
	if len(chosen) < len(names) {
		t.Fatalf("%q names a layout that docs/development/chaos.md does not list", *layoutNames)
	}
	for _, l := range chosen {
		t.Run(l.name, func(t *testing.T) {
			if l.size() <= segment.size() { // The start of a larger one would starve the others.
				t.Parallel()
			}
			test(t, l)
		})
	}
}

// It runs apart from the other tests, which its largest layout would starve.
func TestChaos(t *testing.T) {
	if *seed == 0 {
		*seed = uint64(time.Now().UnixMicro())
	}
	inChosenLayouts(t, allLayouts, func(t *testing.T, l layout) { runChaos(t, newSchedule(l, *seed, *faults)) })
}

func runChaos(t *testing.T, plan schedule) {
	t.Helper()
	t.Logf("seed %d: %d faults in about %v", plan.seed, len(plan.faults), plan.end().Round(time.Second))

	r := startRig(t, plan.layout, plan.settings)
	happened, err := r.inflict(plan.faults)
	if err == nil {
		err = r.aftermath()
	}
	verdict := r.judge(happened)

	t.Log("\n" + verdict.summary())
	if err != nil {
		t.Errorf("%v\n%s", err, r.excerpt(happened, nil, time.Now()))
	}
	r.expectExcused(verdict)
	if !verdict.exposure.enough() {
		t.Errorf("the excuses left too little room to fail:\n%v", verdict.exposure)
	}
	if t.Failed() {
		t.Logf("to repeat: make chaos LAYOUT=%s SEED=%d FAULTS=%d", plan.layout.name, plan.seed, len(plan.faults))
	}
}

// aftermath gives any harm that was done the time to show.
func (r *rig) aftermath() error {
	var errs []error
	for _, node := range r.Nodes {
		errs = append(errs, running(node))
	}
	return errors.Join(append(errs, fleet.Sleep(r.t.Context(), resetTime+slack))...)
}
