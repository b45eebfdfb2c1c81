package plan

import (
	"cmp"
	"net/netip"

	"github.com/xdplb/xdplb/loader/table"
)

// tunnel sends a member the client's packets inside UDP between the two nodes' own addresses. The member
// replies from the VIP, as under direct return.
type tunnel struct{ direct }

func (tunnel) path() Path { return PathTunnel }

func (tunnel) examine(from origin, to station, hop table.MAC, _ bool) (Cause, pathProbes) {
	obstacle, try := wrappedTry(from, to, hop)
	if obstacle != "" {
		return obstacle, pathProbes{}
	}
	if !from.sharesFamily() {
		return "", pathProbes{try, try} // This node has no address that a reply could come to.
	}
	reply := pathProbe{try.Endpoint, CauseRepliesFiltered}
	reply.Tunnel.AsReply = true
	if hop != (table.MAC{}) {
		reply.failure = CauseReversePath
	}
	return "", pathProbes{try, reply}
}

// wrappedTry returns the probe that shows whether the tunnel leads to a machine and back, or why it can't.
func wrappedTry(from origin, to station, hop table.MAC) (Cause, pathProbe) {
	own := from.segment.Link.IPv6
	if to.address.Is4() {
		own = from.segment.Link.IPv4
	}
	switch {
	case !to.isMember():
		return CauseAgentless, pathProbe{}
	case own == netip.Addr{}:
		return CauseOtherFamily, pathProbe{}
	}
	try := pathProbe{from.try(cmp.Or(hop, to.mac)), CauseTunnelFiltered}
	try.Tunnel.To = to.address
	if to.released {
		try.failure = CauseReleased
	}
	return "", try
}

// bothWays has the member send its replies back through the tunnel, so that they leave where the client's
// packets arrived. Only the holder's choice counts: a member can't tell which node a packet came by.
type bothWays struct{ tunnel }

func (bothWays) path() Path { return PathBothWays }

func (bothWays) examine(from origin, to station, hop table.MAC, _ bool) (Cause, pathProbes) {
	obstacle, try := wrappedTry(from, to, hop)
	return obstacle, pathProbes{try, try}
}

func (w bothWays) place(b backend, roles table.Roles) table.Backend {
	if b.repliesAstray {
		roles &^= table.Ready
	}
	return w.tunnel.place(b, roles)
}

func wraps(w way) bool { return w == tunnel{} || w == bothWays{} }

// carried lists the members whose replies must come through this node while it holds the VIP.
func (ps *peers) carried() (members []Carried) {
	for _, p := range ps.all {
		if p.paths.way == (bothWays{}) && p.reach != reachGone {
			members = append(members, Carried{p.record.report.Instance, p.paths.tunnelMTU})
		}
	}
	return members
}

// carrierOf returns the holder that this node's replies must go through, and the tunnel to it, or zeros. Until some
// holder says otherwise, that is the last one, if it is merely silent or its report has yet to reach this agent.
func (ps *peers) carrierOf(self table.Instance, last table.Tunnel) (table.Instance, table.Tunnel) {
	if last == (table.Tunnel{}) && !ps.any(func(p *peer) bool { return len(p.vip.Carries) > 0 }) {
		return 0, table.Tunnel{}
	}
	if holder, held := holderOf(ps.machines()); held {
		for _, carried := range holder.vip.Carries {
			if carried.Member == self {
				return holder.member.Instance, table.Tunnel{Address: holder.address, MAC: cmp.Or(holder.hop, holder.mac), MTU: carried.MTU}
			}
		}
		return 0, table.Tunnel{}
	}
	for _, p := range ps.all {
		if p.vip.Address == last.Address && (p.isSuspect() || p.isLive() && p.record.report.Revision == 0) {
			return p.record.report.Instance, last
		}
	}
	return 0, table.Tunnel{}
}
