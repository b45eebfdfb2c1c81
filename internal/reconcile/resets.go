package reconcile

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"sync"

	"go.uber.org/zap"

	"github.com/xdplb/xdplb/control/admin"
	"github.com/xdplb/xdplb/control/cluster"
	"github.com/xdplb/xdplb/control/orphans"
	"github.com/xdplb/xdplb/control/sockets"
	"github.com/xdplb/xdplb/internal/agent"
	"github.com/xdplb/xdplb/loader"
)

// Resets ends the connections of each backend that dies: those of this node's own clients, and those that
// it translates. Orphans ends those that a dead member had listed.
type Resets struct {
	Node

	// Each death has goroutines of its own, since its clients are challenged for several seconds.
	running sync.WaitGroup
	ctx     context.Context
	stop    context.CancelFunc
}

// NewResets returns a reconciler that acts on each death once.
func NewResets(node Node) *Resets {
	r := &Resets{Node: node}
	r.ctx, r.stop = context.WithCancel(context.Background())
	return r
}

// Run returns once ctx has ended, and the work under way has stopped.
func (r *Resets) Run(ctx context.Context) error {
	<-ctx.Done()
	r.stop()
	r.running.Wait()
	return nil
}

// Follow starts the work for each death.
func (r *Resets) Follow(state *agent.State) {
	for _, death := range state.Plan.Deaths {
		if len(death.Targets) > 0 {
			r.running.Go(func() { r.closeSteered(death.Targets) })
			r.running.Go(func() { r.endFlowsTo(death.Targets) })
		}
	}
}

// Describe adds nothing: a reset that fails is logged, and can't be made up for.
func (*Resets) Describe(*admin.Status) {}

func (r *Resets) closeSteered(dead []netip.AddrPort) {
	count, err := sockets.CloseSteered(r.Tables.SteeringMap(), dead)
	if r.Tables.Table().ServesUDP() {
		more, udpErr := sockets.CloseSteeredUDP(r.Tables.SteeringMap(), dead)
		count, err = count+more, errors.Join(err, udpErr)
	}
	if err != nil {
		r.Log.Warn("local connections to a dead backend were not all closed", zap.Error(err))
	}
	if count > 0 {
		r.Log.Info("closed local connections to a dead backend", zap.Stringer("backend", dead[0].Addr()), zap.Int("connections", count))
	}
}

func (r *Resets) endFlowsTo(dead []netip.AddrPort) {
	err := r.endFlows(r.ctx, &r.running, func(flow loader.Flow) bool { return slices.Contains(dead, flow.Backend) })
	if err != nil {
		r.Log.Warn("flows to a dead backend were not all ended", zap.Error(err))
	}
}

// endFlows forgets some of those under NAT, and starts the challenges by which their clients find that out.
func (n Node) endFlows(ctx context.Context, challenges *sync.WaitGroup, ends func(loader.Flow) bool) error {
	lists := map[netip.Addr]*cluster.ConnectionList{}
	err := n.Tables.SweepFlows(func(flow loader.Flow) (keep bool) {
		if !ends(flow) {
			return true
		}
		vip := flow.Service.Addr()
		if lists[vip] == nil {
			lists[vip] = &cluster.ConnectionList{VIP: vip}
		}
		if flow.State == loader.FlowOpen {
			lists[vip].Add(flow.Service.Port(), flow.Client)
		}
		return false
	})
	for vip, list := range lists {
		challenges.Go(func() {
			count, err := orphans.Challenge(ctx, list)
			n.logChallenged(ctx, vip, count, err)
		})
	}
	return err
}

func (n Node) logChallenged(ctx context.Context, vip netip.Addr, count int, err error) {
	switch {
	case ctx.Err() != nil:
	case err != nil:
		n.Log.Warn("a dead backend's idle clients were not told", zap.Stringer("vip", vip), zap.Error(err))
	case count > 0:
		n.Log.Info("told a dead backend's clients", zap.Stringer("vip", vip), zap.Int("connections", count))
	}
}
