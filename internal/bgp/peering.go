// Package bgp is a speaker that only announces. It dials out, since a CNI may own port 179, and it reads no route
// that it hears.
//
// A Peering is one of the config's neighbours as it applies to this node. A Speaker keeps a session with it.
package bgp

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/control/host"
	"github.com/xdplb/xdplb/loader/table"
)

// A Peering is all that a session's socket and its OPEN depend on. It is comparable, and another value needs
// another session.
type Peering struct {
	// Name is what the config calls the neighbour.
	Name string
	// Address is zero for a Gateway, and for an unnumbered neighbour that has yet to be found.
	Address  netip.Addr
	Gateway  config.Gateway
	Multihop bool
	// Interface and Link are where the neighbour is or, under Multihop, where the first VIP is served.
	Interface string
	Link      table.Ifindex
	MAC       table.MAC
	// ID is this node's BGP identifier.
	ID netip.Addr
	// Source is zero if the kernel is to choose.
	Source netip.Addr

	LocalAS, RemoteAS config.AS
	PasswordFile      string
	HoldTime          uint16 // in seconds
	BFD               config.BFD
}

// A Choice is a neighbour that this node should peer with.
type Choice struct {
	Peering
	Communities []config.Community
	// Obstacle, unless zero, is why it can't.
	Obstacle Problem
}

// Choose returns the config's neighbours that are this node's. One list serves all racks, so it leaves out
// those that are on none of the node's links.
func Choose(cfg config.Config, network host.Network, sites host.Sites) (choices []Choice) {
	served := servedSites(cfg, sites)
	if len(served) == 0 {
		return nil
	}
	for _, neighbor := range cfg.BGP.Neighbors {
		choice := Choice{Communities: neighbor.Communities, Peering: Peering{
			Name: neighbor.String(), Address: neighbor.Address, Gateway: neighbor.Gateway, Multihop: neighbor.Multihop,
			LocalAS: cfg.BGP.LocalAS, RemoteAS: neighbor.RemoteAS, PasswordFile: neighbor.PasswordFile,
			HoldTime: uint16(neighbor.HoldTime.Seconds()), BFD: neighbor.BFD,
		}}
		if neighbor.SourceAddress.IsValid() {
			choice.Source, choice.Obstacle = sourceIn(neighbor.SourceAddress, network)
		}

		leadsThere := func(device host.Interface) bool {
			return device.Name == neighbor.Interface || neighbor.Interface == "" && device.OnLink(neighbor.Address)
		}
		serving := slices.IndexFunc(served, func(site host.Site) bool { return leadsThere(site.Interface) })
		switch other := slices.IndexFunc(network, leadsThere); {
		case neighbor.Gateway != "":
			for _, site := range served {
				choices = append(choices, choice.at(site))
			}
		case neighbor.Multihop:
			choices = append(choices, choice.at(served[0]))
		case serving >= 0:
			choices = append(choices, choice.at(served[serving]))
		case other >= 0:
			choice.Obstacle = Problem{
				fmt.Sprintf("it is on %q, and would send the VIPs where they are not served", network[other].Name),
				fmt.Sprintf("set `interface` to that, or list a router on %q", served[0].Interface.Name),
			}
			choices = append(choices, choice.at(served[0]))
		}
	}
	return choices
}

// Speaks reports whether a node with the config announces anything by BGP.
func Speaks(cfg config.Config) bool {
	return cfg.Role == config.RoleMember && cfg.Priority > 0 && len(VIPs(cfg)) > 0
}

// VIPs returns those that are announced by BGP.
func VIPs(cfg config.Config) (vips []netip.Addr) {
	for _, vip := range cfg.VIPs {
		if vip.AnnounceBy == config.AnnounceByBGP {
			vips = append(vips, vip.Address)
		}
	}
	return vips
}

// servedSites returns one for each interface.
func servedSites(cfg config.Config, sites host.Sites) (served []host.Site) {
	if !Speaks(cfg) {
		return nil
	}
	for _, vip := range VIPs(cfg) {
		site, located := sites[vip]
		if located && !slices.ContainsFunc(served, func(other host.Site) bool { return other.Link == site.Link }) {
			served = append(served, site)
		}
	}
	return served
}

func (c Choice) at(site host.Site) Choice {
	c.Interface, c.Link, c.MAC, c.ID = site.Interface.Name, site.Link.Index, site.Link.MAC, identifierOn(site.Link)
	return c
}

func sourceIn(prefix netip.Prefix, network host.Network) (netip.Addr, Problem) {
	for _, device := range network {
		for _, address := range device.Addresses {
			if prefix.Contains(address.Addr()) {
				return address.Addr(), Problem{}
			}
		}
	}
	return netip.Addr{}, Problem{fmt.Sprintf("this node has no address in %s", prefix), "add one, or change `sourceAddress`"}
}
