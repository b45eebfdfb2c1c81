package reconcile

import (
	"context"
	"net/netip"
	"slices"
	"sync/atomic"

	"go.uber.org/zap"
	"golang.org/x/sync/errgroup"

	"github.com/xdplb/xdplb/control/admin"
	"github.com/xdplb/xdplb/control/cluster"
	"github.com/xdplb/xdplb/control/orphans"
	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/internal/agent"
	"github.com/xdplb/xdplb/loader/table"
)

// SendList delivers a list of connections to a member. It may block, and is called from several goroutines.
type SendList func(table.MemberID, *cluster.ConnectionList) error

// Replicas leaves this node's connection lists with the members that would end them if it died, and keeps
// theirs. When the node was taken for dead and is not, it ends the sockets whose clients have moved on.
type Replicas struct {
	send       SendList
	state      atomic.Pointer[agent.State] // the latest that is Settled
	positions  positions
	replicator *orphans.Replicator
	store      *orphans.ReplicaStore
	auditor    *orphans.Auditor
}

// NewReplicas returns a reconciler that delivers lists with send, and finds the others' in the store.
func NewReplicas(node Node, store *orphans.ReplicaStore, send SendList) *Replicas {
	r := &Replicas{
		send:      send,
		positions: positions{latest: map[netip.Addr]positionsReading{}},
		store:     store,
		auditor: orphans.NewAuditor(func(err error) {
			node.Log.Warn("connections that their clients have forgotten may stay open", zap.Error(err))
		}),
	}
	r.replicator = orphans.NewReplicator(node.Tables.Instance(), r.share)
	return r
}

func (r *Replicas) share(store table.MemberID, list *cluster.ConnectionList) error {
	if readsPositions(r.state.Load())(store) {
		list = r.positions.addTo(*list)
	}
	return r.send(store, list)
}

// Run works until ctx ends.
func (r *Replicas) Run(ctx context.Context) error {
	defer r.positions.close()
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
	r.state.Store(state)
	stores := map[netip.Addr][]table.MemberID{}
	for _, view := range state.Views {
		stores[view.Address] = orphans.ChooseAllStores(view, readsPositions(state))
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

// Describe warns if a list had to be dropped, or lacks its positions.
func (r *Replicas) Describe(status *admin.Status) {
	status.Warn(r.store.Problem(), r.positions.problem())
}
