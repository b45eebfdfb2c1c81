package loader

import (
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/xdplb/xdplb/loader/table"
)

// UDPFlows counts those of one service that this node's backend has had a datagram of within table.UDPFlowLifetime.
type UDPFlows struct {
	// New have had one datagram, and Lasting more.
	New     int `json:"new"`
	Lasting int `json:"lasting"`
	// Displaced counts those among the Lasting that the hash alone would no longer bring here.
	Displaced int `json:"displaced"`
}

// UDPFlows returns the counts of each UDP service that has any flows.
func (d *Dataplane) UDPFlows() (map[netip.AddrPort]UDPFlows, error) {
	counts := map[netip.AddrPort]UDPFlows{}
	err := d.visitUDPFlows(func(service netip.AddrPort, flow udpFlow) {
		count := counts[service]
		switch flow.state() {
		case bpfUdpFlowStateUDP_FLOW_NEW:
			count.New++
		case bpfUdpFlowStateUDP_FLOW_DISPLACED:
			count.Displaced++
			fallthrough
		default:
			count.Lasting++
		}
		counts[service] = count
	})
	return counts, err
}

// ForgetUDPFlows forgets up to so many of a service's Lasting flows, whose next datagrams then go where new ones do.
func (d *Dataplane) ForgetUDPFlows(service netip.AddrPort, most int) (forgotten int, err error) {
	var writeErr error
	err = d.visitUDPFlows(func(of netip.AddrPort, flow udpFlow) {
		if of != service || forgotten == most || flow.state() == bpfUdpFlowStateUDP_FLOW_NEW || writeErr != nil {
			return
		}
		flow.entries.States[flow.place] = uint8(bpfUdpFlowStateUDP_FLOW_NONE)
		if writeErr = d.maps.UdpFlows.Put(flow.slot, flow.entries); writeErr == nil {
			forgotten++
		}
	})
	return forgotten, errors.Join(err, writeErr)
}

// A udpFlow is one place in a copy of its slot.
type udpFlow struct {
	slot    uint32
	entries *bpfUdpFlows
	place   int
}

func (f udpFlow) state() bpfUdpFlowState { return bpfUdpFlowState(f.entries.States[f.place]) }

// age is negative for a flow whose latest datagram came after the given time.
func (f udpFlow) age(now KernelTime) time.Duration {
	return time.Duration(int32(uint32(now>>bpfUdpLimitUDP_TICK_BITS)-f.entries.SeenAt[f.place])) << bpfUdpLimitUDP_TICK_BITS
}

func (d *Dataplane) visitUDPFlows(visit func(service netip.AddrPort, flow udpFlow)) error {
	live, now := d.live.Load(), Now()
	if !live.raw.ServesUdp {
		return nil
	}
	var entries bpfUdpFlows
	err := visitEntries(d.maps.UdpFlows, func(slot uint32, read bpfUdpFlows) {
		entries = read
		for place, index := range entries.Services {
			flow, service := udpFlow{slot, &entries, place}, live.services[int(index)%len(live.services)]
			if flow.state() != bpfUdpFlowStateUDP_FLOW_NONE && service.IsUDP() && flow.age(now).Abs() <= table.UDPFlowLifetime {
				visit(service.AddrPort(), flow)
			}
		}
	})
	if err != nil {
		return fmt.Errorf("read the UDP flows: %w", err)
	}
	return nil
}
