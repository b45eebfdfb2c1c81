package doctor

import (
	"context"
	"net/netip"
	"slices"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/control/frame"
	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/loader/table"
)

// wires has the segment of each VIP that has carrier. It is empty without privileges.
type wires map[netip.Addr]wire

// checkNetwork finds the other members, calls on them, and then looks at each VIP with what they said.
func (e *exam) checkNetwork(ctx context.Context) []Finding {
	if len(e.sites) == 0 {
		return nil
	}
	segments := wires{}
	if e.privileged {
		sender, err := frame.NewSender()
		if err != nil {
			return []Finding{topic{Kernel, "packet sockets"}.problem("%v", err).remedy("run `modprobe af_packet`, and allow this process AF_PACKET")}
		}
		defer sender.Close()
		for vip, site := range e.sites {
			if site.Interface.Carrier {
				segments[vip] = wire{sender, site}
			}
		}
	}

	duplicates := e.checkDuplicates(ctx, segments)
	addresses, findings := e.findPeers(ctx, segments)
	findings = append(duplicates, findings...)
	called := inParallel(addresses, func(address netip.Addr) peer { return e.call(ctx, segments, address) })
	for _, p := range called {
		findings = append(findings, e.judgePeer(p, called)...)
	}
	return slices.Concat(findings, slices.Concat(inParallel(e.config.VIPs, func(vip config.VIP) []Finding {
		w, wired := segments[vip.Address]
		if !wired {
			return nil
		}
		return together(ctx,
			func(ctx context.Context) []Finding { return e.checkVIP(ctx, w, vip, called) },
			func(ctx context.Context) []Finding { return e.checkPaths(ctx, w, vip, called) })
	})...))
}

// findPeers gathers the known members, the config's peers and the senders of beacons.
func (e *exam) findPeers(ctx context.Context, segments wires) (addresses []netip.Addr, findings []Finding) {
	type listening struct {
		senders []netip.Addr
		err     error
	}
	others := slices.Clone(e.machines.Addresses)
	for _, heard := range inParallel(e.config.VIPs, func(vip config.VIP) (heard listening) {
		if w, wired := segments[vip.Address]; wired {
			heard.senders, heard.err = w.beacons(ctx, vip.Address)
		}
		return heard
	}) {
		if others = append(others, heard.senders...); heard.err != nil {
			findings = append(findings, topic{Peer, "beacons"}.unchecked(heard.err))
		}
	}

	for _, member := range e.members() {
		addresses = append(addresses, member.ID.Addr)
		others = slices.DeleteFunc(others, func(other netip.Addr) bool { return other == member.Address })
	}
	addresses = slices.DeleteFunc(append(addresses, others...), e.network.Has)
	slices.SortFunc(addresses, netip.Addr.Compare)
	if len(addresses) == 0 && len(segments) > 0 {
		findings = append(findings, topic{check: Peer}.ok("no other member is known or heard; if there is one, list it in `peers`"))
	}
	return slices.Compact(addresses), findings
}

// members returns the other members that the agent or its dataplane knows, once for each VIP.
func (e *exam) members() (members []plan.MemberView) {
	for _, vip := range e.status.VIPs {
		for _, member := range vip.Members {
			// A dataplane's table does not tell its members from the backends that a service lists.
			if !member.Self && (e.status.Agent || !e.isListedBackend(member.ID.Addr)) {
				members = append(members, member)
			}
		}
	}
	return members
}

func (e *exam) isListedBackend(address netip.Addr) bool {
	for _, backends := range e.machines.Backends {
		if slices.Contains(backends, address) {
			return true
		}
	}
	return false
}

