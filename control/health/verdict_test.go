package health

import (
	"context"
	"syscall"
	"testing"
)

func TestVerdict(t *testing.T) {
	attempts := map[rune]attempt{
		'p': pass(),
		'f': connectFailure(syscall.ECONNREFUSED),
		't': connectFailure(context.DeadlineExceeded),
		'n': connectFailure(syscall.EHOSTUNREACH),
	}
	// Each check is followed by a report of Healthy, Failed or Unreachable, or by none.
	for checks, want := range map[string]string{
		"ppp":    "H..",
		"fpp":    "F.H",
		"tpp":    "UFH",
		"pfpfpp": "HF...H",
		"ptptt":  "H...U",
		"ptf":    "H.F",
		"ftt":    "F.U",
		"fptpp":  "F...H",
		"pn":     "HU",
	} {
		var v verdict
		got := ""
		for _, check := range checks {
			switch {
			case !v.record(attempts[check]):
				got += "."
			case v.status.Healthy:
				got += "H"
			case v.status.Unreachable:
				got += "U"
			default:
				got += "F"
			}
		}
		if got != want {
			t.Errorf("checks %s: reports %s, want %s", checks, got, want)
		}
	}
}
