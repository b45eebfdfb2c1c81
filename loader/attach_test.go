package loader

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime/debug"
	"slices"
	"strings"
	"testing"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/cilium/ebpf/link"
	"github.com/safchain/ethtool"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/xdplb/xdplb/loader/table"
)

// A node has a pinned dataplane that forwards on a wire.
type node struct {
	*Dataplane
	*wire
	directory Pins
}

func newNode(t *testing.T, clsact bool) *node {
	t.Helper()
	n := &node{Dataplane: create(t), wire: newWire(t, "eth0"), directory: Pins(filepath.Join(mount(t, "bpf"), "xdplb"))}
	n.withoutTCX = clsact
	check(t, n.Commit(n.table(ipv4, forwarded)))
	check(t, n.Pin(n.directory))
	t.Cleanup(func() { _ = n.Close() })
	return n
}

func startNode(t *testing.T, h attachKind) *node {
	t.Helper()
	n := newNode(t, h.clsact)
	n.attach(t, h.Mode, true)
	return n
}

func (n *node) attach(t *testing.T, mode Mode, wantChange bool) {
	t.Helper()
	changed, err := n.Attach(n.ifindex, mode)
	check(t, err)
	equal(t, "changed", changed, wantChange)
	equal(t, "mode", n.PinnedMode(n.ifindex), mode)
	n.expectForwarding(t)
}

// restart hands the dataplane to a new agent.
func (n *node) restart(t *testing.T) {
	t.Helper()
	check(t, n.Close())
	d, err := Open(n.directory)
	check(t, err)
	d.withoutTCX = n.withoutTCX
	n.Dataplane = d
}

func (n *node) sent() BackendCounters { return must(n.Counters()).Backends[member(hostSelf+1)] }

// hooks is what the kernel itself says is on an interface.
type hooks struct {
	XDP     ebpf.ProgramID
	XDPMode uint32
	TC      []ebpf.ProgramID
	Clsact  bool
}

func (w *wire) hooks() (h hooks) {
	if xdp := must(netlink.LinkByIndex(int(w.ifindex))).Attrs().Xdp; xdp != nil {
		h.XDP, h.XDPMode = ebpf.ProgramID(xdp.ProgId), xdp.AttachMode
	}
	if haveTCX() {
		h.TC = attached(int(w.ifindex), ebpf.AttachTCXIngress)
	}
	for _, filter := range must(netlink.FilterList(w.device, netlink.HANDLE_MIN_INGRESS)) {
		if bpf, ok := filter.(*netlink.BpfFilter); ok {
			h.TC = append(h.TC, ebpf.ProgramID(bpf.Id))
		}
	}
	h.Clsact = slices.ContainsFunc(must(netlink.QdiscList(w.device)), func(q netlink.Qdisc) bool { return q.Type() == "clsact" })
	return h
}

func attached(target int, kind ebpf.AttachType) (ids []ebpf.ProgramID) {
	for _, program := range must(link.QueryPrograms(link.QueryOptions{Target: target, Attach: kind})).Programs {
		ids = append(ids, program.ID)
	}
	return ids
}

func (h hooks) names() string {
	names := programName(h.XDP) + map[uint32]string{1: "@native ", 2: "@generic "}[h.XDPMode]
	for _, id := range h.TC {
		names += programName(id) + " "
	}
	return strings.TrimSpace(names)
}

var programsOf = map[Mode]string{Native: "xdplb_xdp@native xdplb_steer", Generic: "xdplb_xdp@generic xdplb_steer", TC: "xdplb_tc"}

var errInjected = errors.New("injected failure")

// failEachStep makes an action fail at its first step, then its second, and so on until it succeeds.
func failEachStep(t *testing.T, d *Dataplane, action func() error, betweenSteps, afterFailure func()) {
	t.Helper()
	defer func() { d.beforeStep = func() error { return nil } }()
	for failing := 0; ; failing++ {
		step := -1
		d.beforeStep = func() error {
			betweenSteps()
			if step++; step == failing {
				return errInjected
			}
			return nil
		}
		err := action()
		if err == nil && failing > 1 && step < failing {
			return
		}
		if !errors.Is(err, errInjected) {
			t.Fatalf("with a failure at step %d, the result is %v", failing, err)
		}
		afterFailure()
	}
}

