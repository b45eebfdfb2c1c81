package doctor

import (
	"cmp"
	"context"
	"net/netip"
	"slices"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/control/frame"
	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/loader/table"
)

const filterRemedy = "let the members send from any address (turn port security or source checks off)"

// tunnelRemedies are for what keeps a member from the tunnel, or its replies from going straight out.
var tunnelRemedies = map[plan.Cause]string{
	plan.CauseReleased:        "upgrade it",
	plan.CauseOtherFamily:     "give both members an address of one family",
	plan.CauseTunnelFiltered:  "let UDP from any port to port 7461 pass between the members, also without a checksum",
	plan.CauseTunnelNarrow:    "raise the MTU between the members to 1,352 or more",
	plan.CauseRepliesFiltered: "let its port send from the VIP, as an allowed address",
	plan.CauseReversePath:     "make reverse-path filtering loose on its router (rp_filter=2, or loose uRPF)",
}

// checkPaths tests how the VIP's traffic would get to each member that answers.
func (e *exam) checkPaths(ctx context.Context, w wire, vip config.VIP, called []peer) []Finding {
	if forwarding := e.forwarding(vip); forwarding == config.ForwardingNAT || forwarding == config.ForwardingNone {
		return nil
	}
	return slices.Concat(inParallel(called, func(p peer) []Finding {
		if part := p.part(vip.Address); p.echo.answered && part.Active {
			return []Finding{e.checkPath(ctx, w, vip, p)}
		}
		return nil
	})...)
}

func (e *exam) checkPath(ctx context.Context, w wire, vip config.VIP, p peer) Finding {
	about, part := topic{Path, vip.Address.String() + " to " + p.address.String()}, p.part(vip.Address)
	if chosen, found := e.agentsDetour(vip.Address, p); found {
		return explainDetour(about, chosen)
	}

	// The request has another's source address and its reply comes from the VIP, as under direct return.
	direct, err := w.echo(ctx, flight{mac: part.MAC, from: table.FarawayLike(vip.Address), to: vip.Address})
	switch forwarding, onLink := e.forwarding(vip), w.site.Interface.OnLink(part.Address); {
	case err != nil:
		return about.unchecked(err)
	case forwarding == config.ForwardingTunnel:
		return about.ok("the tunnel's port is open, and the agent will test the rest")
	case direct.answered:
		return checkFrameSize(ctx, about, w, part)
	case forwarding == config.ForwardingDirect && !onLink:
		return about.problem("it is on another subnet, which `forwarding: direct` can't reach").remedy("set `forwarding: auto`, which uses the tunnel for it")
	case forwarding == config.ForwardingDirect:
		return about.problem("the direct path is filtered, and `forwarding: direct` allows no other").remedy(filterRemedy + ", or set `forwarding: auto`")
	case !onLink:
		return about.ok("it is on another subnet, so the agent will try the tunnel")
	default:
		return about.ok("the direct path is filtered, so the agent will try the tunnel")
	}
}

// agentsDetour returns the agent's verdict, unless that is direct return. Its probes also meet stateful filters.
func (e *exam) agentsDetour(vip netip.Addr, p peer) (plan.BackendView, bool) {
	for _, service := range e.running(vip).Services {
		for _, b := range service.Backends {
			if b.Member == p.report.ID && b.PathReason != "" && slices.Contains([]plan.Path{plan.PathTunnel, plan.PathBothWays, plan.PathNAT}, b.Path) {
				return b, true
			}
		}
	}
	return plan.BackendView{}, false
}

func explainDetour(about topic, b plan.BackendView) Finding {
	switch {
	case b.Path == plan.PathNAT:
		return about.warning("%s, so NAT is used: it hides clients' addresses, and its connections end with the holder", b.PathReason).
			remedy(cmp.Or(tunnelRemedies[b.PathCause], filterRemedy) + ", or accept that with `forwarding: nat`")
	case b.Path == plan.PathTunnel:
		return about.ok("%s, so the tunnel is used, at MTU %d", b.PathReason, b.TunnelMTU)
	case b.PathCause == plan.CauseReversePath:
		return about.warning("%s, so they come back through the tunnel and the holder", b.PathReason).remedy(tunnelRemedies[b.PathCause])
	default:
		return about.ok("%s, so the tunnel is used both ways, at MTU %d", b.PathReason, b.TunnelMTU)
	}
}

// checkFrameSize matters because a forwarded frame is never fragmented, and is lost without a word.
func checkFrameSize(ctx context.Context, about topic, w wire, part plan.VIPReport) Finding {
	mtu := w.site.Interface.ReadMTU()
	switch full, err := w.echo(ctx, flight{mac: part.MAC, from: frame.Source(w.site.Link, part.Address), to: part.Address, packetSize: mtu}); {
	case err != nil:
		return about.unchecked(err)
	case !full.answered:
		return about.warning("small packets pass, but not those of this interface's MTU, %d", mtu).remedy("give all members and their switch the same MTU")
	default:
		return about.ok("direct return works, at MTU %d", mtu)
	}
}
