package control

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/xdplb/xdplb/control/admin"
	"github.com/xdplb/xdplb/control/host"
	"github.com/xdplb/xdplb/control/peers"
	"github.com/xdplb/xdplb/control/sockets"
	"github.com/xdplb/xdplb/control/version"
	"github.com/xdplb/xdplb/loader"
	"github.com/xdplb/xdplb/loader/table"
)

const (
	// leaseTime is how long the dataplane believes in an agent that has stopped renewing.
	leaseTime = time.Second
	// upkeepInterval is how often the agent does what no news prompts, such as retrying and warning.
	upkeepInterval = time.Second
)

// A node is what both roles have: the dataplane, the config, and the ways to reach the agent.
type node struct {
	log      *zap.Logger
	settings settings
	reloader *reloader
	reloads  admin.Reloads

	lock          *host.Lock
	dataplane     *loader.Dataplane
	adopted       bool // an earlier agent left the dataplane
	foundReleased bool // that dataplane had the last release's layout
	pinned        bool
	committed     table.Table // as the planner made it, for comparing with the next
	memo          *memo
	keeper        *host.Keeper
	hooked        bool

	resolver *peers.Resolver
	peers    peers.List

	server   *admin.Server
	desk     *desk
	metrics  *admin.Metrics
	journal  *journal
	problems problems
}

// openNode takes the host's lock, and adopts the dataplane or makes one that is not yet pinned.
func openNode(options Options, initial settings) (*node, error) {
	lock, err := host.AcquireLock()
	if err != nil {
		return nil, err
	}
	n := &node{
		log:      options.Log,
		settings: initial,
		reloader: newReloader(options, initial),
		lock:     lock,
		resolver: peers.NewResolver(),
		desk:     newDesk(),
		journal:  newJournal(options.Log),
		problems: problems{},
	}
	n.metrics = admin.NewMetrics(n.desk)
	n.resolver.Configs.Put(initial.config)

	if err := n.open(); err != nil {
		err = errors.Join(err, n.abandon())
		n.close()
		return nil, err
	}
	n.server.Pprof = options.Pprof
	n.metrics.CountFlows(n.dataplane)
	return n, nil
}

func (n *node) open() (err error) {
	if n.server, err = admin.Listen(n.settings.config.MetricsAddress); err != nil {
		return err
	}
	for _, warning := range n.serverWarnings() {
		n.log.Warn(warning)
	}
	if err := host.ClaimPins(string(loader.DefaultPins)); err != nil {
		return err
	}
	n.dataplane, err = loader.Open(loader.DefaultPins)
	if n.adopted = err == nil; errors.Is(err, loader.ErrNoDataplane) {
		n.dataplane, err = loader.Create()
	}
	if err != nil {
		return err
	}
	n.foundReleased = n.adopted && n.dataplane.HasReleasedLayout()
	if n.foundReleased {
		withdrawDowngradeRequest() // It was carried out by a process that died before it could say so.
	}
	n.committed = n.dataplane.Table()
	if n.memo, err = readMemo(n.dataplane); err != nil {
		return err
	}
	n.keeper = host.NewKeeper(n.memo)
	return nil
}

// pin makes the dataplane outlive the agent, migrates it from the last release's layout, or repairs its pins.
func (n *node) pin() error {
	if err := host.MountBPFFS(); err != nil {
		return err
	}
	n.pinned = true
	if err := host.ClaimPins(string(loader.DefaultPins)); err != nil {
		return err
	}
	return n.dataplane.Pin(loader.DefaultPins)
}

// abandon undoes a start that failed. A dataplane that was there before is left serving, in the
// layout that it had, so that going back after a failed upgrade takes no step.
func (n *node) abandon() error {
	var errs []error
	if n.server != nil {
		errs = append(errs, n.server.Close())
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
	if n.server != nil {
		_ = n.server.Close()
	}
	if n.dataplane != nil {
		_ = n.dataplane.Close()
		n.handBackIfRequested()
	}
	n.lock.Release()
}

func (n *node) tasks() []task {
	return []task{
		n.reloader.run,
		n.resolver.Run,
		func(ctx context.Context) error { return n.server.Run(ctx, n.desk, n.metrics) },
	}
}

// commit installs a table, unless it is the one in use.
func (n *node) commit(next table.Table) (changed bool, err error) {
	if next.Equal(n.committed) {
		return false, nil
	}
	if err := n.dataplane.Commit(next); err != nil {
		return false, fmt.Errorf("update the dataplane: %w", err)
	}
	n.committed = next
	return true, nil
}

// attachConnectHook attaches, upgrades or repairs the hook that steers this node's own clients.
func (n *node) attachConnectHook() error {
	cgroup, err := host.RootCgroup()
	if err != nil {
		return err
	}
	changed, err := n.dataplane.AttachConnectHook(cgroup)
	if changed && n.hooked {
		n.journal.repaired("the connect hook")
	}
	n.hooked = n.hooked || changed
	return err
}

// closeSteered ends this node's own clients' connections to a dead backend. It may be called from any goroutine.
func (n *node) closeSteered(targets []netip.AddrPort) {
	count, err := sockets.CloseSteered(n.dataplane.SteeringMap(), targets)
	if err != nil {
		n.log.Warn("local connections to a dead backend were not all closed", zap.Error(err))
	}
	if count > 0 {
		n.log.Info("closed local connections to a dead backend", zap.Stringer("backend", targets[0].Addr()), zap.Int("connections", count))
	}
}

// reload takes a changed config if the role's apply does. Otherwise the old one stays.
func (n *node) reload(next loaded, apply func(settings) error) {
	err := next.err
	if err == nil {
		err = n.settings.mayBecome(next.settings)
	}
	if err == nil {
		err = apply(next.settings)
	}
	if err != nil {
		n.reloads.Refused++
		n.reloads.Error = err.Error()
		n.problems.set("config", fmt.Errorf("the changed config is refused, and the old one stays: %w", err))
		return
	}

	n.settings = next.settings
	n.resolver.Configs.Put(next.settings.config)
	n.reloads.Applied++
	n.reloads.Error = ""
	n.problems.set("config", nil)
	n.journal.record(admin.Event{Change: "config reloaded"})
}

func (n *node) serverWarnings() []string {
	if !n.server.MetricsTaken() {
		return nil
	}
	return []string{takenPortWarning(n.settings.config.MetricsAddress.Port(), "metrics and probes are not served") + ", or set `metricsAddress`"}
}

// status fills in what does not depend on the role.
func (n *node) status(vips []admin.VIP, warnings []string) (admin.Status, error) {
	counters, err := n.dataplane.Counters()
	status := admin.Status{
		Agent:    true,
		Role:     n.settings.config.Role,
		Version:  version.String(),
		Config:   n.settings.config.Fingerprint(),
		Drained:  n.memo.drained(),
		Warnings: append(warnings, slices.Concat(n.serverWarnings(), downgradeWarnings())...),
		VIPs:     vips,
		Events:   n.journal.recent(),
		Counters: counters,
		Reloads:  n.reloads,
	}
	status.Judge()
	return status, err
}