func TestFailureAtAnyStepLeavesTheOldProgramsServing(t *testing.T) {
	eachAttachKind(t, func(t *testing.T, from attachKind) {
		n := startNode(t, from)
		for _, to := range modes {
			n.restart(t)
			before := n.hooks()
			failEachStep(t, n.Dataplane,
				func() error { _, err := n.Attach(n.ifindex, to); return err },
				func() { n.expectForwarding(t) },
				func() {
					equal(t, "hooks", n.hooks(), before)
					equal(t, "pinned mode", n.PinnedMode(n.ifindex), from.Mode)
					n.expectForwarding(t)
				})

			after := n.hooks()
			equal(t, "programs", after.names(), programsOf[to])
			if after.TC[0] == before.TC[0] {
				t.Errorf("from %s to %s, the old tc program remains", from, to)
			}
			n.attach(t, to, false)
			n.attach(t, from.Mode, to != from.Mode)
		}
	})
}

func TestFailedFirstAttachmentLeavesNothing(t *testing.T) {
	eachAttachKind(t, func(t *testing.T, h attachKind) {
		n := newNode(t, h.clsact)
		failEachStep(t, n.Dataplane, func() error { _, err := n.Attach(n.ifindex, h.Mode); return err }, func() {}, func() {
			equal(t, "hooks", n.hooks(), hooks{})
			equal(t, "pinned links", len(must(os.ReadDir(n.directory.links()))), 0)
		})
	})
}

func cgroupPrograms(cgroup string) (ids []ebpf.ProgramID) {
	directory := must(os.Open(cgroup))
	defer directory.Close()
	for _, p := range slices.Concat(connectPrograms, datagramPrograms) {
		ids = append(ids, attached(int(directory.Fd()), p.attach)...)
	}
	return ids
}

func TestConnectHookIsUpgradedRepairedAndRemoved(t *testing.T) {
	n, cgroup := newNode(t, false), newCgroup(t)
	for range 2 {
		before := cgroupPrograms(cgroup)
		failEachStep(t, n.Dataplane, func() error { _, err := n.AttachConnectHook(cgroup); return err }, func() {},
			func() { equal(t, "programs", cgroupPrograms(cgroup), before) })
		equal(t, "changed when repeated", must(n.AttachConnectHook(cgroup)), false)

		n.restart(t)
		if after := cgroupPrograms(cgroup); len(after) != len(connectPrograms) || slices.Equal(after, before) {
			t.Fatalf("programs went from %v to %v", before, after)
		}
	}

	must(n.AttachConnectHook(cgroup))
	detachByForce(t, filepath.Join(n.directory.links(), bpfProgXdplbConnect4))
	equal(t, "changed by repair", must(n.AttachConnectHook(cgroup)), true)
	equal(t, "programs", len(cgroupPrograms(cgroup)), len(connectPrograms))
	check(t, Remove(n.directory))
	equal(t, "programs", cgroupPrograms(cgroup), nil)
}

func detachByForce(t *testing.T, pin string) {
	t.Helper()
	pinned := must(link.LoadPinnedLink(pin, nil))
	check(t, errors.Join(pinned.Detach(), pinned.Close()))
}

func TestAttachRepairsWhatWasDetached(t *testing.T) {
	eachAttachKind(t, func(t *testing.T, h attachKind) {
		n := startNode(t, h)
		repair := func() {
			n.attach(t, h.Mode, true)
			equal(t, "programs", n.hooks().names(), programsOf[h.Mode])
		}
		for _, pin := range n.pinnedInterfaceLinks() {
			detachByForce(t, pin.path)
			if pin.mode == h.Mode {
				equal(t, "mode while detached", n.PinnedMode(n.ifindex), "")
			}
			repair()
		}
		if h.clsact {
			check(t, netlink.QdiscDel(filterHook{n.ifindex, inbound}.qdisc()))
			repair()
		}
	})
}

func TestAttachFollowsItsInterfaceToAnotherEntry(t *testing.T) {
	n := startNode(t, attachKind{Mode: TC})
	check(t, n.Commit(ipv4.table()))
	view := n.table(ipv4, forwarded)
	view.Links = append(view.Links, ipv4.table().Links...)
	check(t, n.Commit(view))
	n.attach(t, TC, true)
}

