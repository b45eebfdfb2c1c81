package compat

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/xdplb/xdplb/control/admin"
	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/lab"
	"github.com/xdplb/xdplb/lab/fleet"
	"github.com/xdplb/xdplb/lab/labtest"
)

// withVIPs returns a config with four services on each VIP, which takes nobody for Gone while a test runs.
func withVIPs(count int) string {
	var text strings.Builder
	text.WriteString("probeInterval: 200ms\ngoneAfter: 60s\nvips:\n")
	for i := range count {
		fmt.Fprintf(&text, "  - {address: 10.0.0.%d, services: [{port: 6443}, {port: 6444}, {port: 6445}, {port: 6446}]}\n", 200+i)
	}
	return text.String()
}

func TestReportsGoRoundABrokenPathInAMixedCluster(t *testing.T) {
	t.Parallel()
	for name, test := range map[string]struct {
		vips int
		// The path between the first and the last is broken.
		isRelease [3]bool
	}{
		"large, between two of the release": {config.MaxVIPs, [3]bool{true, false, true}},
		"large, between the versions":       {config.MaxVIPs, [3]bool{true, false, false}},
		"small, between two of the release": {1, [3]bool{true, false, true}},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, withVIPs(test.vips))
			for _, isRelease := range test.isRelease {
				binary := present
				if isRelease {
					binary = r.release
				}
				labtest.Check(t, r.addMaster(r.NextHost(), binary, 100).Start())
			}
			for _, node := range r.masters {
				r.awaitStatus(node, "three members with agents", func(s admin.Status) bool {
					absent := func(member plan.MemberView) bool { return !member.Live || !member.Agent }
					return len(s.VIPs) > 0 && len(s.VIPs[0].Members) == 3 && !slices.ContainsFunc(s.VIPs[0].Members, absent)
				})
			}

			first, last := r.masters[0], r.masters[2]
			labtest.Must(r.Lab.Partition([]*lab.Host{first.Host}, []*lab.Host{last.Host}))(t)
			r.expectDrainsSeen(first, last)
			r.expectDrainsSeen(last, first)
		})
	}
}

// expectDrainsSeen drains and undrains a node more often than the members' syncs, every half minute,
// could tell of within one wait.
func (r *rig) expectDrainsSeen(author, observer *fleet.Node) {
	r.t.Helper()
	commands := []string{"drain", "undrain", "drain", "undrain"}
	r.run(author, author.Binary, commands[0])
	labtest.Eventually(r.t, func() error {
		status, err := observer.Status(r.t.Context())
		if err != nil {
			return err
		}
		upToDate := func(member plan.MemberView) bool {
			return member.ID.Addr == author.Addr() && member.Drained == (commands[0] == "drain")
		}
		if slices.ContainsFunc(status.VIPs[0].Members, upToDate) {
			commands = commands[1:]
			if len(commands) == 0 {
				return nil
			}
			r.run(author, author.Binary, commands[0])
		}
		return fmt.Errorf("%s has yet to see %v on %s", observer.Name(), commands, author.Name())
	})
}
