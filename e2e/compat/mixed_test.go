package compat

import (
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/xdplb/xdplb/control/admin"
	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/lab"
	"github.com/xdplb/xdplb/lab/fleet"
	"github.com/xdplb/xdplb/lab/labtest"
	"github.com/xdplb/xdplb/lab/workload"
	"github.com/xdplb/xdplb/loader/table"
)

func TestMixedClusterFailsOver(t *testing.T) {
	t.Parallel()
	for name, releaseHolds := range map[string]bool{"from the release": true, "from the present build": false} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, dualStack(config.AttachNative, config.ForwardingAuto))
			holders, others := present, r.release
			if releaseHolds {
				holders, others = others, holders
			}
			// Only the other version is left to take the VIPs, and to end the holder's connections by its list.
			for _, master := range []struct {
				binary   string
				priority config.Priority
			}{{holders, 200}, {others, 150}, {others, 100}} {
				host := r.NextHost()
				host.Profile = lab.NodeWithoutFirewall // Behind a firewall, the release can't reach idle clients.
				labtest.Check(t, r.addMaster(host, master.binary, master.priority).Start())
			}
			holder, survivors := r.masters[0], r.masters[1:]
			r.settle(r.masters...)
			r.awaitHolder(holder, survivors...)
			r.startLoads(r.Client)
			r.expectServedBy(r.masters...)
			r.expectServedBy(r.masters...) // By now the holder has shared its list of connections.

			cut := time.Now()
			labtest.Check(t, holder.PowerOff())
			r.awaitHolder(survivors[0], survivors[1:]...)
			r.expectServedBy(survivors...)
			failedOver := time.Now()
			r.awaitResets(holder.Name())

			labtest.Check(t, holder.Boot())
			r.settle(r.masters...)
			r.expectServedBy(r.masters...)
			for _, l := range r.loads {
				report := labtest.Must(l.Stop())(t)
				t.Logf("%s: new connections failed for %s", l.name, report.Attempts.Outage().Round(time.Millisecond))
				// One that was under way at the cut may have gone with the holder.
				failedApart := func(a workload.Attempt) bool { return a.Start.Add(a.Duration).Before(cut) || a.Start.After(failedOver) }
				if attempt := find(report.Attempts.Failed(), failedApart); !attempt.Start.IsZero() {
					t.Errorf("%s: a connection failed apart from the failover: %v", l.name, attempt)
				}
				if kept := report.Sessions.NotServedBy(holder.Name()); len(kept) == 0 || len(kept.Broken()) > 0 {
					t.Errorf("%s: want all connections to the survivors intact: %v", l.name, kept)
				}
			}
		})
	}
}

// awaitResets waits until all of a dead backend's clients have been reset, the idle ones too.
func (r *rig) awaitResets(dead string) {
	r.t.Helper()
	for _, l := range r.loads {
		labtest.Eventually(r.t, func() error {
			orphans := labtest.Must(l.Snapshot())(r.t).Sessions.ServedBy(dead)
			if len(orphans.Idle()) == 0 || len(orphans.Intact()) > 0 {
				return fmt.Errorf("%s: want idle connections to %s, and all reset: %v", l.name, dead, orphans)
			}
			return nil
		})
	}
}

func TestOnlyAMemberOfTheReleaseGetsNATBehindAPortFilter(t *testing.T) {
	r := newRig(t, dualStack(config.AttachTC, config.ForwardingAuto))
	holder, other := r.addMaster(r.NextHost(), present, 100), r.addMaster(r.NextHost(), r.release, 0)
	labtest.Must(other.NIC(0).RestrictSources(fleet.VIP, fleet.VIP6))(t)
	labtest.Check(t, errors.Join(holder.Start(), other.Start()))
	awaitPath := func(path plan.Path, cause plan.Cause) {
		t.Helper()
		r.awaitStatus(holder, fmt.Sprint("the path ", path), func(s admin.Status) bool {
			return len(s.VIPs) > 0 && !slices.ContainsFunc(s.VIPs, func(vip admin.VIP) bool {
				return len(vip.Services) == 0 || !slices.ContainsFunc(vip.Services[0].Backends, func(b plan.BackendView) bool {
					return b.Path == path && b.PathCause == cause && b.State == table.StateReady
				})
			})
		})
	}
	awaitPath(plan.PathNAT, plan.CauseReleased)
	released := r.kernelState(other)
	r.startLoads(r.Client)

	r.replaceAgent(other, present, r.stopAgent)
	awaitPath(plan.PathTunnel, plan.CauseFiltered)
	r.expectNoLoss(r.masters...)

	r.loads = nil
	r.replaceAgent(other, r.release, r.downgradeThenStop)
	r.expectState(other, "after going back", r.kernelState(other).outline(), released.outline())
	awaitPath(plan.PathNAT, plan.CauseReleased)
}

// The release would take a UDP service for one of TCP, and here for the apiserver's, which no socket serves.
func TestAUDPServiceDoesNotMisleadTheRelease(t *testing.T) {
	const services = "probeInterval: 100ms\ngoneAfter: 4s\nvips:\n  - {address: 10.0.0.10, services: [%[1]s{port: 6443}]}\n  - {address: 'fd00::10', services: [%[1]s{port: 6443}]}\n"
	r := newRig(t, fmt.Sprintf(services, ""))
	holder, upgraded := r.addMaster(r.NextHost(), r.release, 200), r.addMaster(r.NextHost(), present, 100)
	labtest.Check(t, upgraded.Configure(fmt.Sprintf(services, "{port: 6443, protocol: udp}, {port: 53, protocol: udp}, ")))
	labtest.Check(t, errors.Join(holder.Start(), upgraded.Start()))
	r.settle(holder)
	r.awaitHolder(holder, upgraded)
	r.startLoads(r.Client)
	r.expectServedBy(r.masters...)
	if status := r.awaitAgent(holder); len(status.VIPs[0].Services) != 1 {
		t.Errorf("the release sees these services: %+v", status.VIPs[0].Services)
	}
}
