package netfilter

import (
	"testing"

	"github.com/xdplb/xdplb/internal/kernel"
)

func TestWhichKernelsUndoSteering(t *testing.T) {
	for release, want := range map[string]bool{
		"5.14.0-503.el9.x86_64": true,
		"5.15.0-91-generic":     false,
		"6.1.0-18-amd64":        false,
		"6.6.58":                false,
		"6.7":                   true,
		"6.12.9+bpo-arm64":      true,
		"7.0.1":                 true,
		"unheard of":            true,
	} {
		if got := !steeringSurvivesNAT.Contains(kernel.Parse(release)); got != want {
			t.Errorf("%s: got %t", release, got)
		}
	}
}
