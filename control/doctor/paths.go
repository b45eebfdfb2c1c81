package doctor

import (
	"context"
	"net/netip"
	"slices"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/control/frame"
	"github.com/xdplb/xdplb/control/plan"
)

// These stand in for a client. No machine has them: see RFC 7600 and RFC 6666.
var dummyClient4, dummyClient6 = netip.MustParseAddr("192.0.0.8"), netip.MustParseAddr("100::1")

// checkPaths tests how the VIP's traffic would get to each member that answers.
func (e *exam) checkPaths(ctx context.Context, w wire, vip config.VIP, called []peer) []Finding {
	if forwarding := e.forwarding(vip); forwarding != config.ForwardingAuto && forwarding != config.ForwardingDirect {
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
	const filterRemedy = "let the members send from any address (turn port security or source checks off)"
	about, part := topic{Path, vip.Address.String() + " to " + p.address.String()}, p.part(vip.Address)
	client := dummyClient4
	if vip.Address.Is6() {
		client = dummyClient6
	}

	// The request has another's source address and its reply comes from the VIP, as under direct return.
	direct, err := w.echo(ctx, flight{mac: part.MAC, from: client, to: vip.Address})
	switch {
	case err != nil:
		return about.unchecked(err)
	case direct.answered && !e.agentChoseNAT(vip.Address, p):
		return checkFrameSize(ctx, about, w, part)
	case e.forwarding(vip) == config.ForwardingDirect && !w.site.Interface.OnLink(part.Address):
		return about.problem("it is on another subnet, which `forwarding: direct` can't reach").remedy("set `forwarding: auto`, which uses NAT for it")
	case e.forwarding(vip) == config.ForwardingDirect:
		return about.problem("the direct path is filtered, and `forwarding: direct` allows no other").remedy(filterRemedy + ", or set `forwarding: auto`")
	case !w.site.Interface.OnLink(part.Address):
		return about.ok("it is on another subnet, and is reached by NAT")
	default:
		return about.warning("the direct path is filtered, so NAT is used: it hides clients' addresses, and its connections end with the holder").
			remedy(filterRemedy + ", or accept that with `forwarding: nat`")
	}
}

// agentChoseNAT adds the agent's verdict, whose probes are TCP and so also meet stateful filters.
func (e *exam) agentChoseNAT(vip netip.Addr, p peer) bool {
	return slices.ContainsFunc(e.running(vip).Services, func(service plan.ServiceView) bool {
		return slices.ContainsFunc(service.Backends, func(b plan.BackendView) bool { return b.Member == p.report.ID && b.Path == plan.PathNAT })
	})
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
