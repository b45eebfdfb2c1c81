package chaos

import (
	"net/netip"
	"time"

	"github.com/xdplb/xdplb/lab/labtest"
	"github.com/xdplb/xdplb/lab/workload"
)

// traffic is the load on each VIP.
var traffic = workload.Config{
	Interval: 20 * time.Millisecond,
	Busy:     25, Idle: 25, PingInterval: 100 * time.Millisecond, Lifetime: 20 * time.Second,
	Timeout: 15 * time.Second, // Longer than any fault, with the retransmissions that follow it.
}

const udpFlows = 25

func (r *rig) startLoads() {
	r.loads, r.twinLoads = map[netip.Addr]*workload.Load{}, map[member][]*workload.Load{}
	r.entries = map[netip.Addr]func() []entry{}
	for _, vip := range r.vips {
		r.entries[vip] = r.watchEntries(vip)
		for _, m := range (r.layout.everyone() &^ r.layout.clientsHost()).members() {
			load := twinTraffic
			load.Target = netip.AddrPortFrom(r.Nodes[m].AddrLike(vip), workload.DefaultPort)
			r.twinLoads[m] = append(r.twinLoads[m], r.startLoad(load))
		}

		load, twins := traffic, workload.Directory{}
		load.Target, load.Twins = netip.AddrPortFrom(vip, r.port()), &twins
		for _, m := range r.layout.backends.members() {
			twins[m.String()] = netip.AddrPortFrom(r.Nodes[m].AddrLike(vip), workload.DefaultPort)
		}
		if r.layout.udp {
			load.Flows = udpFlows
		}
		r.loads[vip] = r.startLoad(load)
	}
}

func (r *rig) startLoad(config workload.Config) *workload.Load {
	start := workload.Start
	if r.layout.client != outside {
		start = workload.StartProcess // Or it would pass the node's hooks by.
	}
	load := labtest.Must(start(r.loaded, config))(r.t)
	r.t.Cleanup(func() { _, _ = load.Stop() })
	return load
}

// A record is what the load on one VIP has met.
type record struct {
	workload.Report
	entries []entry
}

// reports has them by VIP.
type reports map[netip.Addr]record

func (r *rig) stop() (reports, *twins) {
	r.t.Helper()
	all, plain := reports{}, &twins{lost: map[member][]time.Time{}}
	for vip, load := range r.loads {
		all[vip] = record{labtest.Must(load.Stop())(r.t), r.entries[vip]()}
	}
	for m, loads := range r.twinLoads {
		for _, load := range loads {
			plain.note(m, labtest.Must(load.Stop())(r.t).Attempts)
		}
	}
	return all, plain
}
