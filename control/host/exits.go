package host

import (
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/xdplb/xdplb/loader/rtnetlink"
	"github.com/xdplb/xdplb/loader/table"
)

// HasRoute reports whether the kernel has a way from one of this node's addresses to another machine's.
func HasRoute(from, to netip.Addr) bool {
	routes, err := netlink.RouteGetWithOptions(to.AsSlice(), &netlink.RouteGetOptions{SrcAddr: from.AsSlice()})
	return err == nil && len(routes) > 0
}

// IsSilentNeighbour reports whether the kernel has asked for a neighbour's MAC and has none. It has the kernel
// ask if need be, so a neighbour that is new to it is silent for a moment.
func IsSilentNeighbour(interfaceName string, address netip.Addr) bool {
	device, err := netlink.LinkByName(interfaceName)
	if err != nil {
		return false
	}
	link := table.Ifindex(device.Attrs().Index)
	neighbours, err := rtnetlink.Neighbours()
	if err != nil || resolve(link, address, neighbours).IsUnicast() {
		return false
	}

	// An interface without ARP, such as a tunnel, has no MACs and yet no silent neighbours.
	neighbours, _ = rtnetlink.Neighbours()
	for _, neighbour := range neighbours {
		if table.Ifindex(neighbour.LinkIndex) == link && neighbour.IP.Equal(address.AsSlice()) {
			return neighbour.State&(netlink.NUD_INCOMPLETE|netlink.NUD_FAILED) != 0
		}
	}
	return false
}

// IsLocal reports whether the kernel keeps a packet for the address on this node.
func IsLocal(address netip.Addr) bool {
	routes, err := netlink.RouteGet(address.AsSlice())
	return err == nil && len(routes) > 0 && routes[0].Type == unix.RTN_LOCAL
}
