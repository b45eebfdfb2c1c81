package health

import (
	"context"
	"syscall"
	"testing"

	"github.com/xdplb/xdplb/control/config"
)

// reportsOf has each of the checks followed by a report of Healthy, Failed or Unreachable, or by none.
func reportsOf(check config.Check, checks string) (reports string) {
	attempts := map[rune]attempt{
		'p': pass(),
		'f': connectFailure(syscall.ECONNREFUSED),
		't': connectFailure(context.DeadlineExceeded),
		'n': connectFailure(syscall.EHOSTUNREACH),
	}
	v := verdict{check: check}
	for _, letter := range checks {
		switch {
		case !v.record(attempts[letter]):
			reports += "."
		case v.status.Healthy:
			reports += "H"
		case v.status.Unreachable:
			reports += "U"
		default:
			reports += "F"
		}
	}
	return reports
}

func TestVerdict(t *testing.T) {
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
		if got := reportsOf(config.Check{}, checks); got != want {
			t.Errorf("checks %s: reports %s, want %s", checks, got, want)
		}
	}
}

func TestRiseAndFall(t *testing.T) {
	for _, row := range []struct {
		rise, fall   uint8
		checks, want string
	}{
		{1, 1, "fptt", "FH.U"},
		{3, 1, "fppfppp", "F.....H"},
		{2, 2, "ptt", "H.U"},
		{2, 2, "pft", "H.U"},
		{2, 3, "f", "F"},
		{2, 3, "pffpfff", "H.....F"},
		{2, 3, "pttt", "H..U"},
		{2, 3, "ptnf", "H..F"},
	} {
		if got := reportsOf(config.Check{Rise: row.rise, Fall: row.fall}, row.checks); got != row.want {
			t.Errorf("rise %d, fall %d, checks %s: reports %s, want %s", row.rise, row.fall, row.checks, got, row.want)
		}
	}
}
