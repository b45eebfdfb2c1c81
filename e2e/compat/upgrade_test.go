package compat

import (
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/xdplb/xdplb/control/admin"
	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/lab"
	"github.com/xdplb/xdplb/lab/fleet"
	"github.com/xdplb/xdplb/lab/labtest"
	"github.com/xdplb/xdplb/lab/workload"
	"github.com/xdplb/xdplb/loader"
)

// replaceAgent changes a node's version, and checks that all that its dataplane knew has come through.
func (r *rig) replaceAgent(node *fleet.Node, binary string, stop func(*fleet.Node)) {
	r.t.Helper()
	status, before := r.awaitAgent(node), r.dump(node)
	stop(node)
	node.Binary = binary
	labtest.Check(r.t, node.StartAgent())

	now := r.awaitAgent(node)
	if now.Version == status.Version || now.Drained != status.Drained || now.Config != status.Config {
		r.t.Errorf("%s should have changed only its version, but went from\n%+v to\n%+v", node.Name(), status, now)
	}
	r.expectCarriedOver(node, before, r.dump(node))
	r.expectProgramsOnPinnedMaps(node)
}

func (r *rig) expectCarriedOver(node *fleet.Node, before, after loader.Dump) {
	r.t.Helper()
	lost := func(what string, was any) { r.t.Errorf("%s has lost %s: %+v", node.Name(), what, was) }
	if after.Identity.Instance != before.Identity.Instance {
		lost("its instance", before.Identity)
	}
	// Both versions change the sysctls of the VIPs' interface. They may differ about others.
	ofNIC := func(saved loader.SysctlsDump) bool { return saved.Interface.Name == node.NIC(0).Name() }
	if after.Memo.Drained != before.Memo.Drained || find(after.Memo.Sysctls, ofNIC) != find(before.Memo.Sysctls, ofNIC) {
		lost("its memo", before.Memo)
	}
	for reason, count := range before.Counters.Reasons {
		// The release does not show the counters that came after it.
		if now, shown := after.Counters.Reasons[reason]; shown && now < count {
			lost("the count of "+string(reason), count)
		}
	}
	for member, counts := range before.Counters.Backends {
		if now := after.Counters.Backends[member]; now.Packets < counts.Packets || now.Bytes < counts.Bytes || now.SYNs < counts.SYNs {
			lost("the counts of "+member.String(), counts)
		}
	}

	for _, client := range r.longLivedClients() {
		flowOf := func(dump loader.Dump) loader.Flow {
			flow := find(dump.Flows, func(f loader.Flow) bool { return f.Client == client })
			flow.ExpiresIn = 0
			return flow
		}
		if flowOf(after) != flowOf(before) {
			lost("a flow", flowOf(before))
		}
		// A short connection to another master can share the port, so it is enough that one socket has lasted.
		steerings := slices.DeleteFunc(slices.Clone(before.Steerings), func(s loader.SteeringDump) bool { return s.Client != client })
		lasted := func(s loader.SteeringDump) bool { return slices.Contains(after.Steerings, s) }
		if len(steerings) > 0 && !slices.ContainsFunc(steerings, lasted) {
			lost("a steered socket", steerings)
		}
	}
}

// find returns the zero value if nothing matches.
func find[T any](list []T, matches func(T) bool) (found T) {
	if i := slices.IndexFunc(list, matches); i >= 0 {
		return list[i]
	}
	return found
}

func (r *rig) longLivedClients() (clients []netip.AddrPort) {
	r.t.Helper()
	for _, l := range r.loads {
		for _, session := range labtest.Must(l.Snapshot())(r.t).Sessions {
			clients = append(clients, session.Local)
		}
	}
	return clients
}

func (r *rig) stopAgent(node *fleet.Node) {
	r.t.Helper()
	labtest.Check(r.t, node.StopAgent(r.t.Context()))
}

// downgradeThenStop is the documented way back.
func (r *rig) downgradeThenStop(node *fleet.Node) {
	r.t.Helper()
	r.run(node, present, "downgrade")
	r.stopAgent(node)
}

// killThenDowngrade is the way back from an agent that does not stop by itself.
func (r *rig) killThenDowngrade(node *fleet.Node) {
	r.t.Helper()
	labtest.Check(r.t, node.Agent.Kill())
	r.run(node, present, "downgrade")
}

// upgradeAndGoBack takes every node to the present build and back, one at a time. In between, the cluster must
// still follow a change, which it could not on tables that were left behind.
func (r *rig) upgradeAndGoBack(serving ...*fleet.Node) {
	r.t.Helper()
	released := map[*fleet.Node]kernelState{}
	for _, node := range r.Nodes {
		released[node] = r.kernelState(node)
		r.replaceAgent(node, present, r.stopAgent)
	}
	r.expectDrainFollowed(serving)

	for i, node := range r.Nodes {
		stop := r.downgradeThenStop
		if i == 1 {
			stop = r.killThenDowngrade
		}
		r.replaceAgent(node, r.release, stop)
		r.expectState(node, "after going back", r.kernelState(node).outline(), released[node].outline())
	}
	r.expectDrainFollowed(serving)
}

