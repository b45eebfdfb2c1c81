package reconcile

import (
	"context"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/xdplb/xdplb/control/admin"
	"github.com/xdplb/xdplb/control/cluster"
	"github.com/xdplb/xdplb/control/mailbox"
	"github.com/xdplb/xdplb/control/orphans"
	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/control/sockets"
	"github.com/xdplb/xdplb/internal/agent"
	"github.com/xdplb/xdplb/loader"
	"github.com/xdplb/xdplb/loader/table"
)

const (
	// condemnationTime outlasts the rounds of challenges.
	condemnationTime = 10 * time.Second
	// noticeTime is how long a death is news to a member that starts, or comes within reach.
	noticeTime = 4 * time.Second
	// doubtPollInterval is how often challenges that were sent in doubt look for its end, and doubtPatience for how long.
	doubtPollInterval, doubtPatience = time.Second, time.Hour
)

// Orphans ends the connections that dead members had listed. It condemns them in the dataplane, which then resets
// them whatever else this node doubts, and challenges their clients. It also passes each list on to the likely holders,
// since one that has just started, or was out of the owner's reach, has neither the list nor the evidence.
type Orphans struct {
	Node
	store *orphans.ReplicaStore
	send  SendList

	state   atomic.Pointer[agent.State]
	wake    mailbox.Mailbox[struct{}]
	problem mailbox.Problem

	mutex  sync.Mutex
	deaths []plan.Death // that Run has yet to take

	// Run's own.
	dead    map[listOwner]*deadMember
	stale   bool // The dataplane's condemned connections are not those of dead.
	running sync.WaitGroup
}

type listOwner struct {
	instance table.Instance
	vip      netip.Addr
}

// A deadMember is one that this node, or another, has lately taken for Gone.
type deadMember struct {
	list  *cluster.ConnectionList
	until time.Time
	// notices is nil unless the evidence is this node's own.
	notices *orphans.Replicator
	stop    context.CancelFunc
}

// NewOrphans returns a reconciler that finds dead members' lists in the store, and passes them on with send.
func NewOrphans(node Node, store *orphans.ReplicaStore, send SendList) *Orphans {
	return &Orphans{Node: node, store: store, send: send, wake: mailbox.New[struct{}](), dead: map[listOwner]*deadMember{}, stale: true}
}

// Follow notes the deaths.
func (o *Orphans) Follow(state *agent.State) {
	o.mutex.Lock()
	defer o.mutex.Unlock()
	o.state.Store(state)
	o.deaths = append(o.deaths, state.Plan.Deaths...)
	o.wake.Put(struct{}{})
}

// Describe warns while connections can't be condemned.
func (o *Orphans) Describe(status *admin.Status) { status.Warn(o.problem.Get()) }

// Run works until ctx ends.
func (o *Orphans) Run(ctx context.Context) error {
	defer o.running.Wait()
	for {
		select {
		case <-ctx.Done():
			return nil
		case <-o.wake:
		case <-o.store.Noticed():
		}
		o.mutex.Lock()
		state, deaths := o.state.Load(), o.deaths
		o.deaths = nil
		o.mutex.Unlock()

		if state != nil && state.Plan.Settled {
			o.reconcile(ctx, state, deaths)
		}
	}
}

func (o *Orphans) reconcile(ctx context.Context, state *agent.State, deaths []plan.Death) {
	for _, list := range o.store.TakeNotices() {
		o.recordNotice(list)
	}
	for _, death := range deaths {
		if list := o.store.Latest(death.Instance, death.VIP); list != nil && list.Len() > 0 {
			o.recordDeath(ctx, list)
		}
	}
	for owner, member := range o.dead {
		switch {
		case member.isHeard(state): // Its next silence needs evidence of its own.
			member.stop()
		case time.Now().Before(member.until):
			member.passOn(state)
			continue
		}
		delete(o.dead, owner)
		o.stale = true
	}
	if o.stale {
		o.condemn()
	}
}

// recordNotice leaves the challenges to the member that sent it.
func (o *Orphans) recordNotice(list *cluster.ConnectionList) {
	owner := listOwner{list.Instance, list.VIP}
	o.clearTheWay(list)
	if o.dead[owner] == nil {
		o.dead[owner] = &deadMember{stop: func() {}}
	}
	o.dead[owner].list, o.dead[owner].until, o.stale = list, time.Now().Add(condemnationTime), true
}

