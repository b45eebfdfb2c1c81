package backend

import (
	"fmt"
	"net/netip"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/control/plan"
)

// addUDPFlows counts a flow as open once it has had a second datagram, which a flood's and a DNS query's have not.
func (t *censusTaker) addUDPFlows(census *Census) error {
	flows, err := t.kernel.UDPFlows()
	for service, count := range flows {
		if count.Lasting > 0 {
			census.UDPFlows[service] = plan.UDPFlows{Open: count.Lasting, Displaced: count.Displaced}
		}
	}
	return err
}

// assumingUDPFlows returns a copy in which every service that lacks a count has one displaced flow, which keeps it seeking.
func assumingUDPFlows(counted map[netip.AddrPort]plan.UDPFlows, vips []config.VIP) map[netip.AddrPort]plan.UDPFlows {
	raised := map[netip.AddrPort]plan.UDPFlows{}
	for _, vip := range vips {
		for _, service := range vip.Services {
			if id := service.PortID().On(vip.Address); id.IsUDP() {
				last := counted[id.AddrPort()]
				raised[id.AddrPort()] = plan.UDPFlows{Open: max(last.Open, 1), Displaced: max(last.Displaced, 1)}
			}
		}
	}
	return raised
}

// refreshUDPListeners spares a node without UDP services the module that it takes.
func (m *Monitor) refreshUDPListeners(vips []config.VIP) error {
	if !(config.Config{VIPs: vips}).ServesUDP() {
		return nil
	}
	listeners, err := m.kernel.UDPListeners()
	if err != nil {
		return fmt.Errorf("for UDP: %w", err)
	}
	m.udpListeners = listeners
	return nil
}
