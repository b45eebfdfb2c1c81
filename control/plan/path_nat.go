package plan

import (
	"cmp"

	"github.com/xdplb/xdplb/loader/table"
)

// nat sends a machine connections from this node's own address, so it needs only a route, and no agent.
type nat struct{}

func (nat) path() Path { return PathNAT }

func (nat) examine(_ origin, to station, hop table.MAC, _ bool) (Cause, pathProbes) {
	if cmp.Or(hop, to.mac) == (table.MAC{}) {
		return CauseNoHop, pathProbes{}
	}
	return "", pathProbes{}
}

// refusal requires the backend to listen at the machine's station, where flows lead.
func (nat) refusal(b backend) Cause {
	switch {
	case b.Protocol == table.UDP:
		return CauseNoUDP
	case b.Target.Addr() != b.address:
		return CauseBoundAway
	default:
		return ""
	}
}

// place gives a backend roles only if it takes new connections, since flows need no rows.
func (n nat) place(b backend, roles table.Roles) table.Backend {
	placed := table.Backend{Member: b.member.ID}
	if b.Status.listens() && n.refusal(b) == "" {
		placed.Roles, placed.NATPort = table.NAT|roles&(table.Ready|table.Fallback), b.Target.Port()
	}
	if b.stillTried {
		placed.Roles |= table.MayOwn
	}
	return placed
}
