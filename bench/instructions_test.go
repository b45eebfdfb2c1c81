//go:build kernels

package main

import (
	_ "embed"
	"encoding/json"
	"math"
	"testing"

	"github.com/xdplb/xdplb/bench/report"
	"github.com/xdplb/xdplb/lab/labtest"
)

//go:embed testdata/instructions.json
var instructionBudgets []byte

// It runs in a guest whose clock advances a nanosecond for each instruction, so the machine's noise can't move it.
func TestEachPathTakesItsUsualInstructions(t *testing.T) {
	var usual map[report.Measure]float64
	labtest.Check(t, json.Unmarshal(instructionBudgets, &usual))

	labtest.Check(t, withForwardRig(func(rig *forwardRig) error {
		cases, err := rig.xdplbCases()
		for _, c := range cases {
			// Interrupts only add.
			full, empty := math.Inf(1), math.Inf(1)
			for range 3 {
				lapFull, lapEmpty, err := rig.lap(c, 4000)
				if err != nil {
					return err
				}
				full, empty = min(full, lapFull), min(empty, lapEmpty)
			}
			// A stable kernel's updates, and its hash tables' seeds, move the helpers' part a little.
			took, want := full-empty, usual[c.measure]
			t.Logf("%q: %.0f,", c.measure, took)
			if math.Abs(took-want) > 3+0.05*want {
				t.Errorf("%s takes %.0f instructions, and used to take %.0f: if that is meant, change bench/testdata/instructions.json", c.measure, took, want)
			}
		}
		return err
	}))
}
