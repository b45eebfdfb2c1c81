package loader

import (
	"slices"
	"testing"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/xdplb/xdplb/internal/nic"
)

func TestRestartKeepsAnIdenticalXDPProgram(t *testing.T) {
	for _, mode := range []Mode{Native, Generic} {
		t.Run(string(mode), func(t *testing.T) {
			n := startNode(t, attachKind{Mode: mode})
			before := n.hooks().XDP
			n.restart(t)
			n.attach(t, mode, true)
			equal(t, "the XDP program", n.hooks().XDP, before)
			n.attach(t, mode, false)
		})
	}
}

func TestXDPProgramThatDiffersInAnyWayIsNotIdentical(t *testing.T) {
	type build struct {
		dataplane *Dataplane
		spec      *ebpf.CollectionSpec
		variant   variant
	}
	alterations := map[string]func(*testing.T, *build){
		"a constant": func(_ *testing.T, b *build) { b.variant.link++ },
		"the flags":  func(_ *testing.T, b *build) { b.spec.Programs[bpfProgXdplbXdp].Flags |= unix.BPF_F_ANY_ALIGNMENT },
		"the maps":   func(t *testing.T, b *build) { b.dataplane = create(t) },
		"an instruction": func(_ *testing.T, b *build) {
			code := b.spec.Programs[bpfProgXdplbXdp].Instructions
			addsToCounter := func(i asm.Instruction) bool { return i.OpCode == asm.Add.Op(asm.ImmSource) && i.Constant == 1 }
			code[slices.IndexFunc(code, addsToCounter)].Constant++
		},
		// The kernel's tag is blind to this one.
		"which constant is read": func(_ *testing.T, b *build) {
			code := b.spec.Programs[bpfProgXdplbXdp].Instructions
			const nextByte = 1 << 32 // The upper half is the offset.
			readsFirstConstant := func(i asm.Instruction) bool {
				return i.IsLoadFromMap() && i.Reference() == ".rodata" && uint64(i.Constant) < nextByte
			}
			code[slices.IndexFunc(code, readsFirstConstant)].Constant += nextByte
		},
	}

	n := startNode(t, attachKind{Mode: Native})
	for name, alter := range alterations {
		t.Run(name, func(t *testing.T) {
			attached := n.interfaces[n.ifindex]
			other := build{n.Dataplane, must(loadSpec()), attached.variantOf(bpfProgXdplbXdp, Native, attached.entry)}
			alter(t, &other)
			program := must(other.dataplane.loadProgramOf(other.spec, other.variant))
			defer program.Close()
			running := must(openProgramOn(attached.xdp[Native]))
			defer running.Close()
			equal(t, "identical", areIdentical(running, program), false)
		})
	}
}

func TestRestartSwapsAnotherXDPProgram(t *testing.T) {
	n := startNode(t, attachKind{Mode: Native})
	stale := must(n.loadProgram(variant{name: bpfProgXdplbXdp, link: 1}))
	defer stale.Close()
	check(t, n.interfaces[n.ifindex].xdp[Native].set(stale))
	n.restart(t)
	n.attach(t, Native, true)
	if n.hooks().XDP == must(idOf(stale)) {
		t.Error("the program for another entry of the table still runs")
	}
}

func TestNativeXDPTakesALaterJumboMTU(t *testing.T) {
	n := startNode(t, attachKind{Mode: Native})
	if !must(nic.Read(n.ifindex)).TakesFrags() {
		t.Skip("needs Linux 5.18")
	}
	// A veth's XDP program limits the MTU of its peer.
	for _, name := range []string{"eth0", "eth0-far"} {
		check(t, netlink.LinkSetMTU(must(netlink.LinkByName(name)), 9000))
	}
	n.expectForwarding(t)
}
