// Package rtnetlink lists the kernel's interfaces, addresses, routes and neighbours, even while they change.
package rtnetlink

import (
	"errors"
	"fmt"
	"slices"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// Links lists the interfaces.
func Links() ([]netlink.Link, error) {
	return list("interfaces", dumpLinks, func(link netlink.Link) int { return link.Attrs().Index })
}

// dumpLinks is netlink.LinkList without the virtual functions of SR-IOV NICs. Drivers ask their firmware
// about each, under the kernel's network lock, and many of them make a message too long to be read.
func dumpLinks() ([]netlink.Link, error) {
	const skipStatistics = 1 << 3 // RTEXT_FILTER_SKIP_STATS. With no mask at all, the kernel refuses long messages.
	request := nl.NewNetlinkRequest(unix.RTM_GETLINK, unix.NLM_F_DUMP)
	request.AddData(nl.NewIfInfomsg(unix.AF_UNSPEC))
	request.AddData(nl.NewRtAttr(unix.IFLA_EXT_MASK, nl.Uint32Attr(skipStatistics)))

	messages, dumpErr := request.Execute(unix.NETLINK_ROUTE, unix.RTM_NEWLINK)
	links := make([]netlink.Link, len(messages))
	for i, message := range messages {
		var err error
		if links[i], err = netlink.LinkDeserialize(nil, message); err != nil {
			return nil, err
		}
	}
	return links, dumpErr
}

// Addresses lists the addresses of all interfaces.
func Addresses() ([]netlink.Addr, error) {
	return list("addresses", func() ([]netlink.Addr, error) { return netlink.AddrList(nil, netlink.FAMILY_ALL) },
		func(address netlink.Addr) string { return fmt.Sprint(address.LinkIndex, address.IPNet) })
}

// Routes lists a protocol's routes in one table.
func Routes(table int, protocol netlink.RouteProtocol) ([]netlink.Route, error) {
	wanted := &netlink.Route{Table: table, Protocol: protocol}
	return list("routes", func() ([]netlink.Route, error) {
		return netlink.RouteListFiltered(netlink.FAMILY_ALL, wanted, netlink.RT_FILTER_TABLE|netlink.RT_FILTER_PROTOCOL)
	}, netlink.Route.String)
}

// Neighbours lists the neighbours on all interfaces.
func Neighbours() ([]netlink.Neigh, error) {
	return list("neighbours", func() ([]netlink.Neigh, error) { return netlink.NeighList(0, netlink.FAMILY_ALL) },
		func(neighbour netlink.Neigh) string { return fmt.Sprint(neighbour.LinkIndex, neighbour.IP) })
}

const attempts = 5

// list repeats a dump that a change interrupted, and that may so have skipped an item. Changes need not
// ever pause, as when kube-proxy gives each service an address. The result then has all that any attempt
// saw: an item that has just gone does less harm than a missing one that was there throughout.
func list[Item any, Key comparable](what string, dump func() ([]Item, error), key func(Item) Key) ([]Item, error) {
	var union []Item
	for range attempts {
		items, err := dump()
		if err == nil {
			return items, nil
		}
		if !errors.Is(err, netlink.ErrDumpInterrupted) {
			return nil, fmt.Errorf("list %s: %w", what, err)
		}
		fresh := make(map[Key]bool, len(items))
		for _, item := range items {
			fresh[key(item)] = true
		}
		union = slices.Concat(items, slices.DeleteFunc(union, func(older Item) bool { return fresh[key(older)] }))
	}
	return union, nil
}
