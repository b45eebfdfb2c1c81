package control

import (
	"errors"
	"io"
	"os"
	"slices"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/control/host"
	"github.com/xdplb/xdplb/control/orphans"
	"github.com/xdplb/xdplb/internal/agent"
	"github.com/xdplb/xdplb/internal/reconcile"
	"github.com/xdplb/xdplb/loader"
	"github.com/xdplb/xdplb/loader/table"
)

// A node is what an agent of either role holds while it runs, and gives back if it fails to start.
type node struct {
	reconcile.Node
	options Options
	loop    *agent.Loop
	admin   *adminHandler
	hook    *reconcile.ConnectHook
	lists   *orphans.ReplicaStore
	memo    *memo

	lock    *host.Lock
	closers []io.Closer // closed last to first

	found         table.Table // in the dataplane, at the start
	adopted       bool        // an earlier agent left the dataplane
	foundReleased bool        // that dataplane had the last release's layout
	pinned        bool
}

// openNode takes the host's lock, and adopts the dataplane or makes one that is not yet pinned.
func openNode(options Options, settings *agent.Settings) (*node, error) {
	lock, err := host.AcquireLock()
	if err != nil {
		return nil, err
	}
	n := &node{options: options, lock: lock, lists: orphans.NewReplicaStore()}
	n.Log, n.Journal, n.Board = options.Log, agent.NewJournal(options.Log), agent.NewBoard(agent.Facts{Settings: settings})
	n.loop = agent.NewLoop(n.Board)

	n.admin, err = listenForAdmin(n, settings.Config)
	if err == nil {
		err = n.openDataplane()
	}
	if err != nil {
		err = errors.Join(err, n.abandon())
		n.close()
		return nil, err
	}
	return n, nil
}

func (n *node) openDataplane() error {
	if err := host.ClaimPins(string(loader.DefaultPins)); err != nil {
		return err
	}
	dataplane, err := loader.Open(loader.DefaultPins)
	n.adopted = err == nil
	if errors.Is(err, loader.ErrNoDataplane) {
		dataplane, err = loader.Create()
	}
	if err != nil {
		return err
	}
	n.Tables, n.Pins = reconcile.NewTables(dataplane), &reconcile.Pins{Dataplane: dataplane}
	n.found, n.hook = n.Tables.Table(), reconcile.NewConnectHook(n.Node)
	n.admin.metrics.CountFlows(dataplane)

	n.foundReleased = n.adopted && dataplane.HasReleasedLayout()
	if n.foundReleased {
		withdrawDowngradeRequest() // It was carried out by a process that died before it could say so.
	}
	if n.memo, err = readMemo(dataplane); err != nil {
		return err
	}
	if isDrainedPermanently() && n.admin.role == config.RoleMember {
		if err := n.memo.setDrained(true); err != nil {
			return err
		}
	}
	routed, err := host.RoutedVIPs()
	if err != nil {
		return err
	}
	n.Board.Post(func(facts *agent.Facts) {
		facts.Drained, facts.Routed = n.memo.drained(), reconcile.RoutesAmong(n.found, routed)
	})
	return nil
}

func (n *node) pin() error {
	n.pinned = true
	return n.Pins.Ensure()
}

// abandon undoes a start that failed. A dataplane that was there before is left serving, in the
// layout that it had, so that going back after a failed upgrade takes no step.
func (n *node) abandon() error {
	var errs []error
	if n.admin != nil {
		errs = append(errs, n.admin.server.Close())
	}
	if n.pinned && !n.adopted {
		errs = append(errs, loader.Remove(loader.DefaultPins), host.UnmountBPFFS())
	}
	if n.pinned && n.foundReleased {
		errs = append(errs, handBack())
	}
	_ = os.Remove(string(loader.DefaultPins)) // It goes only if nothing is pinned in it.
	if n.lock.Created() {
		n.lock.RemoveDirectory()
	}
	return errors.Join(errs...)
}

func (n *node) close() {
	for _, closer := range slices.Backward(n.closers) {
		_ = closer.Close()
	}
	if n.admin != nil {
		_ = n.admin.server.Close()
	}
	if n.Tables != nil {
		_ = n.Tables.Close()
		handBackIfRequested(n.Log)
	}
	n.lock.Release()
}
