package table

import (
	"slices"
	"time"
)

// UDPFlowLifetime is how long a backend remembers a flow after its latest datagram.
const UDPFlowLifetime = 2 * time.Minute

// ServesUDP reports whether any service is for UDP.
func (t Table) ServesUDP() bool {
	return slices.ContainsFunc(t.VIPs, func(vip VIP) bool { return slices.ContainsFunc(vip.Services, Service.isUDP) })
}

// WithoutUDP returns a copy that has only the TCP services.
func (t Table) WithoutUDP() Table {
	t.VIPs = slices.Clone(t.VIPs)
	for i, vip := range t.VIPs {
		t.VIPs[i].Services = slices.DeleteFunc(slices.Clone(vip.Services), Service.isUDP)
	}
	return t
}

func (s Service) isUDP() bool { return s.Protocol == UDP }

// Seeks reports whether a datagram is first offered to the backends that may have its flow.
func (s Service) Seeks() bool {
	return slices.ContainsFunc(s.Backends, func(b Backend) bool { return b.Roles&Sought != 0 })
}
