package host

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/loader/table"
)

// A Site is where on this machine a VIP is served.
type Site struct {
	Interface Interface
	Link      table.Link
	// Address is this node's own there, of the VIP's family if it has one.
	Address netip.Addr
	// Remote says that the VIP lies beyond a router.
	Remote bool
}

// Sites has the site of each VIP that has one.
type Sites map[netip.Addr]Site

// Locate finds each VIP's interface, and says why not for those that have none. Where several would
// do it keeps to the choices in previous.
//
// A node that is told its peers may be on another subnet than they are. For a VIP in none of its own
// it takes the interface that leads to the VIP's router. So does any node for a VIP that ARP does not
// announce, and such a VIP is never Remote.
func (n Network) Locate(cfg config.Config, previous table.Table) (sites Sites, problems []error) {
	vips := cfg.VIPs
	own := n.without(vips)
	sites, links := Sites{}, map[table.Ifindex]table.Link{}
	for _, vip := range vips {
		earlier, _ := previous.VIP(vip.Address)
		device, err := own.interfaceFor(vip, earlier.Link)
		outside := err != nil && vip.Interface == ""
		remote := outside && vip.AnnounceBy.NeedsSubnet() && len(cfg.Peers) > 0
		if remote {
			if toward := own.interfaceToward(vip.Address, earlier.Link); toward != nil {
				device, err = toward, nil
			}
		} else if outside && !vip.AnnounceBy.NeedsSubnet() {
			device, err = own.uplink(vip.Address, cfg.Peers, earlier.Link)
		}
		if err == nil {
			err = device.canServe(vip.Address)
		}
		if err != nil {
			problems = append(problems, err)
			continue
		}

		link, seen := links[device.Index]
		if !seen {
			link = device.link(vips, previous.Links)
			links[device.Index] = link
		}
		site := Site{Interface: *device, Link: link, Address: link.IPv4, Remote: remote}
		if vip.Address.Is6() && link.IPv6.IsValid() || !link.IPv4.IsValid() {
			site.Address = link.IPv6
		}
		sites[vip.Address] = site
	}
	return sites, problems
}

// Linger adds the earlier sites whose interface is still there but can no longer serve, as if it had lost its cable.
//
// Network managers remove addresses while there is no carrier, and many drivers drop the carrier when
// XDP is attached or detached. To detach for want of an address would start a cycle without end.
func (n Network) Linger(sites, earlier Sites) Sites {
	for vip, site := range earlier {
		// An address of the other family does not replace the one at which the members know this node.
		current, located := sites[vip]
		if located && (current.Address.Is4() == site.Address.Is4() || current.Address.Is4() == vip.Is4()) {
			continue
		}
		device := n.byIndex(site.Link.Index)
		if device == nil || device.Name != site.Interface.Name {
			continue
		}
		site.Interface.Carrier, site.Link = false, table.Link{Index: device.Index, MAC: device.MAC}
		for _, other := range sites {
			if other.Link.Index == device.Index {
				site.Link = other.Link // It still has an address of the other family.
			}
		}
		sites[vip] = site
	}
	return sites
}

// Links returns each interface in use once, in the order of the VIPs.
func (s Sites) Links(vips []config.VIP) (links []table.Link) {
	for _, vip := range vips {
		if site, ok := s[vip.Address]; ok && !slices.Contains(links, site.Link) {
			links = append(links, site.Link)
		}
	}
	return links
}

// KnownAs returns the Links with only those addresses at which a VIP's members know this node.
func (s Sites) KnownAs(vips []config.VIP) []table.Link {
	used := map[netip.Addr]bool{}
	for _, site := range s {
		used[site.Address] = true
	}
	links := s.Links(vips)
	for i, link := range links {
		if !used[link.IPv4] {
			links[i].IPv4 = netip.Addr{}
		}
		if !used[link.IPv6] {
			links[i].IPv6 = netip.Addr{}
		}
	}
	return links
}

// without hides the VIPs where other software has made them addresses.
func (n Network) without(vips []config.VIP) Network {
	own := slices.Clone(n)
	for i := range own {
		own[i].Addresses = slices.DeleteFunc(slices.Clone(own[i].Addresses), func(a Address) bool {
			return slices.ContainsFunc(vips, func(vip config.VIP) bool { return vip.Address == a.Addr() })
		})
	}
	return own
}