// checkVIP looks for whoever else answers for the VIP.
func (e *exam) checkVIP(ctx context.Context, w wire, vip config.VIP, called []peer) []Finding {
	const stopRemedy = "stop keepalived, kube-vip or whatever put it there, or choose another VIP"
	about, running := topic{VIP, vip.Address.String()}, e.running(vip.Address)
	held := running.Holder.IsValid() && running.Holder == e.status.Self
	remote := w.site.Remote || running.Remote
	switch {
	case e.network.Has(vip.Address):
		return []Finding{about.problem("it is an address on this machine, which keeps a starting agent passive").remedy(stopRemedy)}
	case !vip.AnnounceBy.NeedsSubnet():
		return []Finding{about.ok("it is announced by %s, so nobody here need answer for it", vip.AnnounceBy)}
	case remote && vip.Announce && e.nobodyCanHold(vip.Address, called):
		return []Finding{about.problem("it is in none of this node's subnets, and no member is known that can hold it").
			remedy("if it belongs on this node's segment, set `interface` on all members; if a router sends it to them, " +
				"set `announce: false`; otherwise start a member on its subnet")}
	case !w.site.Interface.OnLink(vip.Address) && !vip.Announce, remote:
		return []Finding{about.ok("it is routed, so nobody here should answer for it")}
	case !e.inspected, held && !e.status.Agent: // An agent that can't be asked may well have lost its lease.
		return []Finding{about.warning("not checked for strangers: an answer from one would make a dataplane without an agent give the VIP up").
			remedy("run `xdplb doctor` on another machine of the segment")}
	}

	macs, err := w.whoHas(ctx, vip.Address)
	if err != nil {
		return []Finding{about.unchecked(err)}
	}
	findings := inParallel(macs, func(mac table.MAC) Finding {
		reply, err := w.echo(ctx, flight{mac: mac, from: frame.Source(w.site.Link, vip.Address), to: vip.Address})
		switch {
		case err != nil:
			return about.unchecked(err)
		case !reply.answered && isIdleAnswerer(vip.Address, mac, called):
			return about.ok("the kernel of the member at %s answers for it, which ends once that member is active", mac)
		case reply.answered && !reply.agent:
			return about.warning("a dataplane with no agent answers for it at %s, until a member claims it", mac).
				remedy("start the agent there, or run `xdplb cleanup` there")
		case reply.answered || e.isMember(vip.Address, mac, called):
			if held {
				return about.problem("the member at %s holds it, and so does this node", mac).
					remedy("they do not hear each other: see the findings about peers")
			}
			return about.ok("the member at %s holds it", mac)
		default:
			return about.problem("a stranger answers for it at %s", mac).remedy("find that MAC with `ip neighbour`; there, " + stopRemedy +
				"; if it answers by proxy ARP or for kube-proxy without strictARP, change that, or start xdplb there too")
		}
	})
	switch {
	case len(findings) > 0:
		return findings
	case held:
		return []Finding{about.ok("this node holds it, and nobody else answers")}
	case e.status.Agent && running.Announce && running.Passive == "":
		return []Finding{about.problem("nobody answers for it").remedy("give a live, undrained member a priority above 0, and check that ARP and neighbour discovery pass")}
	default:
		return []Finding{about.ok("nobody answers for it")}
	}
}

// nobodyCanHold judges a VIP beyond a router. Before any agent runs, a peer that is beyond a router too may be on its subnet.
func (e *exam) nobodyCanHold(vip netip.Addr, called []peer) bool {
	if e.status.Agent {
		return e.running(vip).Unattended
	}
	return !slices.ContainsFunc(called, func(p peer) bool { return p.part(vip).Candidate || !e.sites[vip].Interface.OnLink(p.address) })
}

func isIdleAnswerer(vip netip.Addr, mac table.MAC, called []peer) bool {
	return slices.ContainsFunc(called, func(p peer) bool { return !p.part(vip).Active && slices.Contains(p.part(vip).IdleAnswerers, mac) })
}

// isMember knows a member whose echo from the VIP is filtered. A passive one does not count: what
// answers on its machine is other software.
func (e *exam) isMember(vip netip.Addr, mac table.MAC, called []peer) bool {
	for _, p := range called {
		if part := p.part(vip); part.MAC == mac {
			return part.Active
		}
	}
	return slices.ContainsFunc(e.running(vip).Members, func(m plan.MemberView) bool { return m.MAC == mac })
}
