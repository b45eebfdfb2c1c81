package control

import (
	"context"
	"time"

	"go.uber.org/zap"

	"github.com/xdplb/xdplb/control/pulse"
)

const (
	// handoverLimit is how long a stopping holder waits for another member to claim its VIPs.
	handoverLimit = 700 * time.Millisecond
	// inspectionInterval is the least time between two checks of pins and attachments without a reason.
	inspectionInterval = 1500 * time.Millisecond
	inspectionBackoff  = 10 * time.Second
)

func (m *member) loop(ctx context.Context) error {
	probes, err := pulse.NewTicker()
	if err != nil {
		return err
	}
	defer probes.Stop()
	if err := probes.Reset(m.settings.config.ProbeInterval); err != nil {
		return err
	}
	upkeep := time.NewTicker(upkeepInterval)
	defer upkeep.Stop()

	m.reviewListed(ctx)
	stop := ctx.Done()
	var deadline <-chan time.Time
	for {
		var round, news bool
		select {
		case <-probes.C:
			round = true
		case <-m.cluster.Arrived():
			news = m.takeReports()
		case m.snapshot = <-m.backends.Snapshots:
			m.makeWill()
			m.lease.Connections = uint32(m.snapshot.Census.TotalOpen())
		case latest := <-m.scans:
			m.takeScan(latest)
		case what := <-m.repairs:
			m.journal.repaired(what)
		case m.peers = <-m.resolver.Lists:
			m.discovery.joinPeers(m.peers.Addresses)
			m.noteSites()
			m.reviewListed(ctx)
		case <-m.translator.checks.Changed():
			m.reviewListed(ctx)
			news = true
		case hops := <-m.translator.finder.Found:
			m.translator.takeHops(hops)
		case next := <-m.reloader.changes:
			m.prepare(next)
		case next := <-m.preparer.ready:
			m.reload(next, m.reconfigure)
			if err := probes.Reset(m.settings.config.ProbeInterval); err != nil {
				return err
			}
			news = true
		case request := <-m.desk.requests:
			request(m)
		case <-upkeep.C:
			m.upkeep()
			m.reviewListed(ctx)
			news = true
		case <-stop:
			m.stopping, stop, deadline = true, nil, time.After(handoverLimit)
		case <-deadline:
			return nil
		}

		done, err := m.step(ctx, round, news)
		if done || err != nil {
			return err
		}
	}
}

func (m *member) takeReports() (news bool) {
	for _, report := range m.cluster.TakeReports() {
		fresh, err := m.planner.Receive(time.Now(), report)
		if fresh {
			m.cluster.Relay(report)
			news = true
		}
		if err != nil {
			m.log.Warn("report ignored", zap.Error(err))
		}
	}
	return news
}

func (m *member) upkeep() {
	m.problems.set("native XDP", m.attacher.tryNative(m.sites, m.planner.Reports()))
	// These calls can wait on the kernel's network lock, and after a failure they load programs anew.
	if now := time.Now(); !now.Before(m.nextInspection) {
		m.reattach()
		m.attachConnectHookOrWarn()
		m.nextInspection = now.Add(inspectionInterval)
		if m.problems["attach"] != nil || m.problems["connect hook"] != nil {
			m.nextInspection = now.Add(inspectionBackoff)
		}
	}
	if m.last.Settled {
		m.problems.set("detach", m.attacher.keepOnly(m.sites.Links(m.settings.config.VIPs)))
	}
	m.problems.set("survey", m.surveys.failure())
	m.discovery.joinPeers(m.peers.Addresses)
	m.discovery.duplicates.Ask(m.sites.KnownAs(m.settings.config.VIPs), m.settings.keys)
	m.journal.warn(m.warnings())
}
