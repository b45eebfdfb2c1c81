package loader

import (
	"slices"

	"github.com/xdplb/xdplb/loader/table"
)

// encodeLanes fills in the lanes, by which the shortcuts go. They only repeat the rest of
// the table, so that must be complete.
func (l layout) encodeLanes(raw *bpfTable) (err error) {
	hashes := map[int]uint64{}
	for i, id := range l.services {
		if !id.IsValid() {
			continue
		}
		dialled := id.AddrPort()
		lane, service := &raw.Lanes[i], &raw.Services[i]
		lane.Service, lane.Vip = uint8(i), uint8(serviceKey(service.Key).vip())
		vip := &raw.Vips[lane.Vip]
		lane.VipPrefix, lane.VipFold = addressPrefix(dialled.Addr()), foldAddress(dialled.Addr())
		lane.Port, lane.Link, lane.RowSet = swapPort(dialled.Port()), vip.Link, service.RowSet
		lane.InPlace = !service.Steered && !service.Redirected
		if id.IsUDP() {
			lane.Transport = uint8(bpfTransportUDP)
		}
		hashes[i] = lane.VipFold*hashFold + (uint64(lane.Transport)<<16 | uint64(lane.Port))

		// Packets under NAT find their flows on the full path.
		if vip.Link == noLink || service.Translating {
			lane.Link = noLink
			continue
		}
		lane.Self = newLaneNode(bpfStation{Mac: raw.Links[vip.Link].Mac}, false, false)
		opening, later := laneRoles(id, service, vip)
		for node, roles := range service.Roles {
			if node != int(raw.Self) {
				lane.Nodes[node] = newLaneNode(vip.Stations[node], table.Roles(roles)&opening != 0, table.Roles(roles)&later != 0)
			}
		}
	}
	raw.LaneSeed, err = fillBuckets(raw.LaneBuckets[:], bpfLimitSERVICE_BUCKET_BITS, hashes)
	return err
}

// laneRoles returns the role that opens a node's way for a packet that may be a flow's first, and for a later one.
func laneRoles(id table.ServiceID, service *bpfService, vip *bpfVip) (opening, later table.Roles) {
	isSought := func(roles uint8) bool { return table.Roles(roles)&table.Sought != 0 }
	switch {
	case service.LocalFirst, id.IsUDP() && (vip.LeastTunnelMtu != 0 || slices.ContainsFunc(service.Roles[:], isSought)):
		return 0, 0
	case id.IsUDP():
		return table.Taker, 0
	case service.Passing:
		return 0, table.Live
	default:
		return table.Ready, table.Live
	}
}

func newLaneNode(at bpfStation, ready, live bool) bpfLaneNode {
	way := func(open bool) bpfLaneWay {
		switch {
		case !open:
			return bpfLaneWayLANE_CLOSED
		case at.TunnelMtu == 0:
			return bpfLaneWayLANE_BARE
		default:
			return bpfLaneWayLANE_WRAPPED
		}
	}
	mac := at.Mac
	return bpfLaneNode{
		MacHead: uint32(mac.Word[0]) | uint32(mac.Word[1])<<16,
		MacTail: mac.Word[2],
		Ready:   uint8(way(ready)),
		Live:    uint8(way(live)),
	}
}
