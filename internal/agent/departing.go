package agent

import (
	"net/netip"
	"slices"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/loader/table"
)

// withDeparting adds to a member's planned table the VIPs that it has dropped and whose routes are still there.
// A route without a table entry would let the bare stack reset every other member's connections.
func withDeparting(planned, committed table.Table, routed map[netip.Addr]table.Ifindex) table.Table {
	if !planned.Self.IsValid() {
		return planned
	}
	for _, last := range committed.VIPs {
		_, wanted := planned.VIP(last.Address)
		if !wanted && routed[last.Address] != 0 && hasRoom(planned, last) {
			planned.VIPs = append(slices.Clip(planned.VIPs), departing(last))
		}
	}
	return planned
}

// departing returns an entry that answers no ARP, forwards nothing and resets nothing.
func departing(last table.VIP) table.VIP {
	entry := table.VIP{Address: last.Address, Link: last.Link, DropOtherPorts: last.DropOtherPorts}
	for _, service := range last.Services {
		entry.Services = append(entry.Services, table.Service{
			Name: service.Name, Port: service.Port, Protocol: service.Protocol, Target: service.Target, Redirected: service.Redirected, Patient: true,
		})
	}
	return entry
}

func hasRoom(t table.Table, entry table.VIP) bool {
	services := len(entry.Services)
	for _, vip := range t.VIPs {
		services += len(vip.Services)
	}
	return len(t.VIPs) < config.MaxVIPs && services <= config.MaxServices
}
