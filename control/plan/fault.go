package plan

import (
	"fmt"
	"net/netip"

	"github.com/xdplb/xdplb/loader/table"
)

// A Route is the way that an answer leaves a node, in words that members on one segment can compare.
type Route string

// Clients are a kind of source that a firewall or a route commonly treats alike.
type Clients string

// The kinds of clients.
const (
	ClientsMembers Clients = "members"
	ClientsLocal   Clients = "local"  // on the VIP's segment
	ClientsRemote  Clients = "remote" // beyond a router
)

// An Obstacle is the likely cause of a Fault.
type Obstacle string

// The obstacles.
const (
	// ObstacleFirewall says that no answer is sent, although there is a route for it.
	ObstacleFirewall Obstacle = "firewall"
	ObstacleNoRoute  Obstacle = "no-route"
	// ObstacleDeadGateway says that the answer's gateway does not answer ARP or neighbour solicitations.
	ObstacleDeadGateway Obstacle = "dead-gateway"
	// ObstacleWrongRoute says that answers leave by a route that has never carried a handshake, and none completes.
	// Spoofed SYNs look the same, so it counts only beside a member on the segment that serves such clients by another route.
	ObstacleWrongRoute Obstacle = "wrong-route"
)

// A Fault is a kind of client that a backend does not serve. It is a wire format, and its JSON is public.
type Fault struct {
	Port     uint16         `json:"port"`
	Protocol table.Protocol `json:"protocol,omitzero"`
	Clients  Clients        `json:"clients"`
	// Source is the address that the other members are asked to answer: a client's, or for ClientsMembers this one's.
	Source   netip.Addr `json:"source"`
	Obstacle Obstacle   `json:"obstacle"`
	Route    Route      `json:"route,omitempty"`
	// Proven says that such clients have completed handshakes here before, so their addresses are not spoofed.
	Proven bool `json:"proven,omitempty"`
	// ServesOthers says that only the members go unanswered, while real clients are served.
	ServesOthers bool `json:"servesOthers,omitempty"`
	// TakenOut says that the backend is not Ready because of it.
	TakenOut bool `json:"takenOut,omitempty"`
}

// An Answer says that a member's stack answers the Source of another's Fault. It is a wire format.
type Answer struct {
	Port     uint16         `json:"port"`
	Protocol table.Protocol `json:"protocol,omitzero"`
	Source   netip.Addr     `json:"source"`
	Response
}

// A Response is how a stack answers one source.
type Response struct {
	Route Route `json:"route"`
	// Proven says that clients of the source's kind have completed handshakes with it.
	Proven bool `json:"proven,omitempty"`
}

// String explains it to people.
func (f Fault) String() string {
	who := "other members"
	if f.Clients != ClientsMembers {
		who = fmt.Sprintf("%s clients such as %s", f.Clients, f.Source)
	}
	switch f.Obstacle {
	case ObstacleFirewall:
		return fmt.Sprintf("%s get no answer, probably because of its firewall", who)
	case ObstacleNoRoute:
		return fmt.Sprintf("it has no route from the VIP to %s", who)
	case ObstacleDeadGateway:
		return fmt.Sprintf("its route from the VIP to %s goes %s, which does not answer", who, f.Route)
	case ObstacleWrongRoute:
		return fmt.Sprintf("its route from the VIP to %s goes %s, and no handshake completes", who, f.Route)
	default:
		return fmt.Sprintf("%s get no answer", who)
	}
}

// Consequence says whether the backend still gets new connections.
func (f Fault) Consequence() string {
	if f.TakenOut {
		return "so it gets no new connections"
	}
	return "and still gets new connections, since no other is known to do better"
}

// Remedy says what to do on the backend's machine.
func (f Fault) Remedy() string {
	if f.Obstacle == ObstacleFirewall {
		return "allow the service's port and targetPort in its firewall (`nft list ruleset`, `iptables-save`), and check its rp_filter"
	}
	return "mend its default route or policy routes (`ip rule`, `ip route get CLIENT from VIP`)"
}

func (f Fault) portID() table.PortID { return table.PortID{Number: f.Port, Protocol: f.Protocol} }

// isCertain reports whether the node has seen for itself that no answer gets out.
func (f Fault) isCertain() bool { return f.Obstacle != ObstacleWrongRoute }

func (f Fault) lacksRoute() bool {
	return f.Obstacle == ObstacleNoRoute || f.Obstacle == ObstacleDeadGateway
}

func (f Fault) isOutForItsRoute() bool { return f.TakenOut && f.lacksRoute() }

func (r *VIPReport) faults(port table.PortID) (faults []Fault) {
	for _, fault := range r.Faults {
		if fault.portID() == port {
			faults = append(faults, fault)
		}
	}
	return faults
}
