package admin

import (
	"net/netip"
	"slices"
	"time"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/control/printable"
	"github.com/xdplb/xdplb/internal/balance"
	"github.com/xdplb/xdplb/loader"
	"github.com/xdplb/xdplb/loader/table"
)

// Status is the cluster as one node sees it. Its JSON is public: add fields, and change none.
type Status struct {
	Condition Condition `json:"condition"`
	// Reason is the first thing that makes the Condition what it is, for people. It is empty while that is Serving.
	Reason string `json:"reason,omitempty"`
	// Agent is false if only the dataplane is running, and all else was read from its maps.
	Agent    bool           `json:"agent"`
	Role     config.Role    `json:"role"`
	Self     table.MemberID `json:"self,omitzero"`
	Version  string         `json:"version,omitempty"`
	Config   string         `json:"config,omitempty"` // a fingerprint
	Drained  bool           `json:"drained"`
	Warnings []string       `json:"warnings"`
	VIPs     []VIP          `json:"vips"`
	// ConfigWarnings are those of the Warnings that `xdplb config check` gives too. They leave the Condition as it is.
	ConfigWarnings []string `json:"configWarnings,omitempty"`
	// PermanentlyDrained is a drain that outlasts a reboot.
	PermanentlyDrained bool `json:"permanentlyDrained,omitempty"`
	// Key is a fingerprint of the key that this node sends with, and AlsoKey of another that it accepts.
	Key     string `json:"key,omitempty"`
	AlsoKey string `json:"alsoKey,omitempty"`
	// Events are the latest changes, oldest first.
	Events   []Event         `json:"events"`
	Counters loader.Counters `json:"counters"`
	Reloads  Reloads         `json:"reloads"`
	// Relayed counts the open connections that pass through the agent, and would end with it.
	Relayed int `json:"relayed"`
	// Loads say how each service's connections are spread. A client has none.
	Loads []balance.Load `json:"loads,omitempty"`
	// Closed counts the connections that this agent has closed for `xdplb rebalance` and `xdplb drain --close`.
	Closed int `json:"closed,omitempty"`
	// BGP has a session for each of this node's neighbours.
	BGP []BGPSession `json:"bgp,omitempty"`
	// Masters is what a client has learnt for each service that lists no backends.
	Masters []Masters `json:"masters,omitempty"`
	// Reconcilers are the agent's workers that each keep one kind of state in the kernel.
	Reconcilers []Reconciler `json:"reconcilers,omitempty"`
}

// A Reconciler is how far one kind of state in the kernel is as the agent wants it.
type Reconciler struct {
	Name  string `json:"name"`
	Phase Phase  `json:"phase"`
	// Failures counts the attempts in a row that have failed, and Error is why the latest did.
	Failures int    `json:"failures,omitempty"`
	Error    string `json:"error,omitempty"`
}

// A Phase is what a Reconciler is doing.
type Phase string

// The phases.
const (
	Pending  Phase = "pending" // it has yet to carry out what is wanted now
	Done     Phase = "done"
	Retrying Phase = "retrying"
)

// Warn adds a warning for each error that is not nil.
func (s *Status) Warn(errs ...error) {
	const maxSize = 400
	for _, err := range errs {
		if err != nil {
			s.Warnings = append(s.Warnings, printable.Line(err.Error(), maxSize))
		}
	}
}

// A VIP adds this node's own knowledge to the planner's view.
type VIP struct {
	plan.VIPView
	Interface   string     `json:"interface,omitempty"`
	Attachment  Attachment `json:"attachment,omitzero"`
	HolderSince time.Time  `json:"holderSince,omitzero"`
	// Failovers counts the changes of holder that this agent has seen.
	Failovers uint64 `json:"failovers"`
	// Connections counts this node's open ones by TCP port, and UDPFlows its flows of more than one datagram by UDP port.
	Connections map[uint16]int `json:"connections"`
	UDPFlows    map[uint16]int `json:"udpFlows,omitempty"`
	// Notify is nil unless the VIP has a hook.
	Notify *Notify `json:"notify,omitempty"`
	// Awaited has the services that have never had a backend, while another of the VIP's takes connections.
	Awaited []table.ServiceID `json:"awaited,omitempty"`
}

// Open counts this node's connections or flows for one of the services.
func (v VIP) Open(service plan.ServiceView) int {
	if service.Protocol == table.UDP {
		return v.UDPFlows[service.Port]
	}
	return v.Connections[service.Port]
}

// Awaits reports whether a service is among the Awaited.
func (v VIP) Awaits(service plan.ServiceView) bool {
	return slices.Contains(v.Awaited, service.PortID().On(v.Address))
}

// Notify is how a VIP's notify hook stands.
type Notify struct {
	// State is the latest that it has taken: holder or standby.
	State string `json:"state,omitempty"`
	// Error is why the latest call failed, or empty.
	Error string `json:"error,omitempty"`
	// Succeeded and Failed count this agent's calls.
	Succeeded uint64 `json:"succeeded"`
	Failed    uint64 `json:"failed"`
}

// An Attachment is the mode in which the dataplane runs on a VIP's interface, and why.
type Attachment struct {
	Mode   loader.Mode `json:"mode"`
	Reason string      `json:"reason"`
}

// An Event is a change of state.
type Event struct {
	Time    time.Time      `json:"time"`
	VIP     netip.Addr     `json:"vip,omitzero"`
	Service string         `json:"service,omitempty"`
	Member  table.MemberID `json:"member,omitzero"`
	Change  string         `json:"change"`
	Cause   string         `json:"cause,omitempty"`
}

// Reloads counts this agent's attempts to take a changed config.
type Reloads struct {
	Applied uint64 `json:"applied"`
	Refused uint64 `json:"refused"`
	// Error is why the config on disk is not the one in use, or empty.
	Error string `json:"error,omitempty"`
}

// OpenConnections counts this node's over all services, UDP flows included.
func (s *Status) OpenConnections() (total int) {
	for _, vip := range s.VIPs {
		for _, count := range vip.Connections {
			total += count
		}
		for _, count := range vip.UDPFlows {
			total += count
		}
	}
	return total
}
