package host

import (
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/xdplb/xdplb/loader/table"
)

// subnetByRoute returns the subnet around an address, and its interface, if the kernel's best route to it
// leads through no gateway. It asks the kernel instead of listing the routes, of which there may be very many.
//
// A route to the address alone, as the local one of a VIP or of the node itself, hides that subnet. The
// addresses beside it then stand in.
func subnetByRoute(address netip.Addr) (subnet netip.Prefix, link table.Ifindex, found bool) {
	const nearby = 8
	for flipped := range byte(nearby) {
		probe := address.AsSlice()
		probe[len(probe)-1] ^= flipped
		routes, err := netlink.RouteGetWithOptions(probe, &netlink.RouteGetOptions{FIBMatch: true})
		if err != nil || len(routes) == 0 || routes[0].Dst == nil {
			break
		}
		route, to := routes[0], prefixOf(routes[0].Dst)
		direct := route.Gw == nil && route.Via == nil && route.LinkIndex != 0
		aboutAnother := flipped != 0 && !to.Contains(address)
		if route.Type != unix.RTN_UNICAST || aboutAnother || direct && to.IsSingleIP() {
			continue
		}
		// Any interface may have a default or link-local route as a last resort.
		return to, table.Ifindex(route.LinkIndex), direct && to.Addr().IsGlobalUnicast()
	}
	return subnet, 0, false
}

// findSubnets looks for the subnet of each address that has none of its own, such as a /32 or /128.
func (i *Interface) findSubnets() {
	for _, address := range i.Addresses {
		if !i.Ethernet || i.Kind == "dummy" || !address.IsSingleIP() {
			continue
		}
		if subnet, link, found := subnetByRoute(address.Addr()); found && link == i.Index {
			i.addSubnet(subnet)
		}
	}
}

// interfaceByRoute returns the interface that a route puts a VIP on. While the VIP is served, its local route
// may hide one that says otherwise, so the answer is not taken against an earlier choice.
func (n Network) interfaceByRoute(vip netip.Addr, earlier table.Ifindex) *Interface {
	_, link, found := subnetByRoute(vip)
	if !found || link != earlier && n.byIndex(earlier) != nil {
		return nil
	}
	if device := n.byIndex(link); device != nil && device.Ethernet && len(device.Addresses) > 0 {
		return device
	}
	return nil
}
