package compat

import (
	"errors"
	"fmt"
	"maps"
	"strings"
	"testing"
	"time"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/vishvananda/netlink"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/lab"
	"github.com/xdplb/xdplb/lab/fleet"
	"github.com/xdplb/xdplb/lab/labtest"
	"github.com/xdplb/xdplb/lab/workload"
)

// The loader's tests interrupt a migration at each of its steps. These put the real release on what is left.

func TestReleaseTakesOverFromAnUpgradeThatFailsToStart(t *testing.T) {
	r := newRig(t, dualStack(config.AttachTC, config.ForwardingDirect))
	r.startMasters(100, 100)
	r.startLoads(r.Client)
	node := r.masters[0]
	conn := r.dial(node)
	r.attachForeignXDP(node)
	released := r.kernelState(node)

	// The agent finds the XDP hook taken only after it has migrated.
	r.stopAgent(node)
	result := labtest.Must(node.Run(t.Context(), lab.Cmd(present, "run", "--attach", "generic")))(t)
	left := r.kernelState(node)
	if result.ExitCode == 0 || !strings.Contains(result.Stderr, "another XDP program") || maps.Equal(left.Programs, released.Programs) {
		t.Fatalf("want a failure after the migration, got %+v", result)
	}
	r.expectState(node, "after the failure", left.outline(), released.outline())
	r.expectServingWithoutAgent(conn)

	labtest.Check(t, node.StartAgent())
	r.awaitAgent(node)
	r.expectProgramsOnPinnedMaps(node)
	r.expectDrainFollowed(r.masters)
	r.expectNoLoss(r.masters...)
}

// dial returns a connection through the VIP to a node's backend.
func (r *rig) dial(node *fleet.Node) (conn *workload.Conn) {
	r.t.Helper()
	labtest.Eventually(r.t, func() (err error) {
		if conn, err = workload.Dial(r.Client, fleet.API, 0); err == nil && conn.Backend != node.Name() {
			err = errors.Join(fmt.Errorf("want %s, got %s", node.Name(), conn.Backend), conn.Close())
		}
		return err
	})
	r.t.Cleanup(func() { _ = conn.Close() })
	return conn
}

// expectServingWithoutAgent checks that the first master keeps its connections, while new ones go to the others.
func (r *rig) expectServingWithoutAgent(toFirst *workload.Conn) {
	r.t.Helper()
	r.expectServedBy(r.masters[1:]...)
	labtest.Check(r.t, toFirst.SetDeadline(time.Now().Add(10*time.Second)))
	labtest.Check(r.t, toFirst.Ping())
}

func (r *rig) attachForeignXDP(node *fleet.Node) {
	r.t.Helper()
	const xdpPass, genericMode = 2, 2
	passAll := asm.Instructions{asm.Mov.Imm(asm.R0, xdpPass), asm.Return()}
	program := labtest.Must(ebpf.NewProgram(&ebpf.ProgramSpec{Type: ebpf.XDP, Instructions: passAll}))(r.t)
	defer program.Close()
	labtest.Check(r.t, node.Do(func() error {
		device, err := netlink.LinkByName(node.NIC(0).Name())
		if err != nil {
			return err
		}
		return netlink.LinkSetXdpFdWithFlags(device, program.FD(), genericMode)
	}))
}

func TestEitherVersionTakesOverFromAnAgentKilledWhileMigrating(t *testing.T) {
	r := newRig(t, dualStack(config.AttachNative, config.ForwardingDirect))
	r.startMasters(100, 100)
	r.startLoads(r.Client)
	node := r.masters[0]
	conn := r.dial(node)
	released, releasedLayout := r.kernelState(node), r.dump(node).Identity.Layout

	for _, successor := range []string{r.release, present} {
		r.stopAgent(node)
		node.Binary = present
		r.killOnFirstSwap(node)
		r.expectServingWithoutAgent(conn)

		// A busy machine may let the agent finish before the signal comes.
		layout := r.dump(node).Identity.Layout
		t.Logf("the agent left layout %d", layout)
		if successor == r.release && layout != releasedLayout {
			r.run(node, present, "downgrade")
		}
		node.Binary = successor
		labtest.Check(t, node.StartAgent())
		r.awaitAgent(node)
		r.expectProgramsOnPinnedMaps(node)
		if successor == r.release {
			r.expectState(node, "under the release", r.kernelState(node).outline(), released.outline())
		}
	}
	r.expectDrainFollowed(r.masters)
	r.expectNoLoss(r.masters...)
}

// killOnFirstSwap starts an agent, and kills it once it has replaced the XDP program.
func (r *rig) killOnFirstSwap(node *fleet.Node) {
	r.t.Helper()
	handle := labtest.Must(node.Netlink())(r.t)
	defer handle.Close()
	program := func() uint32 { return labtest.Must(handle.LinkByName(node.NIC(0).Name()))(r.t).Attrs().Xdp.ProgId }

	before, deadline := program(), time.Now().Add(time.Minute)
	labtest.Check(r.t, node.StartAgent())
	for program() == before {
		if time.Now().After(deadline) {
			r.t.Fatal("the XDP program was never replaced")
		}
		time.Sleep(time.Millisecond)
	}
	labtest.Check(r.t, node.Agent.Kill())
}
