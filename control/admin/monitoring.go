package admin

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/netip"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/xdplb/xdplb/control/mailbox"
	"github.com/xdplb/xdplb/control/port"
)

// ProbeVariable tells the agent where the kubelet probes it. That is fixed in the pod's manifest, while the config's
// metrics address may change.
const ProbeVariable = "XDPLB_PROBE_ADDRESS"

// monitoringPorts are the listeners for one metrics address.
type monitoringPorts struct {
	metricsAt, probesAt netip.AddrPort
	// probes is nil unless the kubelet would miss the other.
	metrics, probes *port.TCP
}

func openMonitoringPorts(metricsAt, probesAt netip.AddrPort) (_ *monitoringPorts, err error) {
	ports := &monitoringPorts{metricsAt: metricsAt, probesAt: probesAt}
	if ports.metrics, err = port.ListenTCP(metricsAt, new(port.Budget)); err != nil {
		return nil, fmt.Errorf("%w: free that address, or set `metricsAddress` to another", err)
	}
	covered := metricsAt == probesAt || metricsAt.Addr().IsUnspecified() && metricsAt.Port() == probesAt.Port()
	if probesAt.IsValid() && !covered {
		// Whoever moves the metrics away from an address that is lost or taken must be able to.
		ports.probes, _ = port.ListenTCP(probesAt, new(port.Budget))
	}
	return ports, nil
}

func (p *monitoringPorts) close() error {
	err := p.metrics.Close()
	if p.probes != nil {
		err = errors.Join(err, p.probes.Close())
	}
	return err
}

// serve returns when ctx ends or the ports are closed.
func (p *monitoringPorts) serve(ctx context.Context, all, probes http.Handler) error {
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return serve(ctx, p.metrics, all) })
	if p.probes != nil {
		group.Go(func() error { return serve(ctx, p.probes, probes) })
	}
	return group.Wait()
}

// monitoring serves metrics and probes at an address that can move.
type monitoring struct {
	moved mailbox.Mailbox[struct{}]

	mutex sync.Mutex
	ports *monitoringPorts
}

func (m *monitoring) current() *monitoringPorts {
	m.mutex.Lock()
	defer m.mutex.Unlock()
	return m.ports
}

// move leaves the address as it was if it fails.
func (m *monitoring) move(metricsAt netip.AddrPort) error {
	m.mutex.Lock()
	defer m.mutex.Unlock()

	old := m.ports
	if old.metricsAt == metricsAt {
		return nil
	}
	_ = old.close() // The new ones may overlap them.
	next, err := openMonitoringPorts(metricsAt, old.probesAt)
	if err != nil {
		var backErr error
		if next, backErr = openMonitoringPorts(old.metricsAt, old.probesAt); backErr != nil {
			return errors.Join(err, backErr)
		}
	}
	m.ports = next
	m.moved.Put(struct{}{})
	return err
}

func (m *monitoring) run(ctx context.Context, all, probes http.Handler) error {
	for {
		if err := m.current().serve(ctx, all, probes); err != nil {
			return err
		}
		select {
		case <-ctx.Done():
			return nil
		case <-m.moved:
		}
	}
}
