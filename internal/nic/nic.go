// Package nic finds the NICs beneath an interface, and knows how their drivers take XDP.
package nic

import (
	"errors"
	"fmt"
	"slices"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/xdplb/xdplb/loader/table"
)

// An Interface is a network interface, with the NICs that carry its frames.
type Interface struct {
	// Kind is "device" for a NIC, and otherwise the type that `ip link add` takes.
	Kind string
	MTU  int
	// Ports are a bond's ports, or those of a VLAN's parent. Most other interfaces are their own port.
	Ports []Port
}

// A Port is an interface with no other beneath it.
type Port struct {
	Name   string
	Driver Driver
	// LRO says that large receive offload is on.
	LRO bool
}

// Read asks the kernel about an interface. Its cost does not grow with the number of others.
func Read(index table.Ifindex) (Interface, error) {
	link, err := linkAt(int(index))
	if err != nil {
		return Interface{}, fmt.Errorf("read interface %d: %w", index, err)
	}
	ports, err := portsOf(link)
	if err != nil {
		return Interface{}, fmt.Errorf("find the NICs beneath %q: %w", link.Attrs().Name, err)
	}
	return Interface{Kind: link.Type(), MTU: link.Attrs().MTU, Ports: ports}, nil
}

// TakesFrags reports whether native XDP should be loaded with xdp.frags, which lifts its limit on the MTU.
func (i Interface) TakesFrags() bool {
	return len(i.Ports) > 0 && !slices.ContainsFunc(i.Ports, func(p Port) bool { return !p.Driver.takesFrags() })
}

// LROBreaksForwarding reports whether the port merges frames into ones that are too long to be sent on.
func (p Port) LROBreaksForwarding() bool { return p.LRO && !p.Driver.splitsLRO }

func portsOf(link netlink.Link) (ports []Port, err error) {
	attrs := link.Attrs()
	hasParentHere := attrs.ParentIndex != 0 && attrs.NetNsID < 0

	switch kind := link.Type(); {
	case kind == "bond":
		members, err := linksWithMaster(attrs.Index)
		for _, member := range members {
			beneath, memberErr := portsOf(member)
			ports, err = append(ports, beneath...), errors.Join(err, memberErr)
		}
		return ports, err
	case hasParentHere && (kind == "vlan" || kind == "macvlan"):
		parent, err := linkAt(attrs.ParentIndex)
		if err != nil {
			return nil, err
		}
		return portsOf(parent)
	default:
		port, err := ReadPort(attrs.Name)
		return []Port{port}, err
	}
}

func linkAt(index int) (netlink.Link, error) {
	request := linkRequest(index, 0)
	messages, err := request.Execute(unix.NETLINK_ROUTE, unix.RTM_NEWLINK)
	if err != nil {
		return nil, err
	}
	if len(messages) != 1 {
		return nil, fmt.Errorf("the kernel sent %d answers", len(messages))
	}
	return netlink.LinkDeserialize(nil, messages[0])
}

func linksWithMaster(master int) (links []netlink.Link, err error) {
	request := linkRequest(0, unix.NLM_F_DUMP)
	request.AddData(nl.NewRtAttr(unix.IFLA_MASTER, nl.Uint32Attr(uint32(master))))
	messages, err := request.Execute(unix.NETLINK_ROUTE, unix.RTM_NEWLINK)
	// Any pod's start may interrupt a dump, but a bond's few ports are all in its first batch.
	if err != nil && !errors.Is(err, netlink.ErrDumpInterrupted) {
		return nil, err
	}
	for _, message := range messages {
		link, err := netlink.LinkDeserialize(nil, message)
		if err != nil {
			return nil, err
		}
		links = append(links, link)
	}
	return links, nil
}

// linkRequest leaves out a NIC's virtual functions, which the library's own requests have the firmware list.
func linkRequest(index, flags int) *nl.NetlinkRequest {
	const skipStatistics = 1 << 3 // RTEXT_FILTER_SKIP_STATS
	header := nl.NewIfInfomsg(unix.AF_UNSPEC)
	header.Index = int32(index)
	request := nl.NewNetlinkRequest(unix.RTM_GETLINK, flags)
	request.AddData(header)
	request.AddData(nl.NewRtAttr(unix.IFLA_EXT_MASK, nl.Uint32Attr(skipStatistics)))
	return request
}
