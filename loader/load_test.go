package loader

import (
	"testing"

	"github.com/xdplb/xdplb/lab/labtest"
)

func TestEveryProgramPassesTheVerifier(t *testing.T) {
	labtest.RequireRoot(t)
	d, err := Create()
	if err != nil {
		t.Fatal(err)
	}
	defer d.Close()

	for name := range must(loadSpec()).Programs {
		program, err := d.loadProgram(variant{name: name})
		if err != nil {
			t.Error(err)
			continue
		}
		if info, err := program.Info(); err == nil {
			steps, _ := info.VerifiedInstructions()
			t.Logf("%s: %d instructions verified", name, steps)
		}
		program.Close()
	}
}
