//go:build kernels

package kernels

import (
	"context"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/xdplb/xdplb/lab/labtest"
	"github.com/xdplb/xdplb/lab/vm"
)

var only = flag.String("only", "", "run only the listed tests that match this `pattern`")

// A suite is some of one package's tests.
type suite struct {
	directory string
	// tests are exact names, which may go on to a subtest.
	tests []string
}

func (s suite) program() string { return filepath.Base(s.directory) + ".test" }

func (s suite) chosen() []string {
	pattern := regexp.MustCompile(*only)
	return slices.DeleteFunc(slices.Clone(s.tests), func(name string) bool { return !pattern.MatchString(name) })
}

// command runs the tests one by one, since a guest has one CPU.
func (s suite) command() string {
	var patterns []string
	for _, name := range s.chosen() {
		patterns = append(patterns, "^"+strings.ReplaceAll(regexp.QuoteMeta(name), "/", "$/^")+"$")
	}
	if patterns == nil {
		return ""
	}
	return fmt.Sprintf("%s -test.v -test.parallel=1 -test.timeout=10m -test.run='%s' || status=1\n",
		s.program(), strings.Join(patterns, "|"))
}

// A guest is one boot, and what runs in it.
type guest struct {
	source vm.Source
	// modules are loaded at boot, and onDemand are left for the kernel to load.
	modules, onDemand []string
	// cables is how many the suites take between them: none is used twice.
	cables     int
	nearModels map[int]string
	suites     []suite
}

func (g guest) script() (script string, wanted []string) {
	// Property tests get a few cases, and no directory in which to keep a failed one.
	script = "export RAPID_CHECKS=10 RAPID_NOFAILFILE=true XDPLB_TEST_PRIVILEGED=1 XDPLB_TEST_BINARY=/bin/xdplb\nstatus=0\n"
	for _, s := range g.suites {
		script += s.command()
		wanted = append(wanted, s.chosen()...)
	}
	return script + "exit $status\n", wanted
}

func TestOnOtherKernels(t *testing.T) {
	chosen := slices.DeleteFunc(slices.Clone(guests), func(g guest) bool {
		_, wanted := g.script()
		return len(wanted) == 0
	})
	if len(chosen) == 0 {
		t.Fatalf("no listed test matches %q", *only)
	}

	for _, g := range chosen {
		t.Run(g.source.Series+"-"+string(g.source.Architecture), func(t *testing.T) {
			t.Parallel()
			ctx := beforeDeadline(t)
			script, wanted := g.script()
			machine := vm.Guest{
				Kernel:  labtest.Must(g.source.Fetch(ctx))(t),
				Modules: g.modules, OnDemand: g.onDemand,
				Cables: g.cables, NearModels: g.nearModels,
				Programs: g.buildPrograms(t), Script: script,
			}
			printed, err := machine.Run(ctx)
			t.Logf("on Linux %s:\n%s", machine.Kernel.Release, regexp.MustCompile(`(?m)^=== .*\n`).ReplaceAllString(printed, ""))
			if err != nil {
				t.Error(err)
			}
			expectPassed(t, printed, wanted)
		})
	}
}

// beforeDeadline leaves time to show what a guest that hangs has printed.
func beforeDeadline(t *testing.T) context.Context {
	deadline, limited := t.Deadline()
	if !limited {
		return t.Context()
	}
	ctx, cancel := context.WithDeadline(t.Context(), deadline.Add(-10*time.Second))
	t.Cleanup(cancel)
	return ctx
}

func expectPassed(t *testing.T, printed string, tests []string) {
	t.Helper()
	for _, name := range tests {
		if !strings.Contains(printed, "--- PASS: "+name+" (") {
			t.Errorf("%s did not pass, or no longer exists", name)
		}
	}
	for _, skipped := range regexp.MustCompile(`--- SKIP: (\S+)`).FindAllStringSubmatch(printed, -1) {
		t.Errorf("%s was skipped", skipped[1])
	}
}

// building makes the guests take turns, so that each finds the others' packages compiled.
var building sync.Mutex

func (g guest) buildPrograms(t *testing.T) (programs []string) {
	t.Helper()
	building.Lock()
	defer building.Unlock()
	directory := t.TempDir()
	build := func(program, source string, verb ...string) {
		programs = append(programs, filepath.Join(directory, program))
		command := exec.CommandContext(t.Context(), "go",
			append(verb, "-trimpath", "-tags=kernels", "-ldflags=-s", "-o", filepath.Join(directory, program), "../../"+source)...)
		command.Env = append(os.Environ(), "CGO_ENABLED=0", "GOARCH="+string(g.source.Architecture))
		if output, err := command.CombinedOutput(); err != nil {
			t.Fatalf("build %s: %v\n%s", program, err, output)
		}
	}
	build("xdplb", "cmd/xdplb", "build")
	for _, s := range g.suites {
		built := slices.Contains(programs, filepath.Join(directory, s.program()))
		if len(s.chosen()) > 0 && !built {
			build(s.program(), s.directory, "test", "-c", "-vet=off")
		}
	}
	return programs
}
