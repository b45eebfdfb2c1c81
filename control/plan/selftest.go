package plan

import (
	"net/netip"
	"slices"

	"github.com/xdplb/xdplb/loader/table"
)

// A Probe is a SYN or a datagram that a node puts to its own stack, as if it had come in on a VIP's interface.
type Probe struct {
	From netip.Addr
	To   table.ServiceID
}

// A SelfTest is what to find out about one of this node's backends.
type SelfTest struct {
	Service table.ServiceID
	// Members stand in for clients while there are none. It is a Fault if all go unanswered.
	Members []Probe
	// Asked are those that other members leave unanswered.
	Asked []Probe
	// ListenerPort is where the backend listens, or zero if the test needs no listener.
	ListenerPort uint16
	// TakenOut says that the backend gets no clients because of a Fault.
	TakenOut bool
}

// Equal reports whether two tests ask the same.
func (t SelfTest) Equal(other SelfTest) bool {
	sameBackend := t.Service == other.Service && t.ListenerPort == other.ListenerPort && t.TakenOut == other.TakenOut
	return sameBackend && slices.Equal(t.Members, other.Members) && slices.Equal(t.Asked, other.Asked)
}

// A SelfTestResult is the standing result of a SelfTest.
type SelfTestResult struct {
	Faults []Fault
	// Answered has the Asked probes that were answered.
	Answered map[Probe]Response
}
