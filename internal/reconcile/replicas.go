package reconcile

import (
	"context"
	"net/netip"
	"slices"

	"go.uber.org/zap"
	"golang.org/x/sync/errgroup"

	"github.com/xdplb/xdplb/control/admin"
	"github.com/xdplb/xdplb/control/cluster"
	"github.com/xdplb/xdplb/control/orphans"
	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/internal/agent"
	"github.com/xdplb/xdplb/loader/table"
)

// Replicas leaves this node's connection lists with the members that would end them if it died, and keeps
// theirs. When the node was taken for dead and is not, it ends the sockets whose clients have moved on.
type Replicas struct {
	replicator *orphans.Replicator
	store      *orphans.ReplicaStore
	auditor    *orphans.Auditor
}

// NewReplicas returns a reconciler that delivers lists with send, and finds the others' in the store.
func NewReplicas(node Node, store *orphans.ReplicaStore, send func(table.MemberID, *cluster.ConnectionList) error) *Replicas {
	return &Replicas{
		replicator: orphans.NewReplicator(node.Tables.Instance(), send),
		store:      store,
		auditor: orphans.NewAuditor(func(err error) {
			node.Log.Warn("connections that their clients have forgotten may stay open", zap.Error(err))
		}),
	}
}

// Run works until ctx ends.
func (r *Replicas) Run(ctx context.Context) error {
	var both errgroup.Group
	both.Go(func() error { return r.replicator.Run(ctx) })
	both.Go(func() error { return r.auditor.Run(ctx) })
	return both.Wait()
}

// Follow passes on the latest lists, and who should have them.
func (r *Replicas) Follow(state *agent.State) {
	if !state.Plan.Settled {
		return
	}
	stores := map[netip.Addr][]table.MemberID{}
	for _, view := range state.Views {
		stores[view.Address] = orphans.ChooseStores(view)
	}
	r.replicator.Set(orphans.Replicas{Lists: state.Backends.Census.Lists, Stores: stores})
	r.store.Retain(func(owner table.Instance, vip netip.Addr) bool {
		return slices.ContainsFunc(state.Reports, func(report plan.Report) bool {
			return report.Instance == owner && slices.ContainsFunc(report.VIPs, func(part plan.VIPReport) bool { return part.VIP == vip })
		})
	})
	for _, vip := range state.Plan.Reunions {
		r.auditor.Audit(vip)
	}
}

// Describe warns if a list had to be dropped.
func (r *Replicas) Describe(status *admin.Status) { status.Warn(r.store.Problem()) }
