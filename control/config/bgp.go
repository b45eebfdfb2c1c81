package config

import (
	"bytes"
	"fmt"
	"math"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"
)

// MaxNeighbors bounds the list for all racks together.
const MaxNeighbors = 64

const (
	defaultHoldTime, minHoldTime = 9 * time.Second, 3 * time.Second

	defaultBFDInterval, minBFDInterval = 50 * time.Millisecond, 10 * time.Millisecond
	defaultBFDMultiplier               = 3
	defaultRestartTime                 = 2 * time.Minute

	maxCommunities  = 32
	maxPasswordSize = 80 // TCP_MD5SIG_MAXKEYLEN

	// transitionAS stands in for a four-byte AS number where only two bytes fit, and is nobody's own.
	transitionAS = 23456
)

// An AS is the number of an autonomous system.
type AS uint32

// BGP says to whom the VIPs with AnnounceByBGP are announced.
type BGP struct {
	LocalAS   AS
	Neighbors []Neighbor
}

// RouteLifetime returns how long a neighbour may keep a route after it has last heard from its node.
func (b BGP) RouteLifetime() (longest time.Duration) {
	const slack = 5 * time.Second // for a router that is slow to act on its timers
	for _, neighbor := range b.Neighbors {
		longest = max(longest, neighbor.HoldTime+neighbor.BFD.RestartTime+slack)
	}
	return longest
}

// A Neighbor is a router, given by one of an Address, a Gateway and an Interface. A link-local Address has an
// Interface too.
type Neighbor struct {
	Address   netip.Addr
	Gateway   Gateway
	Interface string

	RemoteAS     AS // zero: any
	PasswordFile string
	HoldTime     time.Duration
	Multihop     bool
	// SourceAddress, if valid, holds the node's own address for the session.
	SourceAddress netip.Prefix
	Communities   []Community
	BFD           BFD
}

// String returns what the config names it by.
func (n Neighbor) String() string {
	switch {
	case n.Address.IsValid():
		return n.Address.WithZone(n.Interface).String()
	case n.Gateway != "":
		return string(n.Gateway)
	default:
		return n.Interface
	}
}

// A Gateway stands for a node's default gateway.
type Gateway string

// The words that a neighbour's address may be.
const (
	GatewayAny  Gateway = "gateway" // that of IPv4 if there is one
	GatewayIPv6 Gateway = "gateway6"
)

// BFD is how a router watches this node. It is zero if it does not.
type BFD struct {
	Interval   time.Duration
	Multiplier uint8
	// RestartTime is how long the router is to keep the routes of a node that answers BFD and has no agent.
	RestartTime time.Duration
}

// IsSet reports whether there is to be a BFD session.
func (b BFD) IsSet() bool { return b.Interval > 0 }

// A Community tags a route. It has two numbers of 16 bits (RFC 1997) or, if it is Large, three of 32 (RFC 8092).
type Community struct {
	Numbers [3]uint32
	Large   bool
}

var namedCommunities = map[string]Community{
	"no-export":    {Numbers: [3]uint32{0xffff, 0xff01}},
	"no-advertise": {Numbers: [3]uint32{0xffff, 0xff02}},
}

func (c Community) String() string {
	if c.Large {
		return fmt.Sprintf("%d:%d:%d", c.Numbers[0], c.Numbers[1], c.Numbers[2])
	}
	return fmt.Sprintf("%d:%d", c.Numbers[0], c.Numbers[1])
}

// bgp reads the block, whose localAS the override replaces. The rest of cfg is complete.
func (d *decoder) bgp(v, localAS, vips value, cfg Config) BGP {
	f := d.mapping(v, bgpSection)
	bgp := BGP{LocalAS: d.asNumber(localAS.or(f["localAS"]))}
	for _, entry := range d.list(f["neighbors"], MaxNeighbors) {
		neighbor := d.neighbor(entry)
		if slices.ContainsFunc(bgp.Neighbors, func(n Neighbor) bool { return n.String() == neighbor.String() }) {
			d.failf(entry, "%s is listed twice; remove one", neighbor)
		}
		if indexOfVIP(cfg.VIPs, neighbor.Address) >= 0 {
			d.failf(entry, "%s is a VIP; list the routers' own addresses", neighbor)
		}
		bgp.Neighbors = append(bgp.Neighbors, neighbor)
	}

	speaks := cfg.Role == RoleMember && slices.ContainsFunc(cfg.VIPs, func(vip VIP) bool { return vip.AnnounceBy == AnnounceByBGP })
	switch {
	case speaks && len(bgp.Neighbors) == 0:
		d.failf(v.or(vips), "a VIP has announceBy: bgp, and there is no router to tell; add %q", "bgp: {localAS: 65010, neighbors: [address: gateway]}")
	case speaks && bgp.LocalAS == 0 && cfg.Priority > 0:
		d.failf(v, "this node has no AS number; add %q, or pass --bgp-local-as", bgpSection.example)
	}
	return bgp
}

func (d *decoder) asNumber(v value) AS {
	const example = 65010
	if !v.given() {
		return 0
	}
	as := number[AS](d, v, 1, math.MaxUint32-1, example)
	if as == transitionAS {
		d.failf(v, "%d only stands in for four-byte AS numbers; write the real one", as)
	}
	return as
}

