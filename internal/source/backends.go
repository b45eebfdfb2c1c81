package source

import (
	"context"
	"fmt"
	"net/netip"
	"reflect"
	"time"

	"github.com/xdplb/xdplb/control/admin"
	"github.com/xdplb/xdplb/control/backend"
	"github.com/xdplb/xdplb/internal/agent"
	"github.com/xdplb/xdplb/loader"
)

// OwnBackends posts Facts.Backends: where this node's own listen, how healthy they are, and their connections.
type OwnBackends struct {
	board   *agent.Board
	monitor *backend.Monitor

	// The loop's latest.
	targets  backend.Targets
	snapshot backend.Snapshot
}

// NewOwnBackends returns a source that tells onLatency how long each check took.
func NewOwnBackends(board *agent.Board, dataplane *loader.Dataplane, onLatency func(time.Duration)) *OwnBackends {
	return &OwnBackends{board: board, monitor: backend.NewMonitor(dataplane, onLatency)}
}

// Run watches until ctx ends.
func (b *OwnBackends) Run(ctx context.Context) error {
	return postAll(ctx, b.board, b.monitor.Run, b.monitor.Snapshots, func(facts *agent.Facts, snapshot backend.Snapshot) {
		facts.Backends = snapshot
	})
}

// Follow watches the services of the present config.
func (b *OwnBackends) Follow(state *agent.State) {
	b.snapshot = state.Backends
	targets := backend.Targets{VIPs: state.Settings.Config.VIPs, Addresses: map[netip.Addr]netip.Addr{}, Unlisted: map[netip.AddrPort]bool{}}
	for vip, segment := range state.Segments {
		targets.Addresses[vip] = segment.Address
	}
	for _, service := range state.Plan.Unlisted {
		targets.Unlisted[service] = true
	}
	if !reflect.DeepEqual(targets, b.targets) {
		b.targets = targets
		b.monitor.Targets.Put(targets)
	}
}

// Describe says what keeps the backends from being judged.
func (b *OwnBackends) Describe(status *admin.Status) {
	status.Warn(b.snapshot.Problem)
	for _, service := range b.snapshot.Unauthorized {
		status.Warn(fmt.Errorf("the check of %s is refused as unauthorized: unless the backend is still starting, set its certFile and keyFile, or tokenFile", service))
	}
}