func TestAPreparedAttachLoadsNothing(t *testing.T) {
	eachAttachKind(t, func(t *testing.T, h attachKind) {
		n := newNode(t, h.clsact)
		// Another interface has the first entry, and this one is not yet in the table.
		check(t, n.Commit(ipv4.table()))
		view := n.table(ipv4, forwarded)
		view.Links = append(view.Links, ipv4.table().Links...)

		for _, mode := range []Mode{h.Mode, Native, Generic} {
			n.PrepareAttach([]Intent{{n.ifindex, mode}})()
			prepared := len(n.cache.programs)
			check(t, n.Commit(view))
			must(n.Attach(n.ifindex, mode))
			n.expectForwarding(t)
			equal(t, "programs loaded", len(n.cache.programs), prepared)
		}
	})
}

func TestDetachExceptLeavesTheOthers(t *testing.T) {
	eachAttachKind(t, func(t *testing.T, h attachKind) {
		n, other := startNode(t, h), newWire(t, "eth1")
		view := n.table(ipv4, forwarded)
		view.Links = append(view.Links, table.Link{Index: other.ifindex, MAC: mac(hostSelf)})
		check(t, n.Commit(view))

		for _, bySuccessor := range []bool{false, true} {
			must(n.Attach(other.ifindex, h.Mode))
			before := n.hooks()
			if bySuccessor {
				n.restart(t)
			}
			check(t, n.DetachExcept([]table.Ifindex{n.ifindex}))
			equal(t, "the interface that is left out", other.hooks(), hooks{})
			equal(t, "the one that is kept", n.hooks(), before)
		}

		must(n.Attach(other.ifindex, h.Mode))
		check(t, netlink.LinkDel(other.device))
		check(t, n.DetachExcept([]table.Ifindex{n.ifindex}))
		n.expectForwarding(t)
	})
}

func foreignProgram(t *testing.T, kind ebpf.ProgramType, verdict int32) *ebpf.Program {
	t.Helper()
	spec := ebpf.ProgramSpec{Name: "foreign", Type: kind, Instructions: asm.Instructions{asm.Mov.Imm(asm.R0, verdict), asm.Return()}}
	program := must(ebpf.NewProgram(&spec))
	t.Cleanup(func() { _ = program.Close() })
	return program
}

func (w *wire) addForeignFilter(t *testing.T, priority, protocol uint16) {
	t.Helper()
	if err := netlink.QdiscAdd(filterHook{w.ifindex, inbound}.qdisc()); !errors.Is(err, unix.EEXIST) {
		check(t, err)
	}
	check(t, netlink.FilterAdd(&netlink.BpfFilter{
		FilterAttrs: netlink.FilterAttrs{LinkIndex: int(w.ifindex), Parent: netlink.HANDLE_MIN_INGRESS, Priority: priority, Protocol: protocol},
		Fd:          foreignProgram(t, ebpf.SchedCLS, int32(netlink.TC_ACT_OK)).FD(), Name: "foreign", DirectAction: true,
	}))
}

func TestTCRunsBesideForeignPrograms(t *testing.T) {
	for _, clsact := range []bool{false, true} {
		t.Run(fmt.Sprint("clsact ", clsact), func(t *testing.T) {
			const xdpPass = 2
			n := newNode(t, clsact)
			check(t, netlink.LinkSetXdpFd(n.device, foreignProgram(t, ebpf.XDP, xdpPass).FD()))
			n.addForeignFilter(t, 1, unix.ETH_P_ALL)
			before := n.hooks()

			for _, mode := range []Mode{Native, Generic} {
				_, err := n.Attach(n.ifindex, mode)
				expectError(t, err, "another XDP program is attached there; use `attach: tc`")
				equal(t, "hooks after the refusal", n.hooks(), before)
			}
			n.attach(t, TC, true)
			equal(t, "order", n.hooks().names(), "foreign@native xdplb_tc foreign")
			check(t, Remove(n.directory))
			equal(t, "hooks after removal", n.hooks(), before)
		})
	}
}

func TestClsactTakesTheFirstPriorityThatItCan(t *testing.T) {
	n := newNode(t, true)
	n.addForeignFilter(t, 1, unix.ETH_P_IPV6)
	n.attach(t, TC, true)
	equal(t, "order", n.hooks().names(), "foreign xdplb_tc")
	equal(t, "preceded", n.Preceded(n.ifindex), true)
	n.attach(t, TC, false)

	check(t, Remove(n.directory))
	equal(t, "programs after removal", n.hooks().names(), "foreign")
}

