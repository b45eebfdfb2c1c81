package backend

import (
	"net/netip"

	"github.com/xdplb/xdplb/control/sockets"
	"github.com/xdplb/xdplb/internal/netfilter"
	"github.com/xdplb/xdplb/loader"
)

// A kernel is all that a Monitor asks of the host. Any call may fail, even after it has visited some.
type kernel interface {
	Listeners() (sockets.Listeners, error)
	UDPListeners() (sockets.Listeners, error)
	UDPFlows() (map[netip.AddrPort]loader.UDPFlows, error)
	VisitConnections(vips []netip.Addr, visit func(sockets.Connection)) error
	VisitTranslations(vips []netip.Addr, visit func(netfilter.Translation)) error
	SweepFlows(keep func(loader.Flow) bool) error
	// Accepted and Translated are the dataplane's counters.
	Accepted() (uint64, error)
	Translated() (uint64, error)
	Close()
}

type hostKernel struct {
	*loader.Dataplane
	netfilter.Conntrack
}

func (*hostKernel) Listeners() (sockets.Listeners, error) { return sockets.ReadListeners() }

func (*hostKernel) UDPListeners() (sockets.Listeners, error) { return sockets.ReadUDPListeners() }

func (*hostKernel) VisitConnections(vips []netip.Addr, visit func(sockets.Connection)) error {
	return sockets.VisitConnections(vips, visit)
}

// Close leaves the dataplane to its owner.
func (k *hostKernel) Close() { k.Conntrack.Close() }
