package loader

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"testing"

	"github.com/xdplb/xdplb/loader/table"
)

func TestSuccessorAdoptsEverything(t *testing.T) {
	eachAttachKind(t, func(t *testing.T, h attachKind) {
		n := startNode(t, h)
		memo, lease := Memo{Drained: true, Sysctls: map[table.Ifindex]ARPSysctls{2: {0, 1}, 7: {3, 2}}}, Lease{1, 2, 3, 0}
		check(t, errors.Join(n.SetMemo(memo), n.SetLease(lease)))
		instance, sent, before := n.Instance(), n.sent(), n.hooks()

		check(t, n.Close())
		n.expectForwarding(t)
		n.restart(t)
		equal(t, "hooks", n.hooks(), before)
		equal(t, "instance", n.Instance(), instance)
		equal(t, "table", n.Table(), n.table(ipv4, forwarded))
		equal(t, "memo", must(n.Memo()), memo)
		equal(t, "lease", must(n.Lease()), lease)

		check(t, n.Commit(n.Table()))
		n.attach(t, h.Mode, true)
		if got := n.sent().Packets; got < sent.Packets+2 {
			t.Errorf("the count of packets went from %d to %d", sent.Packets, got)
		}
	})
}

func TestUnknownLayoutIsLeftAloneButCanBeRemoved(t *testing.T) {
	n := startNode(t, attachKind{Mode: Native})
	check(t, n.maps.Identity.Put(firstEntry, &bpfIdentity{LayoutVersion: 99}))
	check(t, n.Close())
	before, pins := n.hooks(), listPins(n.directory)

	_, err := Open(n.directory)
	if !errors.Is(err, LayoutError{Found: 99}) {
		t.Fatalf("got %v", err)
	}
	expectError(t, create(t).Pin(n.directory), "another dataplane is pinned")
	equal(t, "hooks", n.hooks(), before)
	equal(t, "pins", listPins(n.directory), pins)
	n.expectForwarding(t)

	check(t, Remove(n.directory))
	equal(t, "hooks", n.hooks(), hooks{})
}

func listPins(pins Pins) []string { return must(filepath.Glob(filepath.Join(string(pins), "*", "*"))) }

func TestRemovedPinsAreNoticedAndPutBack(t *testing.T) {
	n := startNode(t, attachKind{Mode: Native})
	must(n.AttachConnectHook(newCgroup(t)))
	pins, before := listPins(n.directory), n.hooks()

	for _, path := range append(pins, n.directory.maps(), n.directory.links(), string(n.directory)) {
		check(t, os.RemoveAll(path))
		if filepath.Dir(path) == n.directory.maps() {
			_, err := Open(n.directory)
			expectError(t, err, "run `xdplb cleanup`")
		}
		check(t, n.Pin(n.directory))
		equal(t, "pins after losing "+path, listPins(n.directory), pins)
	}

	check(t, os.RemoveAll(n.directory.links()))
	n.attach(t, Native, false)
	n.restart(t)
	equal(t, "hooks", n.hooks(), before)
}

func TestPinCoversEarlierAttachments(t *testing.T) {
	d, w := create(t), newWire(t, "eth0")
	check(t, d.Commit(w.table(ipv4, forwarded)))
	must(d.Attach(w.ifindex, Native))
	pins := Pins(filepath.Join(mount(t, "bpf"), "xdplb"))
	check(t, errors.Join(d.Pin(pins), d.Close()))
	equal(t, "programs", w.hooks().names(), programsOf[Native])
	w.expectForwarding(t)
}

func TestPinRefusals(t *testing.T) {
	n := newNode(t, false)
	expectError(t, create(t).Pin(n.directory), "another dataplane is pinned")

	plain := Pins(t.TempDir())
	expectError(t, create(t).Pin(plain), "must be on a BPF filesystem")
	if _, err := Open(plain); !errors.Is(err, ErrNoDataplane) {
		t.Errorf("got %v", err)
	}
}

func TestRemoveLeavesNothing(t *testing.T) {
	eachAttachKind(t, func(t *testing.T, h attachKind) {
		n := startNode(t, h)
		for range 2 {
			check(t, Remove(n.directory))
			equal(t, "hooks", n.hooks(), hooks{})
			if _, err := os.Stat(string(n.directory)); !errors.Is(err, fs.ErrNotExist) {
				t.Errorf("the pins remain: %v", err)
			}
		}
	})
}
