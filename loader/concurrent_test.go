package loader

import (
	"errors"
	"fmt"
	"os"
	"sync"
	"testing"
	"time"

	"github.com/xdplb/xdplb/loader/table"
)

// `make test` runs the tests whose names begin with TestConcurrent under the race detector too.

// useTableSide calls every method that must not wait for an attachment. Odd rounds commit a backend under NAT.
func (n *node) useTableSide(round int) error {
	extra := ipv4.service(80, ready, ready, ready)
	if round%2 == 1 {
		extra.Backends[1].Roles |= table.NAT
	}
	n.PrepareAttach([]Intent{{n.ifindex, TC}})
	_, _ = n.Table(), n.Instance()
	return errors.Join(
		n.Commit(n.table(ipv4, forwarded, extra)),
		n.SetLease(Lease{ExpiresAt: Now() + KernelTime(time.Hour), Revision: uint64(round)}),
		errorOf(n.Lease()),
		errorOf(n.Rivals()),
		n.Acknowledge(ipv4.address(hostVIP)),
		errorOf(n.EchoReply(0)),
		errorOf(n.Counters()),
		errorOf(n.Accepted()),
		n.SetMemo(Memo{}),
		errorOf(n.Memo()),
		n.VisitFlows(func(Flow) {}),
		n.SweepFlows(func(Flow) bool { return true }),
	)
}

func errorOf[T any](_ T, err error) error { return err }

// finish runs the jobs side by side, and fails if one of them is stuck.
func finish(jobs ...func() error) error {
	results := make(chan error, len(jobs))
	for _, job := range jobs {
		go func() { results <- job() }()
	}
	var errs []error
	for range jobs {
		select {
		case err := <-results:
			errs = append(errs, err)
		case <-time.After(patience):
			return errors.New("a call is stuck")
		}
	}
	return errors.Join(errs...)
}

func TestConcurrentCommitsAndLeasesGoOnWhileAnAttachmentIsHeld(t *testing.T) {
	n, cgroup := newNode(t, false), newCgroup(t)
	rounds := 0
	// The attachment stays at each step until two other goroutines have used the table side.
	n.beforeStep = func() error {
		rounds++
		use := func() error { return n.useTableSide(rounds) }
		return finish(use, use)
	}
	for _, mode := range modes {
		check(t, errorOf(n.Attach(n.ifindex, mode)))
		n.expectForwarding(t)
	}
	check(t, errorOf(n.AttachConnectHook(cgroup)))

	if rounds < len(modes)+len(connectPrograms) {
		t.Fatalf("only %d steps were held", rounds)
	}
	equal(t, "the lease's revision", must(n.Lease()).Revision, uint64(rounds))
}

func TestConcurrentUseOfEveryMethod(t *testing.T) {
	for _, clsact := range []bool{false, true} {
		t.Run(fmt.Sprint("clsact ", clsact), func(t *testing.T) {
			n, cgroup := newNode(t, clsact), newCgroup(t)
			jobs := []func(round int) error{
				n.useTableSide,
				n.useTableSide,
				func(round int) error { return errorOf(n.Attach(n.ifindex, modes[round%len(modes)])) },
				func(round int) error { n.PrepareAttach([]Intent{{n.ifindex, modes[round%len(modes)]}})(); return nil },
				func(int) error { return n.DetachExcept([]table.Ifindex{n.ifindex}) },
				func(int) error { _, _ = n.Preceded(n.ifindex), n.PinnedMode(n.ifindex); return nil },
				func(int) error { return errorOf(n.AttachConnectHook(cgroup)) },
				func(int) error { return n.Pin(n.directory) },
				func(int) error { return n.Pin(n.directory) },
				func(int) error { return errorOf(n.Dump(false)) },
				func(int) error {
					diverter, err := n.NewDiverter()
					if err != nil {
						return err
					}
					return diverter.Close()
				},
			}
			var running sync.WaitGroup
			for i, job := range jobs {
				running.Go(func() {
					for round := range 6 {
						if err := job(round); err != nil {
							t.Errorf("job %d, round %d: %v", i, round, err)
						}
					}
				})
			}
			running.Wait()

			n.expectForwarding(t)
			inMemory := n.Table()
			n.restart(t)
			equal(t, "the table in the kernel", n.Table(), inMemory)
		})
	}
}

func TestConcurrentCommitThatTakesTheEntryStopsTheAttachment(t *testing.T) {
	n := newNode(t, false)
	n.beforeStep = func() error { return n.Commit(ipv4.table()) }
	expectError(t, errorOf(n.Attach(n.ifindex, TC)), "left the table")
	equal(t, "hooks", n.hooks(), hooks{})
	equal(t, "pinned links", len(must(os.ReadDir(n.directory.links()))), 0)
}
