// Package table describes, as plain values, everything that the dataplane forwards by. The planner
// makes a Table and the loader installs it.
package table

import (
	"net/netip"
	"slices"
)

// A Table is one node's whole view. The dataplane switches from one to the next atomically.
type Table struct {
	Self     MemberID // zero on a node that only steers its own clients
	Links    []Link
	Members  []Member
	VIPs     []VIP
	NATPorts NATPorts
	// TunnelKeys tag what is wrapped. The first is for sending, and both are accepted.
	TunnelKeys [2]TunnelKey
}

// A Link is one of this node's interfaces.
type Link struct {
	Index Ifindex
	MAC   MAC
	// The addresses at which it answers echoes. Either may be zero.
	IPv4, IPv6 netip.Addr
}

// A Member is a node that runs the dataplane or, with no Instance, a backend that has no agent.
type Member struct {
	ID       MemberID
	Instance Instance
}

// A VIP is a virtual address that this node forwards for.
type VIP struct {
	Address netip.Addr
	Link    Ifindex // zero on a node that only steers its own clients
	Holder  bool    // this node answers ARP or neighbour solicitations
	// DropOtherPorts closes the TCP and UDP ports that are no service's.
	DropOtherPorts bool
	// ReplyVia, unless zero, is the holder that this node's own replies must go through.
	ReplyVia Tunnel
	Stations []Station
	Services []Service
}

// A Station is where a member is, as seen from one VIP's segment. Unless its path is direct, the MAC may be a router's.
type Station struct {
	Member  MemberID
	Address netip.Addr
	MAC     MAC
	// TunnelMTU is the largest packet that the tunnel to it carries. With zero, tries go bare.
	TunnelMTU MTU
	// BothWays says that its replies must come through the holder.
	BothWays bool
}

// A Service is one port of a VIP.
type Service struct {
	Name     string
	Port     uint16
	Protocol Protocol
	// Target is where this node's own backend listens.
	Target netip.AddrPort
	// Redirected says that no socket is there: the host's netfilter takes the connections elsewhere.
	Redirected bool
	// Accepting says that this node's own backend is Ready.
	Accepting bool
	// Patient drops packets that no backend takes, instead of resetting their connections.
	Patient bool
	// Translating says that there may be flows under NAT. It must be set if a backend has the NAT role.
	Translating bool
	// LocalFirst has this node keep the new connections that reach it while it is Accepting.
	LocalFirst bool
	// Passing lets new connections pass over a backend, for as long as that has passes.
	Passing bool
	// Backends fill the rows. Each must have a Station on the VIP.
	Backends []Backend
	// Peers take this node's own clients when its backend can't.
	Peers []netip.AddrPort
}

// PortID names it among its VIP's.
func (s Service) PortID() PortID { return PortID{s.Port, s.Protocol} }

// A Backend is a member in a service's rows.
type Backend struct {
	Member MemberID
	Roles  Roles
	// NATPort is where a backend with the NAT role listens, at its Station's address.
	NATPort uint16
	// Weight is zero at its default.
	Weight Weight
}

// Roles say which walks stop at a backend. A walk makes two passes over its row.
type Roles uint8

// Every backend in a row has at least MayOwn or NAT.
const (
	Ready    Roles = 1 << iota // a SYN's first pass
	Fallback                   // a SYN's second pass, when no Ready backend took it
	Live                       // any other TCP packet's first pass
	MayOwn                     // any other TCP packet's second pass
	NAT                        // a SYN that stops here opens a flow, which then needs no walk
	Sought                     // a UDP datagram's first pass, for the backend that has its flow
	Taker                      // a UDP datagram's second pass, for one that listens
)

// State names the state that the roles stand for.
func (r Roles) State() State {
	switch {
	case r&Ready != 0:
		return StateReady
	case r&Live != 0, r&Fallback != 0 && r&NAT != 0:
		return StateDraining
	case r&(MayOwn|NAT) != 0:
		return StateSuspect
	default:
		return StateGone
	}
}

// State is what one node makes of a backend.
type State string

// The states, from best to worst.
const (
	StateReady    State = "Ready"    // gets new connections
	StateDraining State = "Draining" // keeps the ones it has
	StateSuspect  State = "Suspect"  // is silent; its connections wait
	StateGone     State = "Gone"     // stayed silent; its connections are reset
)

// Equal reports whether the two tables hold the same values in the same order.
func (t Table) Equal(other Table) bool {
	return t.Self == other.Self && t.NATPorts == other.NATPorts && t.TunnelKeys == other.TunnelKeys &&
		slices.Equal(t.Links, other.Links) && slices.Equal(t.Members, other.Members) &&
		slices.EqualFunc(t.VIPs, other.VIPs, VIP.equal)
}

func (v VIP) equal(other VIP) bool {
	return v.Address == other.Address && v.Link == other.Link && v.Holder == other.Holder && v.DropOtherPorts == other.DropOtherPorts &&
		v.ReplyVia == other.ReplyVia && slices.Equal(v.Stations, other.Stations) && slices.EqualFunc(v.Services, other.Services, Service.equal)
}

func (s Service) equal(other Service) bool {
	return s.Name == other.Name && s.PortID() == other.PortID() && s.Target == other.Target && s.Redirected == other.Redirected &&
		s.Accepting == other.Accepting && s.Patient == other.Patient && s.Translating == other.Translating && s.LocalFirst == other.LocalFirst &&
		s.Passing == other.Passing && slices.Equal(s.Backends, other.Backends) && slices.Equal(s.Peers, other.Peers)
}

// VIP returns the entry for an address.
func (t Table) VIP(address netip.Addr) (VIP, bool) {
	for _, vip := range t.VIPs {
		if vip.Address == address {
			return vip, true
		}
	}
	return VIP{}, false
}

// Service returns the entry for a TCP port.
func (v VIP) Service(port uint16) (Service, bool) { return v.ServiceOn(PortID{Number: port}) }

// ServiceOn returns the entry for a port.
func (v VIP) ServiceOn(port PortID) (Service, bool) {
	for _, service := range v.Services {
		if service.PortID() == port {
			return service, true
		}
	}
	return Service{}, false
}