func (d *decoder) neighbor(entry value) Neighbor {
	f := d.mapping(entry, neighborSection)
	n := Neighbor{
		Interface:     d.interfaceName(f["interface"], ""),
		RemoteAS:      d.asNumber(f["remoteAS"]),
		PasswordFile:  d.filePath(f["passwordFile"], ""),
		HoldTime:      d.seconds(f["holdTime"], minHoldTime, defaultHoldTime),
		Multihop:      d.boolean(f["multihop"], false),
		SourceAddress: d.sourceAddress(f["sourceAddress"]),
		Communities:   d.communities(f["communities"]),
		BFD:           d.bfd(f["bfd"]),
	}
	n.Address, n.Gateway = d.neighborAddress(f["address"])

	linkLocal := n.Address.Is6() && n.Address.IsLinkLocalUnicast()
	switch {
	case !f["address"].given() && n.Interface == "":
		d.failf(entry, "this neighbor has no address; add one, as in %q, or an interface for unnumbered peering", neighborSection.example)
	case linkLocal && n.Interface == "":
		d.failf(f["address"], "%s is tied to one link; add the interface that it is on", n.Address)
	case f["address"].given() && !linkLocal && n.Interface != "":
		d.failf(f["interface"], "it is for unnumbered peering, in place of an address; remove one of the two")
	case n.Multihop && (n.Interface != "" || n.Gateway != ""):
		d.failf(f["multihop"], "this neighbor is on the node's own link; remove it, or give a distant router's address")
	case n.SourceAddress.IsValid() && n.Interface != "":
		d.failf(f["sourceAddress"], "unnumbered peering is between link-local addresses; remove it")
	case n.SourceAddress.IsValid() && n.Address.IsValid() && n.SourceAddress.Addr().Is4() != n.Address.Is4():
		d.failf(f["sourceAddress"], "it is not of the family of %s; give one that is", n.Address)
	}
	return n
}

func (d *decoder) neighborAddress(v value) (netip.Addr, Gateway) {
	text, ok := d.text(v)
	if !ok {
		return netip.Addr{}, ""
	}
	if word := Gateway(strings.ToLower(text)); word == GatewayAny || word == GatewayIPv6 {
		return netip.Addr{}, word
	}
	if address, err := netip.ParseAddr(text); err == nil && address.IsLinkLocalUnicast() && !address.Is4In6() {
		if address.Zone() != "" {
			d.failf(v, "%s has a zone; write %s, and name the link in interface", quote(text), address.WithZone(""))
		}
		return address, ""
	}
	address, err := parseAddress(text)
	if err != nil {
		d.failf(v, "%s is neither gateway nor a router's address; write one such as 10.0.0.1", quote(text))
	}
	return address, ""
}

func (d *decoder) sourceAddress(v value) netip.Prefix {
	text, ok := d.text(v)
	if !ok {
		return netip.Prefix{}
	}
	if prefix, err := netip.ParsePrefix(text); err == nil && prefix == prefix.Masked() && !prefix.IsSingleIP() && !prefix.Addr().Is4In6() {
		return prefix
	}
	address, err := parseAddress(text)
	if err != nil {
		d.failf(v, "%s %v", quote(text), err)
	}
	return netip.PrefixFrom(address, address.BitLen())
}

// seconds reads a duration that BGP carries as a whole number of seconds.
func (d *decoder) seconds(v value, least, fallback time.Duration) time.Duration {
	duration := d.duration(v, fallback)
	if duration < least || duration%time.Second != 0 {
		d.failf(v, "BGP can't carry %s; write whole seconds, %s or more", duration, least)
	}
	return duration
}

func (d *decoder) bfd(v value) BFD {
	if !v.given() {
		return BFD{}
	}
	f := d.mapping(v, bfdSection)
	bfd := BFD{
		Interval:    d.duration(f["interval"], defaultBFDInterval),
		Multiplier:  number[uint8](d, f["multiplier"], 2, math.MaxUint8, defaultBFDMultiplier),
		RestartTime: d.seconds(f["restartTime"], time.Second, defaultRestartTime),
	}
	if bfd.Interval < minBFDInterval {
		d.failf(f["interval"], "at %s a moment's delay would cost the route; choose %s or more", bfd.Interval, minBFDInterval)
	}
	return bfd
}

func (d *decoder) communities(list value) (communities []Community) {
	for _, entry := range d.list(list, maxCommunities) {
		text, _ := d.text(entry)
		community, ok := parseCommunity(text)
		if !ok {
			d.failf(entry, "%s is not a community; write two numbers up to 65535 as in 65000:100, three for a large one, no-export or no-advertise", quote(text))
		}
		if slices.Contains(communities, community) {
			d.failf(entry, "%s is listed twice; remove one", community)
		}
		communities = append(communities, community)
	}
	return communities
}

func parseCommunity(text string) (Community, bool) {
	if named, ok := namedCommunities[strings.ToLower(text)]; ok {
		return named, true
	}
	parts := strings.Split(text, ":")
	bits, known := map[int]int{2: 16, 3: 32}[len(parts)]
	if !known {
		return Community{}, false
	}
	community := Community{Large: len(parts) == 3}
	for i, part := range parts {
		n, err := strconv.ParseUint(part, 10, bits)
		if err != nil {
			return Community{}, false
		}
		community.Numbers[i] = uint32(n)
	}
	return community, true
}

// ReadPassword returns the TCP MD5 password in a neighbour's PasswordFile. Its errors hold none of the content.
func ReadPassword(path string) ([]byte, error) {
	content, err := readFile(path, maxKeyFileSize)
	if err != nil {
		return nil, fmt.Errorf("password file %w", err)
	}
	password := secretIn(content)
	if len(password) == 0 || len(password) > maxPasswordSize || bytes.ContainsAny(password, "\r\n") {
		return nil, fmt.Errorf("password file %s must hold one line of 1 to %d bytes", showPath(path), maxPasswordSize)
	}
	return password, nil
}
