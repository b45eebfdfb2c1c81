package control

import (
	"context"
	"errors"
	"net/netip"
	"slices"

	"github.com/xdplb/xdplb/control/backend"
	"github.com/xdplb/xdplb/control/host"
	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/loader/table"
)

// A scan is one look at the host's network, and what repairing it came to.
type scan struct {
	network host.Network // nil if it could not be read
	err     error
}

// watchHost repairs beside the loop, because netlink can keep a caller waiting for a long time.
func (m *member) watchHost(ctx context.Context) error {
	return host.Watch(ctx, func(network host.Network, err error) {
		var repaired []string
		if err == nil {
			repaired, err = m.keeper.Repair(network)
		}
		for _, what := range repaired {
			m.noteRepair(what)
		}
		m.scans.Put(scan{network, err})
	})
}

// noteRepair may be called from any goroutine.
func (m *member) noteRepair(what string) {
	select {
	case m.repairs <- what:
	default:
	}
}

// takeScan follows a change to the host's interfaces.
func (m *member) takeScan(latest scan) {
	m.problems.set("host", latest.err)
	if latest.network == nil {
		return
	}
	m.network = latest.network
	cfg, before := m.settings.config, m.sites

	sites, problems := m.network.Locate(cfg, m.committed)
	m.problems.set("interface", errors.Join(problems...))
	m.sites = m.network.Linger(sites, before)
	m.problems.set("name", m.followAddress(before))
	m.problems.set("address", m.checkAddresses())
	if slices.Equal(m.sites.Links(cfg.VIPs), before.Links(cfg.VIPs)) {
		m.noteSites()
	} else {
		m.reattach()
	}
}

func (m *member) reattach() {
	m.problems.set("pins", m.pin())
	m.problems.set("attach", m.attacher.ensure(m.settings.config, m.sites))
	m.noteSites()
}

// noteSites tells all that depends on the sites.
func (m *member) noteSites() {
	m.segments = make(map[netip.Addr]plan.Segment, len(m.sites))
	m.idleAnswerers = make(map[netip.Addr][]table.MAC, len(m.sites))
	addresses := make(map[netip.Addr]netip.Addr, len(m.sites))
	for vip, site := range m.sites {
		mode, attached := m.attacher.modes[site.Link.Index]
		addresses[vip] = site.Address
		m.idleAnswerers[vip] = m.network.IdleAnswerers(vip)
		m.segments[vip] = plan.Segment{
			Link:    site.Link,
			Address: site.Address,
			// Without its dataplane a node hears no echo, just as without its cable.
			Carrier:      site.Interface.Carrier && attached,
			Attach:       string(mode),
			VIPIsAddress: m.network.Has(vip),
			Remote:       site.Remote,
		}
	}
	m.backends.Targets.Put(backend.Targets{VIPs: m.settings.config.VIPs, Addresses: addresses, Unlisted: m.translator.unlisted(m.network)})
	m.discovery.update(m.network, m.sites, m.views)
}
