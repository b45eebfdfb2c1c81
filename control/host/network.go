package host

import (
	"math"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/xdplb/xdplb/loader/rtnetlink"
	"github.com/xdplb/xdplb/loader/table"
)

// A Network is the machine's interfaces at one moment, ordered by index.
type Network []Interface

// An Interface is one network interface.
type Interface struct {
	Index    table.Ifindex
	Name     string
	MAC      table.MAC
	Ethernet bool
	// Kind is "device" for a NIC, and otherwise the type that `ip link add` takes.
	Kind    string
	Carrier bool
	MTU     table.MTU
	// Addresses has its unicast addresses of global scope, with their subnets' lengths.
	Addresses []Address

	// subnets are those that its addresses lie in, by their prefixes or by a route. A host's own prefix is none.
	subnets []netip.Prefix
	// unfit says why no VIP can be served on it, with the remedy. It is nil if one can.
	unfit error
	arp   arpHabits
	// spare says that it is up, is no port of a bond or bridge, and has no IPv4 address.
	spare bool
	// joined has the solicited-node groups that xdplb made it join.
	joined []netip.Addr
	// bound has the addresses of Services, if it is a service proxy's. They are not the node's own.
	bound []netip.Addr
	// mirrored has the VIPs that xdplb has put on it for that proxy to see.
	mirrored []netip.Addr
}

// An Address is one of an interface's own.
type Address struct {
	netip.Prefix
	// Lasting is false for one that is tentative, temporary or on its way out.
	Lasting bool
}

var solicitedNodeGroups = netip.MustParsePrefix("ff02::1:ff00:0/104")

// ReadNetwork asks the kernel for the interfaces with their addresses and subnets.
func ReadNetwork() (Network, error) {
	links, err := rtnetlink.Links()
	if err != nil {
		return nil, err
	}
	addresses, err := rtnetlink.Addresses()
	if err != nil {
		return nil, err
	}

	network := make(Network, len(links))
	for i, link := range links {
		attrs := link.Attrs()
		mac, hasMAC := table.MACFrom(attrs.HardwareAddr)
		network[i] = Interface{
			Index:    table.Ifindex(attrs.Index),
			Name:     attrs.Name,
			MAC:      mac,
			Ethernet: hasMAC && attrs.EncapType == "ether",
			Kind:     link.Type(),
			MTU:      table.MTU(min(attrs.MTU, math.MaxUint16)),
			unfit:    whyUnfit(link, links),
			spare:    attrs.RawFlags&unix.IFF_UP != 0 && attrs.MasterIndex == 0,
			// IFF_RUNNING comes once the interface can really send, which may be after IFF_LOWER_UP.
			Carrier: attrs.RawFlags&(unix.IFF_LOWER_UP|unix.IFF_RUNNING) == unix.IFF_LOWER_UP|unix.IFF_RUNNING,
		}
	}
	slices.SortFunc(network, func(a, b Interface) int { return int(a.Index - b.Index) })
	for _, address := range addresses {
		if device := network.byIndex(table.Ifindex(address.LinkIndex)); device != nil {
			device.add(address)
		}
	}
	for i := range network {
		network[i].findSubnets()
		if network[i].mayLeadOutside() {
			network[i].arp = readARPHabits(network[i])
		}
	}
	return network, nil
}

func (i *Interface) addSubnet(prefix netip.Prefix) {
	if !prefix.IsSingleIP() && !slices.Contains(i.subnets, prefix.Masked()) {
		i.subnets = append(i.subnets, prefix.Masked())
	}
}

func (i *Interface) add(address netlink.Addr) {
	prefix := prefixOf(address.IPNet)
	unsettled := unix.IFA_F_TENTATIVE | unix.IFA_F_DADFAILED | unix.IFA_F_DEPRECATED | unix.IFA_F_TEMPORARY
	if prefix.Addr().Is4() {
		i.spare = false
		unsettled &^= unix.IFA_F_TEMPORARY // In IPv4 this bit means secondary.
	}
	switch {
	case address.Flags&unix.IFA_F_MCAUTOJOIN != 0 && solicitedNodeGroups.Contains(prefix.Addr()):
		i.joined = append(i.joined, prefix.Addr())
	case slices.Contains(serviceProxyDevices, i.Name):
		i.bound = append(i.bound, prefix.Addr())
	case isMirror(address):
		i.mirrored = append(i.mirrored, prefix.Addr())
	case prefix.Addr().IsGlobalUnicast() || prefix.Addr().Is4() && prefix.Addr().IsLinkLocalUnicast():
		i.Addresses = append(i.Addresses, Address{prefix, address.Flags&unsettled == 0})
		i.addSubnet(prefix)
	}
}

func (n Network) byIndex(index table.Ifindex) *Interface {
	if i, found := slices.BinarySearchFunc(n, index, func(i Interface, index table.Ifindex) int { return int(i.Index - index) }); found {
		return &n[i]
	}
	return nil
}

// Has reports whether the address is one of the node's own.
func (n Network) Has(address netip.Addr) bool {
	return slices.ContainsFunc(n, func(i Interface) bool {
		return slices.ContainsFunc(i.Addresses, func(a Address) bool { return a.Addr() == address })
	})
}

// Physical is false for a veth, bridge, VLAN and the like.
func (i Interface) Physical() bool { return i.Kind == "device" || i.Kind == "bond" }

// OnLink reports whether the address is in one of the interface's subnets, by its addresses or by a route.
func (i Interface) OnLink(address netip.Addr) bool {
	return i.InAddressPrefix(address) || slices.ContainsFunc(i.subnets, func(subnet netip.Prefix) bool { return subnet.Contains(address) })
}

// InAddressPrefix is OnLink without regard to routes, of which a narrower one may lead elsewhere.
func (i Interface) InAddressPrefix(address netip.Addr) bool {
	return slices.ContainsFunc(i.Addresses, func(a Address) bool { return a.Contains(address) })
}

// MayNeighbour reports whether a machine with the address may be on the interface's segment. An own address
// that lies in no subnet, as some clouds and DHCPv6 give, leaves only a guess: those that share its first half.
func (i Interface) MayNeighbour(address netip.Addr) bool {
	return i.OnLink(address) || slices.ContainsFunc(i.Addresses, func(own Address) bool {
		placed := slices.ContainsFunc(i.subnets, func(subnet netip.Prefix) bool { return subnet.Contains(own.Addr()) })
		return !placed && netip.PrefixFrom(own.Addr(), own.Addr().BitLen()/2).Contains(address)
	})
}

func prefixOf(network *net.IPNet) netip.Prefix {
	address, _ := netip.AddrFromSlice(network.IP)
	length, _ := network.Mask.Size()
	return netip.PrefixFrom(address.Unmap(), length)
}

func hostNetwork(address netip.Addr) *net.IPNet {
	return &net.IPNet{IP: address.AsSlice(), Mask: net.CIDRMask(address.BitLen(), address.BitLen())}
}
