package host

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/vishvananda/netlink"

	"github.com/xdplb/xdplb/control/mailbox"
	"github.com/xdplb/xdplb/control/pulse"
	"github.com/xdplb/xdplb/loader/rtnetlink"
	"github.com/xdplb/xdplb/loader/table"
)

const (
	hopInterval = time.Second
	// While a neighbour is being resolved, a few quick looks save most of that wait.
	quickHopInterval, quickHopLooks = 25 * time.Millisecond, 8
)

// Hops are the MACs through which addresses are reached: their own, or a router's.
type Hops struct {
	MACs map[netip.Addr]table.MAC
	// Err says why some address can't be reached, if the routes are the cause.
	Err error
}

// A HopFinder follows the kernel's routes and neighbours for the dataplane, whose own route lookup
// works only on hosts that forward.
type HopFinder struct {
	// Wanted has the addresses, each with the interface that its packets must leave by.
	Wanted mailbox.Mailbox[map[netip.Addr]table.Ifindex]
	Found  mailbox.Mailbox[Hops]
}

// NewHopFinder returns one that wants nothing yet.
func NewHopFinder() *HopFinder {
	return &HopFinder{Wanted: mailbox.New[map[netip.Addr]table.Ifindex](), Found: mailbox.New[Hops]()}
}

// Run looks until ctx ends. A hop that the kernel forgets keeps the MAC that it last had.
func (f *HopFinder) Run(ctx context.Context) error {
	var wanted map[netip.Addr]table.Ifindex
	var last Hops
	var again <-chan time.Time
	for looks := 0; ; looks++ {
		select {
		case <-ctx.Done():
			return nil
		case wanted = <-f.Wanted:
			looks = 0
		case <-again:
		}

		next := findHops(wanted, last.MACs)
		if !maps.Equal(next.MACs, last.MACs) || fmt.Sprint(next.Err) != fmt.Sprint(last.Err) {
			f.Found.Put(next)
			last = next
		}
		switch {
		case len(wanted) == 0:
			again = nil
		case len(next.MACs) < len(wanted) && looks < quickHopLooks:
			again = time.After(quickHopInterval)
		default:
			again = pulse.After(hopInterval)
		}
	}
}

func findHops(wanted map[netip.Addr]table.Ifindex, previous map[netip.Addr]table.MAC) Hops {
	hops := Hops{MACs: map[netip.Addr]table.MAC{}}
	if len(wanted) == 0 {
		return hops
	}
	neighbours, err := rtnetlink.Neighbours()
	errs := []error{err}

	for _, address := range slices.SortedFunc(maps.Keys(wanted), netip.Addr.Compare) {
		link, via, err := routeTo(address)
		if err == nil && link != wanted[address] {
			err = fmt.Errorf("the route to %s leaves by another interface than its VIP's, which NAT can't follow: route it through that one", address)
		}
		if err != nil {
			if address != table.FarawayLike(address) { // That stands for the gateway, and a node need have none.
				errs = append(errs, err)
			}
			continue
		}
		if mac, known := previous[address]; known {
			hops.MACs[address] = mac
		}
		if mac := resolve(link, via, neighbours); mac.IsUnicast() {
			hops.MACs[address] = mac
		}
	}
	hops.Err = errors.Join(errs...)
	return hops
}

// resolve returns a neighbour's MAC as far as it is known, and has the kernel find or confirm it if
// need be. The stack may have no reason to: the dataplane's traffic goes past it, and gossip may be in
// the other family.
func resolve(link table.Ifindex, address netip.Addr, neighbours []netlink.Neigh) table.MAC {
	var known netlink.Neigh
	for _, neighbour := range neighbours {
		if table.Ifindex(neighbour.LinkIndex) == link && neighbour.IP.Equal(address.AsSlice()) {
			known = neighbour
		}
	}
	// The request would take an entry away from whoever made it permanent, or manages it.
	unconfirmed := known.State&^(netlink.NUD_STALE|netlink.NUD_FAILED) == 0
	if unconfirmed && known.Flags&netlink.NTF_EXT_LEARNED == 0 && known.FlagsExt == 0 {
		// The kernel ignores the MAC. If this fails there is no hop, which the status shows.
		_ = netlink.NeighSet(&netlink.Neigh{LinkIndex: int(link), IP: address.AsSlice(), Flags: netlink.NTF_USE, HardwareAddr: make([]byte, len(table.MAC{}))})
	}
	mac, _ := table.MACFrom(known.HardwareAddr)
	return mac
}

// routeTo returns the interface and the neighbour that the kernel sends an address's packets to.
func routeTo(address netip.Addr) (link table.Ifindex, via netip.Addr, err error) {
	routes, err := netlink.RouteGet(address.AsSlice())
	if err != nil || len(routes) == 0 {
		return 0, via, fmt.Errorf("there is no route to %s: add one", address)
	}
	return table.Ifindex(routes[0].LinkIndex), cmp.Or(gatewayOf(routes[0]), address), nil
}

// GatewayTo returns the router on one interface that leads to an address, or zero.
func GatewayTo(address netip.Addr, link table.Ifindex) netip.Addr {
	routes, err := netlink.RouteGetWithOptions(address.AsSlice(), &netlink.RouteGetOptions{OifIndex: int(link)})
	if err != nil || len(routes) == 0 {
		return netip.Addr{}
	}
	return gatewayOf(routes[0])
}

func gatewayOf(route netlink.Route) netip.Addr {
	if other, ok := route.Via.(*netlink.Via); ok {
		route.Gw = other.Addr
	}
	gateway, _ := netip.AddrFromSlice(route.Gw)
	return gateway.Unmap()
}