func (o *Orphans) recordDeath(ctx context.Context, list *cluster.ConnectionList) {
	owner := listOwner{list.Instance, list.VIP}
	o.clearTheWay(list)
	if earlier := o.dead[owner]; earlier != nil {
		earlier.stop()
	}
	notice := *list
	notice.OwnerGone = true
	// The replicator's copy has a sequence by this node's clock, and only the owner's orders its lists.
	notices := orphans.NewReplicator(list.Instance, func(to table.MemberID, _ *cluster.ConnectionList) error { return o.send(to, &notice) })

	ctx, stop := context.WithCancel(ctx)
	o.dead[owner], o.stale = &deadMember{list: list, until: time.Now().Add(condemnationTime), notices: notices, stop: stop}, true
	o.running.Go(func() {
		ctx, cancel := context.WithTimeout(ctx, noticeTime)
		defer cancel()
		_ = notices.Run(ctx) // It never fails.
	})
	o.running.Go(func() {
		defer stop()
		o.challenge(ctx, list)
	})
}

// clearTheWay ends what is left here of earlier connections from the same ports. It would answer in place of the
// reset, and last for as long as the client goes on trying. Every member may send the list, and once is enough.
func (o *Orphans) clearTheWay(list *cluster.ConnectionList) {
	if known := o.dead[listOwner{list.Instance, list.VIP}]; known != nil && known.list.Sequence == list.Sequence {
		return
	}
	o.running.Go(func() {
		clients := make(map[netip.AddrPort]bool, list.Len())
		for i := range list.Len() {
			_, client := list.At(i)
			clients[client] = true
		}
		if err := sockets.EndTimeWaits(clients); err != nil {
			o.Log.Warn("a few clients of a dead master may be told late", zap.Stringer("vip", list.VIP), zap.Error(err))
		}
	})
}

// passOn names the members that should have the notice. Each gets it once, and again after a restart.
func (m *deadMember) passOn(state *agent.State) {
	if m.notices == nil {
		return
	}
	vip := m.list.VIP
	holders := orphans.LikelyHolders(state.ViewOf(vip), readsPositions(state))
	m.notices.Set(orphans.Replicas{
		Lists:  map[netip.Addr]*cluster.ConnectionList{vip: m.list},
		Stores: map[netip.Addr][]table.MemberID{vip: holders},
	})
}

func (o *Orphans) condemn() {
	var condemned []loader.Condemnation
	for _, member := range o.dead {
		expiresIn := time.Until(member.until)
		for i, position := range member.list.Positions {
			if position != (table.Position{}) {
				service, client := member.list.At(i)
				condemned = append(condemned, loader.Condemnation{Client: client, Service: service, Position: position, ExpiresIn: expiresIn})
			}
		}
	}
	err := o.Tables.SetCondemned(condemned)
	o.stale = err != nil
	o.problem.Set(err)
}

// challenge starts again once a long doubt has ended, for the connections that the dataplane could not recognise.
func (o *Orphans) challenge(ctx context.Context, list *cluster.ConnectionList) {
	inDoubt := func() bool { return len(o.state.Load().ViewOf(list.VIP).Doubts) > 0 }
	challenge := orphans.Challenge
	if hasStatefulFilter(o.state.Load().ViewOf(list.VIP)) {
		challenge = orphans.ChallengeAcrossFilter
	}
	count, err := challenge(ctx, list)
	o.logChallenged(ctx, list.VIP, count, err)
	if !inDoubt() {
		return
	}

	ctx, cancel := context.WithTimeout(ctx, doubtPatience)
	defer cancel()
	for inDoubt() {
		select {
		case <-ctx.Done():
			return
		case <-time.After(doubtPollInterval):
		}
	}
	count, err = challenge(ctx, list)
	o.logChallenged(ctx, list.VIP, count, err)
}

// hasStatefulFilter goes by the one path that such a filter leaves.
func hasStatefulFilter(view plan.VIPView) bool {
	return slices.ContainsFunc(view.Services, func(service plan.ServiceView) bool {
		return slices.ContainsFunc(service.Backends, func(b plan.BackendView) bool { return b.Path == plan.PathBothWays })
	})
}

// isHeard reports whether this node hears the member after all. A verdict that is another's also yields to any
// member's word. This node's own has taken account of that, and outranks it after a reboot.
func (m *deadMember) isHeard(state *agent.State) bool {
	hears := func(report plan.Report) bool {
		return slices.ContainsFunc(report.VIPs, func(part plan.VIPReport) bool {
			return part.VIP == m.list.VIP && slices.Contains(part.Hears, m.list.Instance)
		})
	}
	if ownVerdict := m.notices != nil; ownVerdict {
		return hears(state.Plan.Report)
	}
	members := state.ViewOf(m.list.VIP).Members
	return slices.ContainsFunc(state.Reports, func(report plan.Report) bool {
		isCurrent := func(member plan.MemberView) bool { return member.ID == report.ID && member.Agent }
		return hears(report) && slices.ContainsFunc(members, isCurrent)
	})
}