// overtake puts a program that ends the chain ahead of all others.
func (n *node) overtake(t *testing.T) {
	t.Helper()
	if n.withoutTCX || !haveTCX() {
		n.addForeignFilter(t, 1, unix.ETH_P_ALL)
		return
	}
	program := foreignProgram(t, ebpf.SchedCLS, int32(netlink.TC_ACT_OK))
	attached := must(link.AttachTCX(link.TCXOptions{Program: program, Interface: int(n.ifindex), Attach: ebpf.AttachTCXIngress, Anchor: link.Head()}))
	t.Cleanup(func() { _ = attached.Close() })
}

func TestOvertakenProgramGetsAheadButDoesNotFight(t *testing.T) {
	for _, clsact := range []bool{false, true} {
		t.Run(fmt.Sprint("clsact ", clsact), func(t *testing.T) {
			n := startNode(t, attachKind{TC, clsact})
			n.overtake(t)
			equal(t, "order once overtaken", n.hooks().names(), "foreign xdplb_tc")
			n.attach(t, TC, true)
			equal(t, "order once repaired", n.hooks().names(), "xdplb_tc foreign")
			equal(t, "preceded", n.Preceded(n.ifindex), false)

			n.overtake(t)
			equal(t, "changed again at once", must(n.Attach(n.ifindex, TC)), false)
			equal(t, "preceded", n.Preceded(n.ifindex), true)

			n.restart(t)
			equal(t, "order without an agent", n.hooks().names(), "foreign xdplb_tc foreign")
			n.attach(t, TC, true)
			equal(t, "order after an upgrade", n.hooks().names(), "xdplb_tc foreign foreign")
			check(t, Remove(n.directory))
			equal(t, "programs after removal", n.hooks().names(), "foreign foreign")
		})
	}
}

func TestClsactStaysForAFilterAddedSince(t *testing.T) {
	n := startNode(t, attachKind{TC, true})
	n.addForeignFilter(t, 2, unix.ETH_P_ALL)
	check(t, Remove(n.directory))
	equal(t, "programs", n.hooks().names(), "foreign")
}

func TestAttachErrorsNameTheRemedy(t *testing.T) {
	n := newNode(t, true)
	attach := func(ifindex table.Ifindex, mode Mode) error {
		_, err := n.Attach(ifindex, mode)
		return err
	}
	expectError(t, attach(n.ifindex, "auto"), "use native, tc or generic")
	expectError(t, attach(999, TC), "interface 999 is not in the table")

	for priority := range uint16(lastFilterPriority) {
		n.addForeignFilter(t, priority+1, unix.ETH_P_IP)
	}
	expectError(t, attach(n.ifindex, TC), "give one of them a later priority")
	// A veth needs a receive queue for each queue that its peer sends on.
	tool := must(ethtool.NewEthtool())
	defer tool.Close()
	must(tool.SetChannels("eth0-far", ethtool.Channels{RxCount: 1, TxCount: 2}))
	expectError(t, attach(n.ifindex, Native), "as many do with a large MTU or too few queues")
	check(t, netlink.LinkDel(n.device))
	expectError(t, attach(n.ifindex, Generic), "the interface is gone")

	check(t, n.Commit(ipv4.table()))
	expectError(t, attach(1, Native), "its driver has no native XDP")
}

func TestNoDescriptorLeaks(t *testing.T) {
	eachAttachKind(t, func(t *testing.T, h attachKind) {
		n, cgroup := startNode(t, h), newCgroup(t)
		check(t, n.Close())
		// The collector would close what leaked.
		defer debug.SetGCPercent(debug.SetGCPercent(-1))
		before := bpfDescriptors()

		n.restart(t)
		n.beforeStep = func() error { return errInjected }
		expectError(t, func() error { _, err := n.Attach(n.ifindex, h.Mode); return err }(), errInjected.Error())
		n.restart(t)
		for _, mode := range modes {
			n.attach(t, mode, true)
			check(t, n.Commit(n.table(ipv4, forwarded, ipv4.service(80, ready, ready, ready))))
		}
		must(n.AttachConnectHook(cgroup))
		must(n.Dump(true))
		check(t, errors.Join(n.Pin(n.directory), n.Close(), Remove(n.directory), must(Create()).Close()))
		equal(t, "descriptors", slices.DeleteFunc(bpfDescriptors(), func(d string) bool { return slices.Contains(before, d) }), nil)
	})
}

func bpfDescriptors() (descriptors []string) {
	for _, path := range must(filepath.Glob("/proc/self/fd/*")) {
		if target, _ := os.Readlink(path); strings.Contains(target, "bpf") || strings.Contains(target, "btf") {
			descriptors = append(descriptors, path+" "+target)
		}
	}
	return descriptors
}
