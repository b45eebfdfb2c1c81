package host

import (
	"fmt"
	"slices"

	"github.com/vishvananda/netlink"
)

// whyUnfit returns why the dataplane could not do its job on an interface, or nil.
func whyUnfit(link netlink.Link, all []netlink.Link) error {
	// The VIP's route, the backends' sockets and the agent's own would all have to be in the VRF.
	if master := linkAt(link.Attrs().MasterIndex, all); master != nil && master.Type() == "vrf" {
		return fmt.Errorf("it is in the VRF %q: take it out, or set `interface` to one that is in none", master.Attrs().Name)
	}
	// Members know each other by one MAC, and a bond in these modes gives each of its ports' frames another.
	if bond := balancingBondUnder(link, all); bond != nil {
		return fmt.Errorf("the bond %q is in %s mode, whose ports send with their own MACs: use active-backup or 802.3ad", bond.Name, bond.Mode)
	}
	return nil
}

// balancingBondUnder returns a bond in balance-tlb or balance-alb mode by which the interface's frames leave.
func balancingBondUnder(link netlink.Link, all []netlink.Link) *netlink.Bond {
	if bond, isBond := link.(*netlink.Bond); isBond && (bond.Mode == netlink.BOND_MODE_BALANCE_TLB || bond.Mode == netlink.BOND_MODE_BALANCE_ALB) {
		return bond
	}
	for _, lower := range lowerLinks(link, all) {
		if bond := balancingBondUnder(lower, all); bond != nil {
			return bond
		}
	}
	return nil
}

// lowerLinks returns the interfaces on which one is stacked. The kernel allows no cycle among those.
func lowerLinks(link netlink.Link, all []netlink.Link) []netlink.Link {
	attrs := link.Attrs()
	switch link.Type() {
	case "bridge":
		return slices.DeleteFunc(slices.Clone(all), func(port netlink.Link) bool { return port.Attrs().MasterIndex != attrs.Index })
	case "vlan", "macvlan", "ipvlan":
		// The index of a parent in another namespace means nothing in this one.
		if parent := linkAt(attrs.ParentIndex, all); parent != nil && attrs.NetNsID < 0 {
			return []netlink.Link{parent}
		}
	}
	return nil
}

func linkAt(index int, all []netlink.Link) netlink.Link {
	if index == 0 {
		return nil
	}
	if i := slices.IndexFunc(all, func(link netlink.Link) bool { return link.Attrs().Index == index }); i >= 0 {
		return all[i]
	}
	return nil
}
