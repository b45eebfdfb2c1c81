package loader

import "github.com/xdplb/xdplb/loader/table"

// encodeLanes fills in the lanes, from which bpf/shortcut.h forwards. They only repeat the rest of
// the table, so that must be complete.
func (l layout) encodeLanes(raw *bpfTable) (err error) {
	hashes := map[int]uint64{}
	for i, id := range l.services {
		if !id.IsValid() || id.IsUDP() {
			continue
		}
		dialled := id.AddrPort()
		lane, service := &raw.Lanes[i], &raw.Services[i]
		lane.Vip = uint8(serviceKey(service.Key).vip())
		vip := &raw.Vips[lane.Vip]
		lane.VipPrefix, lane.VipFold = addressPrefix(dialled.Addr()), foldAddress(dialled.Addr())
		lane.Port, lane.Link, lane.RowSet = swapPort(dialled.Port()), vip.Link, service.RowSet
		hashes[i] = lane.VipFold*hashFold + uint64(lane.Port)

		// A lane without nodes leaves its packets to the full path, where those under NAT find their flows.
		if vip.Link == noLink || service.Translating || service.LocalFirst {
			continue
		}
		lane.Self = newLaneNode(bpfStation{Mac: raw.Links[vip.Link].Mac}, 0)
		for node, roles := range service.Roles {
			if service.Passing {
				roles &^= uint8(table.Ready)
			}
			if node != int(raw.Self) {
				lane.Nodes[node] = newLaneNode(vip.Stations[node], table.Roles(roles))
			}
		}
	}
	raw.LaneSeed, err = fillBuckets(raw.LaneBuckets[:], bpfLimitSERVICE_BUCKET_BITS, hashes)
	return err
}

func newLaneNode(at bpfStation, roles table.Roles) bpfLaneNode {
	wayFor := func(role table.Roles) bpfLaneWay {
		switch {
		case roles&role == 0:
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
		Ready:   uint8(wayFor(table.Ready)),
		Live:    uint8(wayFor(table.Live)),
	}
}