func (n Network) interfaceFor(vip config.VIP, preferred table.Ifindex) (*Interface, error) {
	if vip.Interface != "" {
		if i := slices.IndexFunc(n, func(i Interface) bool { return i.Name == vip.Interface }); i >= 0 {
			return &n[i], nil
		}
		return nil, fmt.Errorf("there is no interface %q for the VIP %s: set `interface` to one of %s", vip.Interface, vip.Address, n.describe())
	}

	var best *Interface
	for i := range n {
		device := &n[i]
		if !device.Ethernet || !device.InAddressPrefix(vip.Address) {
			continue
		}
		if device.Index == preferred && device.unfit == nil {
			return device, nil
		}
		if best == nil || device.merit() > best.merit() {
			best = device
		}
	}
	if best == nil {
		best = n.interfaceByRoute(vip.Address, preferred)
	}
	if best == nil {
		return nil, fmt.Errorf("no interface has a subnet that holds the VIP %s: choose a VIP in one, or set `interface` to one of %s", vip.Address, n.describe())
	}
	return best, nil
}

// merit ranks the interfaces that have a VIP on their link.
func (i Interface) merit() (score int) {
	if i.unfit == nil {
		score += 2
	}
	if i.Carrier {
		score++
	}
	return score
}

// interfaceToward keeps to an earlier choice, because from then on the route to the VIP is a local one.
func (n Network) interfaceToward(vip netip.Addr, earlier table.Ifindex) *Interface {
	if device := n.byIndex(earlier); device != nil {
		return device
	}
	if link, via, err := routeTo(vip); err == nil && via != vip {
		return n.byIndex(link)
	}
	return nil
}

// uplink returns the interface by which a VIP that lies in no subnet is likely to arrive: that of the route to
// it, failing that the one that leads to a peer, and failing that the only one that there is.
func (n Network) uplink(vip netip.Addr, peers []config.Peer, earlier table.Ifindex) (*Interface, error) {
	if device := n.interfaceToward(vip, earlier); device != nil && device.Ethernet {
		return device, nil
	}
	for _, peer := range peers {
		if !peer.Address.IsValid() {
			continue
		}
		link, _, err := routeTo(peer.Address)
		if device := n.byIndex(link); err == nil && device != nil && device.Ethernet {
			return device, nil
		}
	}
	fit := slices.DeleteFunc(slices.Clone(n), func(i Interface) bool { return i.canServe(vip) != nil })
	if len(fit) == 1 {
		return &fit[0], nil
	}
	return nil, fmt.Errorf("no subnet or route says by which interface the VIP %s arrives: set `interface` to one of %s", vip, n.describe())
}

func (i Interface) canServe(vip netip.Addr) error {
	if !i.Ethernet {
		return fmt.Errorf("interface %q is not Ethernet, which the VIP %s needs: set `interface` to another", i.Name, vip)
	}
	if i.unfit != nil {
		return fmt.Errorf("the VIP %s can't be served on %q, because %w", vip, i.Name, i.unfit)
	}
	if len(i.Addresses) == 0 {
		return fmt.Errorf("interface %q has no address of its own beside the VIP %s: give it one", i.Name, vip)
	}
	for _, address := range i.Addresses {
		// Subnets of one or two addresses reserve none.
		if subnet := address.Masked(); subnet.Contains(vip) && subnet.Bits() < vip.BitLen()-1 &&
			(vip == subnet.Addr() || vip.Is4() && !subnet.Contains(vip.Next())) {
			return fmt.Errorf("the VIP %s is the network or broadcast address of %s on %q: choose a host address", vip, subnet, i.Name)
		}
	}
	return nil
}

// link picks the addresses by which other members know the interface.
func (i Interface) link(vips []config.VIP, previous []table.Link) table.Link {
	merit := func(a Address) (score int) {
		if a.Lasting {
			score += 4
		}
		if slices.ContainsFunc(previous, func(l table.Link) bool { return l.IPv4 == a.Addr() || l.IPv6 == a.Addr() }) {
			score += 2
		}
		if slices.ContainsFunc(vips, func(vip config.VIP) bool { return a.Contains(vip.Address) }) {
			score++
		}
		return score
	}

	link := table.Link{Index: i.Index, MAC: i.MAC}
	best := slices.Clone(i.Addresses)
	slices.SortStableFunc(best, func(a, b Address) int { return merit(b) - merit(a) })
	for _, address := range slices.Backward(best) {
		if address.Addr().Is4() {
			link.IPv4 = address.Addr()
		} else {
			link.IPv6 = address.Addr()
		}
	}
	return link
}

func (n Network) describe() string {
	const most = 8
	var names []string
	for _, device := range n {
		if device.Ethernet && len(device.Addresses) > 0 && len(names) < most {
			names = append(names, fmt.Sprintf("%q (%s)", device.Name, device.Addresses[0].Prefix))
		}
	}
	if len(names) == 0 {
		return "this machine's, once it has an address"
	}
	return strings.Join(names, ", ")
}
