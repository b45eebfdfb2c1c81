package loader

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// restrictRowSets replaces the handle on the map of row sets with one that the kernel lets do less.
func (n *node) restrictRowSets(t *testing.T, options ebpf.LoadPinOptions) {
	t.Helper()
	check(t, n.settle())
	check(t, n.maps.RowSets.Close())
	n.maps.RowSets = must(ebpf.LoadPinnedMap(filepath.Join(n.directory.maps(), bpfMapRowSets), &options))
}

func TestSuccessorAwaitsReadersBeforeItsFirstCommit(t *testing.T) {
	n := newNode(t, false)
	n.restart(t)
	n.restrictRowSets(t, ebpf.LoadPinOptions{ReadOnly: true})
	expectError(t, n.Commit(n.Table()), "wait for readers")
}

// Before Linux 6.8 each such lookup takes a grace period.
func TestFailoverLooksNothingUpInAMapOfMaps(t *testing.T) {
	n := newNode(t, false)
	n.restart(t)
	check(t, n.Pin(n.directory))
	n.restrictRowSets(t, ebpf.LoadPinOptions{WriteOnly: true})
	check(t, n.Commit(n.table(ipv4, ipv4.service(80, ready, ready, ready))))
	check(t, n.Commit(n.table(ipv4, ipv4.service(80, ready, ready))))
	check(t, n.settle())
}

// A watchedLink tells when it is about to be detached.
type watchedLink struct {
	link.Link
	beforeDetach func()
}

func (l watchedLink) Detach() error {
	l.beforeDetach()
	return l.Link.Detach()
}

func TestGettingAheadPinsTheNewLinkBeforeItDetachesTheOld(t *testing.T) {
	n := startNode(t, attachKind{Mode: TC})
	h, isTCX := n.interfaces[n.ifindex].tc.(tcxHook)
	if !isTCX {
		t.Skip("needs tcx")
	}
	var pinned ebpf.ProgramID
	h.link = watchedLink{h.link, func() { pinned = pinnedProgram(h.path()) }}
	n.overtake(t)
	n.attach(t, TC, true)
	equal(t, "the program that would have outlived the agent", pinned, n.hooks().TC[0])
	equal(t, "pinned links", len(must(os.ReadDir(n.directory.links()))), 1)
}

func TestFilterInAnotherChainDoesNotPrecede(t *testing.T) {
	n := newNode(t, true)
	check(t, netlink.QdiscAdd(filterHook{n.ifindex, inbound}.qdisc()))
	check(t, netlink.FilterAdd(&netlink.BpfFilter{
		FilterAttrs: netlink.FilterAttrs{
			LinkIndex: int(n.ifindex), Parent: netlink.HANDLE_MIN_INGRESS, Chain: new(uint32(7)), Priority: 1, Protocol: unix.ETH_P_ALL,
		},
		Fd: foreignProgram(t, ebpf.SchedCLS, int32(netlink.TC_ACT_SHOT)).FD(), DirectAction: true,
	}))
	n.attach(t, TC, true)
	equal(t, "preceded", n.Preceded(n.ifindex), false)
	n.attach(t, TC, false)
}
