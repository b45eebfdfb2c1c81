package control

import (
	"context"
	"net/netip"
	"slices"

	"go.uber.org/zap"

	"github.com/xdplb/xdplb/control/cluster"
	"github.com/xdplb/xdplb/control/orphans"
	"github.com/xdplb/xdplb/control/sockets"
	"github.com/xdplb/xdplb/loader"
	"github.com/xdplb/xdplb/loader/table"
)

// reviewListed follows the backends that have no agent.
func (m *member) reviewListed(ctx context.Context) {
	m.abandonBackends(ctx, m.translator.review(m.network))
	m.translator.findHops(m.sites, m.views)
}

// abandonBackends ends, in the background, this node's connections to dead backends: those of its own
// clients, and those that it translates.
func (m *member) abandonBackends(ctx context.Context, dead []netip.AddrPort) {
	if len(dead) == 0 {
		return
	}
	m.delivery.relay.Abandon(dead)
	m.funerals.Go(func() { m.closeSteered(dead) })
	m.funerals.Go(func() {
		lists := map[netip.Addr]*cluster.ConnectionList{}
		err := m.dataplane.SweepFlows(func(flow loader.Flow) (keep bool) {
			if !slices.Contains(dead, flow.Backend) {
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
		if err != nil {
			m.log.Warn("flows to a dead backend were not all ended", zap.Error(err))
		}
		for vip, list := range lists {
			m.funerals.Go(func() {
				count, err := orphans.Prod(ctx, list)
				m.logProdded(ctx, vip, count, err)
			})
		}
	})
}

// closeStranded ends this node's own connections to a VIP that it has just made local. It is quick, and
// must not run beside the loop, where it would catch connections made since.
func (m *member) closeStranded(vip netip.Addr) {
	count, err := sockets.CloseTo(vip)
	if err != nil {
		m.log.Warn("earlier local connections to the VIP were not all closed", zap.Stringer("vip", vip), zap.Error(err))
	}
	if count > 0 {
		m.log.Info("closed earlier local connections to the VIP", zap.Stringer("vip", vip), zap.Int("connections", count))
	}
}

func (m *member) logProdded(ctx context.Context, vip netip.Addr, count int, err error) {
	switch {
	case ctx.Err() != nil:
	case err != nil:
		m.log.Warn("a dead backend's idle clients were not told", zap.Stringer("vip", vip), zap.Error(err))
	case count > 0:
		m.log.Info("told a dead backend's clients", zap.Stringer("vip", vip), zap.Int("connections", count))
	}
}

func (n *node) logFailedAudit(err error) {
	n.log.Warn("connections that their clients have forgotten may stay open", zap.Error(err))
}

// makeWill leaves this node's connections with the members that would end them if it died.
func (m *member) makeWill() {
	will := orphans.Will{Lists: m.snapshot.Census.Lists, Executors: map[netip.Addr][]table.MemberID{}}
	for _, view := range m.views {
		will.Executors[view.Address] = orphans.Executors(view)
	}
	m.testator.Wills.Put(will)
}
