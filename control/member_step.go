package control

import (
	"context"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/xdplb/xdplb/control/announce"
	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/loader"
	"github.com/xdplb/xdplb/loader/table"
)

// step is one turn of observe, plan and apply. It reports whether a stopping agent may exit.
func (m *member) step(ctx context.Context, round, news bool) (done bool, err error) {
	seen, err := m.observe(round)
	if err != nil {
		return false, err
	}
	next := m.planner.Step(time.Now(), seen)

	if round {
		m.prober.Send(m.committed.Links, append(m.surveys.probes(), next.Probes...))
	}
	if next.Settled {
		changed, err := m.apply(ctx, next, seen)
		if err != nil {
			return false, err
		}
		news = news || changed
	}
	if news {
		m.review()
	}
	for _, peer := range next.Sync {
		m.cluster.Sync(peer.Addr)
	}
	if next.Beacon {
		m.discovery.sendBeacons(m.sites, m.last.Report)
	}
	return m.stopping && (next.HandedOver || !next.Settled), nil
}

func (m *member) observe(round bool) (seen plan.Observations, err error) {
	if round {
		before := m.echoes
		if m.echoes, err = m.prober.Collect(); err != nil {
			return seen, err
		}
		// Silence may mean that this node's own dataplane was detached. If it claimed the VIP then,
		// its bare stack would reset every other member's connections.
		if slices.ContainsFunc(m.committed.Links, func(link table.Link) bool { return heardOn(link, before) && !heardOn(link, m.echoes) }) {
			m.reattach()
		}
	}
	rivals, err := m.dataplane.Rivals()
	seen = plan.Observations{
		Segments:      m.segments,
		Backends:      m.snapshot.Backends,
		Sockets:       m.snapshot.Census.Sockets,
		Flows:         m.snapshot.Census.Flows,
		Listed:        m.translator.listed,
		Hops:          m.translator.hops,
		NATPorts:      m.translator.ports,
		Occupants:     m.surveys.occupants(m.echoes),
		IdleAnswerers: m.idleAnswerers,
		Rivals:        make(map[netip.Addr]plan.Rival, len(rivals)),
		Round:         round,
		Echoes:        m.echoes,
		Drained:       m.memo.drained(),
		Stopping:      m.stopping,
	}
	for vip, rival := range rivals {
		seen.Rivals[vip] = plan.Rival(rival)
	}
	return seen, err
}

func heardOn(link table.Link, echoes map[plan.Endpoint]plan.Echo) bool {
	for endpoint := range echoes {
		if endpoint.Link == link.Index {
			return true
		}
	}
	return false
}

// apply carries a plan out. An error ends the agent: its lease then runs out and the others take
// over, which is safer than going on with promises that the kernel has not been told of.
func (m *member) apply(ctx context.Context, next plan.Plan, seen plan.Observations) (changed bool, err error) {
	next.Table.Links = m.committed.Links // The attacher lets an interface go in its own time.
	if changed, err = m.commit(next.Table); err != nil {
		return false, err
	}
	if changed || m.served == nil {
		m.delivery.follow(next.Table, next.Report, m.sites)
		if err := m.serve(next.Table); err != nil {
			return false, err
		}
	}
	for vip := range seen.Rivals {
		if err := m.dataplane.Acknowledge(vip); err != nil {
			return false, err
		}
	}
	if err := m.renewLease(next.Report.Revision); err != nil {
		return false, err
	}

	if next.Report.Revision != m.last.Report.Revision {
		m.cluster.Publish(next.Report, next.Audience)
		changed = true
	}
	for _, vip := range next.Announce {
		if err := announce.Claim(m.sender, m.segments[vip].Link, vip); err != nil {
			m.log.Warn("announcement not sent", zap.Stringer("vip", vip), zap.Error(err))
		}
	}
	for _, death := range next.Deaths {
		m.abandonBackends(ctx, death.Targets)
		m.funerals.Go(func() {
			count, err := m.executor.Execute(ctx, death.Instance, death.VIP)
			m.logProdded(ctx, death.VIP, count, err)
		})
	}
	for _, vip := range next.Reunions {
		m.auditor.Audit(vip)
	}
	m.surveys.keep(next.Passive, m.segments)
	m.last = next
	return changed, nil
}

// serve follows the table, so that the connect hook knows a VIP before its route draws local clients.
func (m *member) serve(t table.Table) error {
	vips := make(map[netip.Addr]table.Ifindex, len(t.VIPs))
	for _, vip := range t.VIPs {
		vips[vip.Address] = vip.Link
	}
	if m.served != nil && maps.Equal(vips, m.served) {
		return nil
	}
	if err := m.keeper.Serve(vips); err != nil {
		return err
	}
	m.served = vips

	// The kubelet dials a VIP before its static pods run. Such a connection went over the wire, and the
	// new route now swallows its packets both ways.
	for vip := range vips {
		if slices.Contains(m.last.Passive, vip) {
			m.closeStranded(vip)
		}
	}
	return nil
}

// renewLease lets a stopping agent's run out at once, so that the dataplane yields to the next claim.
func (m *member) renewLease(revision plan.Revision) error {
	m.lease.Revision, m.lease.ExpiresAt = uint64(revision), loader.Now()
	if !m.stopping {
		m.lease.ExpiresAt += loader.KernelTime(max(leaseTime, 4*m.settings.config.ProbeInterval))
	}
	if err := m.dataplane.SetLease(m.lease); err != nil {
		return fmt.Errorf("renew the lease: %w", err)
	}
	return nil
}
