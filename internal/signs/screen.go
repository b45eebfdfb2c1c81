package signs

import (
	"net/netip"

	"github.com/xdplb/xdplb/loader/table"
)

// A screen says who on one interface may be a witness. An insider may not, under any of its addresses. Nor may
// a guest or a pod behind this host's own bridge, which answers with the cable out.
type screen struct {
	around   surroundings
	kind     string
	insiders map[netip.Addr]table.MAC
	// memberMACs are what members say of themselves. insiderMACs adds those that insiders' addresses resolve to.
	memberMACs, insiderMACs map[table.MAC]bool
	ports                   map[table.MAC]table.Ifindex // if the interface is a bridge
	uplinks                 map[table.Ifindex]bool
}

// newScreen adds to uplinks the ports on which it finds insiders.
func newScreen(link table.Ifindex, around surroundings, insiders map[netip.Addr]table.MAC, uplinks map[table.Ifindex]bool) screen {
	s := screen{
		around: around, kind: around.kindOf(link), insiders: insiders, uplinks: uplinks,
		memberMACs: map[table.MAC]bool{}, insiderMACs: map[table.MAC]bool{},
	}
	for address, mac := range insiders {
		s.memberMACs[mac], s.insiderMACs[mac] = true, true
		s.insiderMACs[around.macs[neighbour{link, address}]] = true
	}
	delete(s.memberMACs, table.MAC{})
	delete(s.insiderMACs, table.MAC{})

	if s.kind == "bridge" {
		s.ports = bridgePorts(link)
	}
	for mac := range s.insiderMACs {
		if port, seen := s.ports[mac]; seen {
			uplinks[port] = true
		}
	}
	return s
}

func (s screen) isInsider(address netip.Addr) bool {
	_, is := s.insiders[address]
	return is
}

// admitsGateway takes one whose MAC insiders resolve to, as they do where it answers for them.
func (s screen) admitsGateway(mac table.MAC) bool { return !s.memberMACs[mac] && !s.mayBeGuest(mac) }

func (s screen) admitsNeighbour(mac table.MAC) bool {
	portsAreHidden := s.kind == "openvswitch"
	return mac.IsUnicast() && !s.insiderMACs[mac] && !portsAreHidden && !s.mayBeGuest(mac)
}

func (s screen) mayBeGuest(mac table.MAC) bool {
	if s.kind != "bridge" {
		return false
	}
	port, seen := s.ports[mac]
	if !seen {
		return true
	}
	switch s.around.kindOf(port) {
	case "device", "bond", "team", "vlan":
		return false
	default:
		return !s.uplinks[port]
	}
}
