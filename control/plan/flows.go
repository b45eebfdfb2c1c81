package plan

import (
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/xdplb/xdplb/loader/table"
)

// flows has the ports of one VIP that may have connections under NAT, each with when there was last a reason
// to think so. Flows are counted some time after they open, so a port stays for a while after its last
// backend has lost the NAT role.
type flows map[uint16]time.Time

func (f flows) observe(at *moment, vip netip.Addr) {
	for service, count := range at.Flows {
		if service.Addr() == vip && count > 0 {
			f[service.Port()] = at.now
		}
	}
}

// follow takes in the VIP's part of the latest table.
func (f flows) follow(now time.Time, entry table.VIP) {
	for _, service := range entry.Services {
		if opensFlows(service.Backends) {
			f[service.Port] = now
		}
	}
	maps.DeleteFunc(f, func(_ uint16, last time.Time) bool { return now.Sub(last) >= stableFor })
}

func (f flows) ports() []uint16 { return slices.Sorted(maps.Keys(f)) }

func opensFlows(backends []table.Backend) bool {
	return slices.ContainsFunc(backends, func(b table.Backend) bool { return b.Roles&table.NAT != 0 })
}
