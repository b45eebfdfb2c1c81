package source

import (
	"context"
	"net/netip"
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"

	"github.com/xdplb/xdplb/control/admin"
	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/internal/agent"
	"github.com/xdplb/xdplb/lab/labtest"
	"github.com/xdplb/xdplb/loader/table"
)

// backendsByPort has the one backend of each configured service.
type backendsByPort map[uint16]plan.BackendView

var (
	servedVIP   = netip.MustParseAddr("10.0.0.10")
	listening   = plan.BackendView{State: table.StateReady, Listening: true}
	absent      = plan.BackendView{State: table.StateDraining, Cause: plan.CauseNotListening}
	outOfReach  = plan.BackendView{State: table.StateDraining, Cause: plan.CauseNoPath}
	apiAlone    = backendsByPort{6443: listening}
	withWeb     = backendsByPort{6443: listening, 80: listening}
	withoutWeb  = backendsByPort{6443: listening, 80: absent}
	tableWithIt = table.Table{VIPs: []table.VIP{{Address: servedVIP, Services: []table.Service{{Port: 6443}, {Port: 80}}}}}
)

func (backends backendsByPort) state() *agent.State {
	vip, view := config.VIP{Address: servedVIP}, plan.VIPView{Address: servedVIP}
	for port, backend := range backends {
		vip.Services = append(vip.Services, config.Service{Port: port, TargetPort: port})
		view.Services = append(view.Services, plan.ServiceView{Port: port, Configured: true, Backends: []plan.BackendView{backend}})
	}
	return &agent.State{Facts: agent.Facts{Settings: &agent.Settings{Config: config.Config{VIPs: []config.VIP{vip}}}}, Views: []plan.VIPView{view}}
}

// conditionAfter lives through the steps as one agent, and returns its last verdict.
func conditionAfter(t *testing.T, path string, adopted table.Table, steps ...backendsByPort) (condition admin.Condition) {
	synctest.Test(t, func(t *testing.T) {
		ctx, stop := context.WithCancel(t.Context())
		defer stop()
		served := NewServed(path, steps[0].state().Settings.Config, adopted)
		go func() { _ = served.Run(ctx) }()
		for _, step := range steps {
			served.Follow(step.state())
			synctest.Wait()
		}
		status := admin.Status{VIPs: []admin.VIP{{VIPView: steps[len(steps)-1].state().Views[0]}}}
		served.Describe(&status)
		status.Judge()
		condition = status.Condition
	})
	return condition
}

func TestOnlyAServiceThatNeverHadABackendIsAwaited(t *testing.T) {
	type life = []backendsByPort
	for name, row := range map[string]struct {
		earlier, present life
		adopted          table.Table
		want             admin.Condition
	}{
		"installed with it":         {present: life{withoutWeb}, want: admin.Degraded},
		"added by a reload":         {present: life{apiAlone, withoutWeb}, want: admin.Degraded},
		"added with a restart":      {earlier: life{apiAlone}, present: life{withoutWeb}, want: admin.Degraded},
		"awaited before a restart":  {earlier: life{withoutWeb}, present: life{withoutWeb}, adopted: tableWithIt, want: admin.Degraded},
		"removed and added again":   {present: life{withWeb, apiAlone, withoutWeb}, want: admin.Degraded},
		"its backend comes":         {present: life{withoutWeb, withWeb}, want: admin.Serving},
		"lost":                      {present: life{withoutWeb, withWeb, withoutWeb}, want: admin.Down},
		"lost before a reboot":      {earlier: life{withWeb}, present: life{withoutWeb}, want: admin.Down},
		"left by an older agent":    {present: life{withoutWeb}, adopted: tableWithIt, want: admin.Down},
		"no path to its backend":    {present: life{{6443: listening, 80: outOfReach}}, want: admin.Down},
		"nothing else on the VIP":   {present: life{{80: absent, 81: absent}}, want: admin.Down},
		"it is the API that is new": {present: life{{6443: absent, 80: listening}}, want: admin.Down},
	} {
		path := filepath.Join(t.TempDir(), "state", "served.json")
		if row.earlier != nil {
			conditionAfter(t, path, table.Table{}, row.earlier...)
		}
		if got := conditionAfter(t, path, row.adopted, row.present...); got != row.want {
			t.Errorf("%s: got %s, want %s", name, got, row.want)
		}
	}
}

func TestWithoutAUsableListOnlyWhatIsAddedLaterIsAwaited(t *testing.T) {
	// The second reads as missing, and can't be written.
	damaged, dangling := filepath.Join(t.TempDir(), "served.json"), filepath.Join(t.TempDir(), "state")
	labtest.Check(t, os.WriteFile(damaged, []byte(`["10.0.0.`), 0o600))
	labtest.Check(t, os.Symlink("nothing", dangling))
	for _, path := range []string{damaged, filepath.Join(dangling, "served.json")} {
		if got := conditionAfter(t, path, table.Table{}, withoutWeb); got != admin.Down {
			t.Errorf("%s: a service that may have been lost is %s", path, got)
		}
		if got := conditionAfter(t, path, table.Table{}, apiAlone, withoutWeb); got != admin.Degraded {
			t.Errorf("%s: a service that was just added is %s", path, got)
		}
	}
}
