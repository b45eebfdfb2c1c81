package doctor

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/xdplb/xdplb/control/cluster"
	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/control/version"
)

const (
	knockTimeout   = time.Second
	firewallRemedy = "open TCP and UDP port 7460 and UDP port 7461 between the members, on both hosts and in the network"
)

// A peer is what came of calling on another machine.
type peer struct {
	address netip.Addr
	// callErr is why its agent told nothing.
	callErr   error
	report    plan.Report
	datagrams bool
	echo      echo
	// up says that the machine gave some sign of life.
	up bool
}

// part returns the peer's part in a VIP, or an empty one.
func (p peer) part(vip netip.Addr) plan.VIPReport {
	if i := slices.IndexFunc(p.report.VIPs, func(part plan.VIPReport) bool { return part.VIP == vip }); i >= 0 {
		return p.report.VIPs[i]
	}
	return plan.VIPReport{}
}

func (e *exam) call(ctx context.Context, segments wires, address netip.Addr) peer {
	keys := e.keys
	if keys == nil {
		keys = [][]byte{make([]byte, config.KeySize)} // An agent that refuses it has shown that it is there.
	}
	visit, err := cluster.Call(ctx, address, keys)
	p := peer{address: address, callErr: err, report: reportOf(address, visit.Reports), datagrams: visit.Datagrams}

	// Its dataplane answers only on a VIP's interface, where `peers` need not have pointed.
	if len(p.report.VIPs) > 0 {
		address = cmp.Or(p.part(e.config.VIPs[0].Address).Address, p.report.VIPs[0].Address)
	}
	p.echo = echoByRoute(ctx, address)
	p.up = err == nil || errors.Is(err, cluster.ErrOtherKey) || errors.Is(err, syscall.ECONNREFUSED) ||
		p.echo.answered || e.showsLife(ctx, segments, address)
	return p
}

// reportOf picks an agent's own report from all that it knows, or returns an empty one.
func reportOf(address netip.Addr, reports []plan.Report) plan.Report {
	for _, report := range reports {
		if report.ID.Addr == address || slices.ContainsFunc(report.VIPs, func(part plan.VIPReport) bool { return part.Address == address }) {
			return report
		}
	}
	return plan.Report{}
}

// showsLife tries ARP, which host firewalls let through, or else the port of a service.
func (e *exam) showsLife(ctx context.Context, segments wires, address netip.Addr) bool {
	for _, w := range segments {
		if w.site.Interface.OnLink(address) {
			macs, _ := w.whoHas(ctx, address)
			return len(macs) > 0
		}
	}
	target := netip.AddrPortFrom(address, e.config.VIPs[0].MainService().TargetPort)
	conn, err := (&net.Dialer{Timeout: knockTimeout}).DialContext(ctx, "tcp", target.String())
	if err == nil {
		_ = conn.Close()
	}
	return err == nil || errors.Is(err, syscall.ECONNREFUSED)
}

// keyRemedy is for a peer that has another key.
func keyRemedy(called []peer) string {
	var refusers, sharers int
	for _, p := range called {
		if p.callErr == nil {
			sharers++
		} else if errors.Is(p.callErr, cluster.ErrOtherKey) {
			refusers++
		}
	}
	if cluster.IsOddOneOut(refusers, sharers) {
		return "most nodes have, so this node's own is probably the wrong one: copy their key file here"
	}
	return "`xdplb status` shows each node's key: replace the odd one's key file; if it belongs to another cluster, give that one another VIP"
}

// departureRemedy is for a peer that may have left for good.
func (e *exam) departureRemedy(address netip.Addr) string {
	var steps []string
	if slices.ContainsFunc(e.members(), func(m plan.MemberView) bool { return m.ID.Addr == address }) {
		steps = append(steps, "run `xdplb forget "+address.String()+"`")
	}
	if slices.Contains(e.machines.Addresses, address) {
		steps = append(steps, "take it out of `peers`")
	}
	if len(steps) == 0 {
		return ""
	}
	return "; if it has left for good, " + strings.Join(steps, " and ")
}

func (e *exam) judgePeer(p peer, called []peer) []Finding {
	about := topic{Peer, p.address.String()}
	otherKey := errors.Is(p.callErr, cluster.ErrOtherKey)
	switch {
	case otherKey && e.keys != nil:
		return []Finding{about.problem("it has another key").remedy(keyRemedy(called))}
	case p.callErr != nil && !otherKey:
		return []Finding{judgeSilentPeer(about, p, e.departureRemedy(p.address))}
	}

	var findings []Finding
	if !p.echo.answered {
		findings = append(findings, about.problem("firewalled: its agent answers, but no echo on UDP port 7461 does").remedy(firewallRemedy))
	}
	if !otherKey && !p.datagrams {
		findings = append(findings, about.problem("firewalled: port 7460 answers over TCP, but not over UDP").remedy(firewallRemedy))
	}
	if findings = append(findings, e.compare(about, p.report)...); len(findings) > 0 {
		return findings
	}
	if !p.report.ID.IsValid() {
		return []Finding{about.ok("its agent and its dataplane answer; its config and version are unknown")}
	}
	return []Finding{about.ok("%q answers, with the same key, config and version", p.report.Hostname)}
}

// judgeSilentPeer tells why no agent answered.
func judgeSilentPeer(about topic, p peer, ifDeparted string) Finding {
	switch {
	case p.echo.agent:
		return about.problem("firewalled: its dataplane says that an agent runs, but TCP port 7460 can't be reached").remedy(firewallRemedy)
	case p.echo.answered:
		return about.warning("its dataplane is left with no agent, so it gets no new connections").
			remedy("start the agent there, or run `xdplb cleanup` there")
	case errors.Is(p.callErr, cluster.ErrUnreachable):
		return about.problem("TCP port 7460 accepts connections, but no agent answers on it").remedy("find the port's owner with `ss -tlpn` there")
	case errors.Is(p.callErr, syscall.ECONNREFUSED):
		return about.warning("the machine is up, and refuses TCP port 7460").remedy("start xdplb there; if it runs, " + firewallRemedy + ifDeparted)
	case p.up:
		return about.problem("firewalled: the machine is up, but neither TCP port 7460 nor UDP port 7461 answers").remedy(firewallRemedy + ifDeparted)
	default:
		return about.problem("unreachable: it gives no sign of life").remedy("check its power, link and routes" + ifDeparted)
	}
}

// compare sets a peer's report against the agent, or against what would run here.
func (e *exam) compare(about topic, report plan.Report) (findings []Finding) {
	if !report.ID.IsValid() {
		return nil
	}
	theirs, own := cmp.Or(report.ConfigFull, report.Config), cmp.Or(e.status.Config, e.config.Fingerprint())
	if !e.sameConfig(theirs, own) {
		findings = append(findings, about.warning("it has another config: %s, here %s", theirs, own).
			remedy("compare `xdplb config print` on both, and give all members the same"))
	}
	if own := cmp.Or(e.status.Version, version.String()); report.Version != own {
		findings = append(findings, about.warning("it has another version: %s, here %s", report.Version, own).
			remedy("finish the upgrade, one member at a time"))
	}
	return findings
}

// sameConfig compares two fingerprints, either of which may be the first release's for the config at hand.
func (e *exam) sameConfig(a, b string) bool {
	ofThisConfig := []string{e.config.Fingerprint(), e.config.ReleasedFingerprint()}
	return a == b || slices.Contains(ofThisConfig, a) && slices.Contains(ofThisConfig, b)
}
