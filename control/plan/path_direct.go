package plan

import "github.com/xdplb/xdplb/loader/table"

// direct sends a member the client's own frames, and the member replies from the VIP.
type direct struct{}

func (direct) path() Path { return PathDirect }

func (direct) examine(from origin, to station, hop table.MAC, hasFallback bool) (Cause, pathProbes) {
	routed := hop != table.MAC{}
	switch {
	case !to.isMember():
		return CauseAgentless, pathProbes{}
	case routed && hasFallback && from.sharesFamily():
		return CauseOtherSubnet, pathProbes{}
	case routed:
		// All that matters is whether a member on another subnet is on this segment even so.
		echo := pathProbe{Endpoint{Link: from.segment.Link.Index, Address: to.address, MAC: to.mac}, CauseOtherSubnet}
		return "", pathProbes{echo, echo}
	case hasFallback:
		// A try with another's source address must get there and back, and an answer from the VIP be let out.
		try := pathProbe{from.try(to.mac), CauseFiltered}
		answer := try
		if from.sharesFamily() {
			answer.TryPort = 0
		}
		return "", pathProbes{try, answer}
	default:
		return "", pathProbes{}
	}
}

func (direct) refusal(backend) Cause { return "" }

func (direct) place(b backend, roles table.Roles) table.Backend {
	return table.Backend{Member: b.member.ID, Roles: roles}
}

// local is the way of a backend that gets only what reaches its own node: this node's, and any member's
// where nothing is forwarded.
type local struct{ direct }

func (local) examine(origin, station, table.MAC, bool) (Cause, pathProbes) { return "", pathProbes{} }