// expectDrainFollowed drains the last of the nodes for a while, by the command of the version that it does not run.
func (r *rig) expectDrainFollowed(serving []*fleet.Node) {
	r.t.Helper()
	last := serving[len(serving)-1]
	other := map[string]string{present: r.release, r.release: present}[last.Binary]
	r.run(last, other, "drain")
	r.expectServedBy(serving[:len(serving)-1]...)
	r.run(last, other, "undrain")
	r.expectServedBy(serving...)
}

func TestRollingUpgradeAndGoingBackLoseNothing(t *testing.T) {
	t.Parallel()
	for _, attach := range labtest.Variants(t, config.AttachNative, config.AttachGeneric, config.AttachTC) {
		t.Run(string(attach), func(t *testing.T) {
			r := newRig(t, dualStack(attach, config.ForwardingDirect))
			r.startMasters(100, 100, 100)
			r.startLoads(r.Client)

			// The drained master keeps its connections, and its own clients go to the others.
			serving, drained := r.masters[:2], r.masters[2]
			r.run(drained, r.release, "drain")
			r.expectServedBy(serving...)
			r.startLoads(drained.Host)
			r.upgradeAndGoBack(serving...)

			if len(r.dump(drained).Steerings) == 0 || len(labtest.Must(r.loads[0].Snapshot())(t).Sessions.ServedBy(drained.Name())) == 0 {
				t.Error("the drained master should have had steered sockets and connections")
			}
			r.expectNoLoss(serving...)
		})
	}
}

func TestNATFlowsOutliveAnUpgradeAndGoingBack(t *testing.T) {
	r := newRig(t, dualStack(config.AttachNative, config.ForwardingNAT))
	// Flows stay with their holder, so no other node may take the VIPs while its agent is replaced.
	r.startMasters(100, 0)
	r.startLoads(r.Client)
	r.upgradeAndGoBack(r.masters...)

	if len(r.dump(r.masters[0]).Flows) == 0 {
		t.Error("the holder should have had flows")
	}
	r.expectNoLoss(r.masters...)
}

// Only without NAT rules can the release serve a targetPort.
func TestSteeredConnectionsOutliveAnUpgradeAndGoingBack(t *testing.T) {
	const services = ", services: [{port: 6443, targetPort: 7443, check: {type: https}}]}"
	r := newRig(t, strings.ReplaceAll(dualStack(config.AttachNative, config.ForwardingDirect), "}", services))
	for range 2 {
		host := r.NextHost()
		host.Profile = lab.BareHost
		node := r.addMaster(host, r.release, 100)
		node.Backend = labtest.Must(workload.StartBackend(node.Host, workload.BackendConfig{Port: 7443}))(t)
		labtest.Check(t, node.StartAgent())
	}
	r.settle(r.masters...)
	r.startLoads(r.Client)
	r.upgradeAndGoBack(r.masters...)
	r.expectNoLoss(r.masters...)
}

func TestClientNodeKeepsItsConnectionsThroughAnUpgradeAndGoingBack(t *testing.T) {
	r := newRig(t, dualStack(config.AttachTC, config.ForwardingAuto))
	r.startMasters(100, 100)
	worker := r.startWorker(r.release)
	r.awaitStatus(worker, "all peers checked", func(s admin.Status) bool { return s.Condition == admin.Serving })
	r.startLoads(worker.Host)
	released := r.kernelState(worker)

	expectChecksFollowed := func() {
		labtest.Check(t, r.masters[1].Backend.SetReadyz(500))
		r.expectServedBy(r.masters[0])
		labtest.Check(t, r.masters[1].Backend.SetReadyz(200))
		r.expectServedBy(r.masters...)
	}
	r.replaceAgent(worker, present, r.stopAgent)
	expectChecksFollowed()
	r.replaceAgent(worker, r.release, r.downgradeThenStop)
	r.expectState(worker, "after going back", r.kernelState(worker).outline(), released.outline())
	expectChecksFollowed()

	if len(r.dump(worker).Steerings) == 0 {
		t.Error("the worker should have had steered sockets")
	}
	r.expectNoLoss(r.masters...)
}

func TestDowngradeRequestOutlastsAKilledAgentAndEndsWithARestart(t *testing.T) {
	r := newRig(t, dualStack(config.AttachTC, config.ForwardingAuto))
	node := r.addMaster(r.NextHost(), present, 100)
	bare := r.kernelState(node)
	r.run(node, present, "downgrade")
	r.expectState(node, "without a dataplane", r.kernelState(node), bare)

	labtest.Check(t, node.Start())
	r.awaitAgent(node)
	r.run(node, present, "downgrade")
	expectRequest := func(want bool) {
		t.Helper()
		warnings := r.awaitAgent(node).Warnings
		if slices.ContainsFunc(warnings, func(w string) bool { return strings.Contains(w, "xdplb downgrade") }) != want {
			t.Errorf("want a warning of the request: %t, got %q", want, warnings)
		}
	}
	expectRequest(true)

	labtest.Check(t, node.Agent.Kill())
	labtest.Check(t, node.StartAgent())
	expectRequest(true)

	r.stopAgent(node)
	labtest.Check(t, node.StartAgent())
	expectRequest(false)
	r.expectProgramsOnPinnedMaps(node)
}
