package doctor

import (
	"net/netip"
	"strings"
	"testing"
	"unicode"

	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/loader/table"
)

func TestTextFromOthersStaysOneBoundedLine(t *testing.T) {
	hostile := "\x1b[2J\nok" + strings.Repeat("x", 10_000)
	findings := append(new(exam).compare(topic{Peer, hostile}, plan.Report{ID: table.MemberID{Addr: table.Faraway()[0]}, Version: hostile, Config: hostile}),
		judgeUnready(topic{check: Backend}, hostile))
	if len(findings) != 3 {
		t.Fatalf("want three findings: %v", findings)
	}
	for _, f := range findings {
		if text := f.Subject + f.Summary; strings.ContainsFunc(text, unicode.IsControl) || len(text) > maxSubjectSize+maxSummarySize {
			t.Errorf("not safe to print: %q", text)
		}
	}
}

func TestServiceIsJudgedByTheBackendsThatAreMeantToListen(t *testing.T) {
	ready := plan.BackendView{State: table.StateReady, Listening: true}
	worker := plan.BackendView{State: table.StateDraining, Reason: "connection refused"}
	failing := func(reason string) plan.BackendView {
		return plan.BackendView{State: table.StateDraining, Listening: true, Reason: reason}
	}
	for name, test := range map[string]struct {
		backends           []plan.BackendView
		warnings, problems int
	}{
		"a master and a worker": {backends: []plan.BackendView{ready, worker}},
		"only workers":          {backends: []plan.BackendView{worker, worker}, problems: 1},
		"a dead master":         {backends: []plan.BackendView{ready, {State: table.StateGone}}, warnings: 1},
		"a failing check":       {backends: []plan.BackendView{failing("/401: 500, etcd failed")}, warnings: 1},
		"a forbidden check":     {backends: []plan.BackendView{ready, failing("/readyz: 403; if this lasts")}, problems: 1},
	} {
		report := Report{judgeService(table.TCP.At(netip.MustParseAddrPort("10.0.0.10:6443")), test.backends)}
		if report.Count(Warning) != test.warnings || report.Count(Problem) != test.problems {
			t.Errorf("%s: want %d warnings and %d problems: %v", name, test.warnings, test.problems, report)
		}
	}
}
