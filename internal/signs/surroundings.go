package signs

import (
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/xdplb/xdplb/loader/rtnetlink"
	"github.com/xdplb/xdplb/loader/table"
)

// A way is how the host reaches an address. It is zero if there is no route.
type way struct {
	// link has no MAC unless it is Ethernet.
	link    table.Link
	source  netip.Addr
	gateway netip.Addr // zero if the address is on the link
	mac     table.MAC  // the address's own, if the kernel knows it
	isOwn   bool       // the address is the host's, and the rest is zero
}

func (w way) isOnLink() bool {
	return w.link.MAC.IsUnicast() && w.source.IsValid() && !w.gateway.IsValid()
}

// A neighbour is an address on one interface.
type neighbour struct {
	link    table.Ifindex
	address netip.Addr
}

// surroundings are the host's routes and neighbours at one moment. What can't be read is taken to be absent,
// which can only withhold a sign.
type surroundings struct {
	macs    map[neighbour]table.MAC
	devices map[table.Ifindex]netlink.Link
}

func readSurroundings() surroundings {
	s := surroundings{macs: map[neighbour]table.MAC{}, devices: map[table.Ifindex]netlink.Link{}}
	entries, _ := rtnetlink.Neighbours()
	for _, entry := range entries {
		address, _ := netip.AddrFromSlice(entry.IP)
		mac, _ := table.MACFrom(entry.HardwareAddr)
		if address.IsValid() && mac.IsUnicast() {
			s.macs[neighbour{table.Ifindex(entry.LinkIndex), address.Unmap()}] = mac
		}
	}
	return s
}

// device returns nil for an interface that is gone.
func (s surroundings) device(index table.Ifindex) netlink.Link {
	device, known := s.devices[index]
	if !known {
		device, _ = netlink.LinkByIndex(int(index))
		s.devices[index] = device
	}
	return device
}

func (s surroundings) kindOf(index table.Ifindex) string {
	if device := s.device(index); device != nil {
		return device.Type()
	}
	return ""
}

// wayTo follows the routes, out of one interface unless that is zero.
func (s surroundings) wayTo(address netip.Addr, by table.Ifindex) (to way) {
	routes, err := netlink.RouteGetWithOptions(address.AsSlice(), &netlink.RouteGetOptions{OifIndex: int(by)})
	if err != nil || len(routes) == 0 {
		return way{}
	}
	route := routes[0]
	if route.Type != unix.RTN_UNICAST {
		return way{isOwn: route.Type == unix.RTN_LOCAL}
	}
	if via, ok := route.Via.(*netlink.Via); ok {
		route.Gw = via.Addr
	}
	source, _ := netip.AddrFromSlice(route.Src)
	gateway, _ := netip.AddrFromSlice(route.Gw)
	to.source, to.gateway, to.link.Index = source.Unmap(), gateway.Unmap(), table.Ifindex(route.LinkIndex)
	if to.gateway == address { // An onlink route is all that leads to its own gateway.
		to.gateway = netip.Addr{}
	}

	if device := s.device(to.link.Index); device != nil && device.Attrs().EncapType == "ether" {
		to.link.MAC, _ = table.MACFrom(device.Attrs().HardwareAddr)
	}
	to.mac = s.macs[neighbour{to.link.Index, address}]
	return to
}

func (s surroundings) defaultGateways(link table.Ifindex) (gateways []netip.Addr) {
	for _, address := range table.Faraway() {
		if to := s.wayTo(address, link); to.link.Index == link && to.gateway.IsValid() {
			gateways = append(gateways, to.gateway)
		}
	}
	return gateways
}

// neighboursOn lists the addresses whose MAC the kernel knows, in order.
func (s surroundings) neighboursOn(link table.Ifindex) (addresses []netip.Addr) {
	for known := range s.macs {
		if known.link == link {
			addresses = append(addresses, known.address)
		}
	}
	slices.SortFunc(addresses, netip.Addr.Compare)
	return addresses
}

// bridgePorts returns the port of a bridge on which each MAC was last seen.
func bridgePorts(bridge table.Ifindex) map[table.MAC]table.Ifindex {
	ports := map[table.MAC]table.Ifindex{}
	entries, _ := netlink.NeighList(0, unix.AF_BRIDGE)
	for _, entry := range entries {
		mac, _ := table.MACFrom(entry.HardwareAddr)
		if table.Ifindex(entry.MasterIndex) == bridge {
			ports[mac] = table.Ifindex(entry.LinkIndex)
		}
	}
	return ports
}
