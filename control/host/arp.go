package host

import (
	"net/netip"
	"slices"

	"github.com/xdplb/xdplb/loader/table"
)

// arpHabits are the questions that the kernel answers on an interface beyond those for its own addresses.
type arpHabits struct {
	// proxies says that it answers for addresses that it would route to.
	proxies bool
	// answersForOthers says that it answers for the addresses of the host's other interfaces.
	answersForOthers bool
	// strictHost says that arp_ignore forbids the latter for all interfaces, as under kube-proxy's strictARP.
	strictHost bool
}

// readARPHabits takes a sysctl that it can't read for 0. The interface has then just gone.
func readARPHabits(device Interface) arpHabits {
	read := func(device Interface, name string) int32 {
		value, _ := readSysctl(device, name)
		return value
	}
	all := Interface{Name: "all"}
	effective := func(name string) int32 { return max(read(all, name), read(device, name)) }
	isStrict := func(ignore int32) bool {
		return ignore == answerOwnAddresses || ignore == answerOwnSubnet || ignore == answerNothing
	}
	return arpHabits{
		proxies:          effective("proxy_arp") != 0 || effective("proxy_arp_pvlan") != 0,
		answersForOthers: !isStrict(effective("arp_ignore")),
		strictHost:       isStrict(read(all, "arp_ignore")),
	}
}

// unplaced reports whether nothing tells where the interface is plugged in. A veth or tap without an
// address leads to a pod or guest, which may rely on its answers for the host's other addresses.
func (i Interface) unplaced() bool {
	return i.Ethernet && i.spare && (i.Physical() || slices.Contains([]string{"bridge", "macvlan", "vlan"}, i.Kind))
}

// mayLeadOutside reports whether the interface may be plugged into a switch. One of the many that lead
// to a single pod has no subnet.
func (i Interface) mayLeadOutside() bool {
	placed := len(i.Addresses) > 0 && (i.Physical() || len(i.subnets) > 0)
	return i.unplaced() || i.Ethernet && i.Kind != "dummy" && placed
}

// reliesOnAnswersOf reports whether neighbours may find an address of this host only because the device answers
// for it. One on the loopback or a dummy interface may be routed to any link, as a failover address is.
func (n Network) reliesOnAnswersOf(device Interface) bool {
	return slices.ContainsFunc(n, func(other Interface) bool {
		hidden := other.Index == loopback || other.Kind == "dummy"
		hasIPv4 := slices.ContainsFunc(other.Addresses, func(a Address) bool { return a.Addr().Is4() })
		return hidden && hasIPv4 || slices.ContainsFunc(other.bound, device.OnLink)
	})
}

// IdleAnswerers returns the MACs from which this host's kernel may answer ARP for a VIP that no software
// here holds: by proxy ARP, or because a service proxy has bound it. A Keeper that serves the VIP ends that.
func (n Network) IdleAnswerers(vip netip.Addr) (macs []table.MAC) {
	if !vip.Is4() || n.Has(vip) {
		return nil
	}
	bound := n.bindsService(vip)
	for _, device := range n {
		answers := device.arp.proxies || bound && device.arp.answersForOthers
		if answers && device.Carrier && !slices.Contains(macs, device.MAC) {
			macs = append(macs, device.MAC)
		}
	}
	return macs
}
