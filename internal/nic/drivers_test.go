package nic

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/xdplb/xdplb/internal/kernel"
)

func rowOf(d Driver) string {
	auto, jumbo := "tc", "no"
	if d.Harmless {
		auto = "native"
	}
	if d.fragsSince != (kernel.Version{}) {
		jumbo = fmt.Sprintf("from Linux %d.%d", d.fragsSince[0], d.fragsSince[1])
	}
	return fmt.Sprintf("| %s | %s | %s | %s |\n", d.Name, auto, d.Remark, jumbo)
}

func TestDocsHaveTheTableOfDrivers(t *testing.T) {
	page, err := os.ReadFile("../../docs/attaching.md")
	if err != nil {
		t.Fatal(err)
	}
	want := "|---|\n"
	for _, d := range drivers {
		want += rowOf(d)
	}
	want += rowOf(LookupDriver("any other")) + "\n"
	if !strings.Contains(string(page), want) {
		t.Errorf("docs/attaching.md lacks this table:\n%s", want)
	}
}

func runOn(t *testing.T, release string) {
	actual := runningKernel
	t.Cleanup(func() { runningKernel = actual })
	runningKernel = func() kernel.Version { return kernel.Parse(release) }
}

func TestWhatDependsOnTheKernel(t *testing.T) {
	for release, want := range map[string]struct{ vmxnet3Corrupts, iceTakesFrags bool }{
		"5.14.0-570.el9.x86_64":      {true, false},
		"6.1.0-59-amd64":             {true, false},
		"6.3-rc1":                    {true, true},
		"6.12.25":                    {true, true},
		"6.12.26+deb12-cloud-amd64":  {false, true},
		"6.12.122+deb12-cloud-amd64": {false, true},
		"6.14.0-27-generic":          {true, true},
		"7.0.0":                      {false, true},
		"unreadable":                 {true, false},
	} {
		runOn(t, release)
		if got := LookupDriver("vmxnet3").Corrupts(); got != want.vmxnet3Corrupts {
			t.Errorf("on %s, vmxnet3 corrupts: %t", release, got)
		}
		if got := LookupDriver("virtio_net").TrapsJumbo(); got == want.iceTakesFrags { // Both changed in 6.3.
			t.Errorf("on %s, virtio_net traps jumbo frames: %t", release, got)
		}
		ice := Interface{Ports: []Port{{Driver: LookupDriver("ice")}}}
		if got := ice.TakesFrags(); got != want.iceTakesFrags {
			t.Errorf("on %s, ice takes frags: %t", release, got)
		}
	}
}
