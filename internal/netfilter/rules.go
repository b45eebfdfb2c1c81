// Package netfilter fits xdplb to the host's netfilter. It keeps an nftables table of xdplb's own, and
// reads from conntrack which of the VIPs' connections are translated. It changes nobody else's rules.
package netfilter

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"golang.org/x/sys/unix"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/control/frame"
	"github.com/xdplb/xdplb/loader"
	"github.com/xdplb/xdplb/loader/table"
)

// ChallengePriority is the socket priority of the challenges that the agent sends on purpose. Only a
// privileged process can set it.
const ChallengePriority uint32 = 0x74620000

// A VIP is one that this node serves.
type VIP struct {
	Address netip.Addr
	// DropOtherPorts closes the TCP and UDP ports that are no service's.
	DropOtherPorts bool
	// OnBridge says that its interface is a bridge.
	OnBridge bool
	Services []Service
}

// A Service is one port of a VIP.
type Service struct {
	Port table.PortID
	// SteerTo is the listener that gets its connections, if that has another port or address.
	SteerTo netip.AddrPort
	// Redirected says that the host's own rules lead to its backend.
	Redirected bool
}

const tableName = "xdplb"

// A NAT chain in the table for both families would turn NAT on in both, so each has a table for its own.
var (
	filterTable = &nftables.Table{Family: nftables.TableFamilyINet, Name: tableName}
	ownTables   = []*nftables.Table{filterTable, ipv4.table, ipv6.table}
)

// afterConntrack is the place for a notrack statement that is meant for invalid packets alone: it does
// nothing to one that has an entry. To ask for the state instead would turn conntrack on where it is off.
const afterConntrack = nftables.ChainPriority(-199)

// steerPriority is ahead of other DNAT rules, as the dataplane's choice of a listener was.
const steerPriority = nftables.ChainPriority(-110)

var (
	guardChain    = filterChain("guard", nftables.ChainHookPrerouting, *nftables.ChainPriorityRaw)
	bridgedChain  = filterChain("bridged", nftables.ChainHookPrerouting, afterConntrack)
	unownedChain  = filterChain("unowned", nftables.ChainHookInput, afterConntrack)
	outgoingChain = filterChain("outgoing", nftables.ChainHookOutput, afterConntrack)
)

func filterChain(name string, hook *nftables.ChainHook, priority nftables.ChainPriority) *nftables.Chain {
	return &nftables.Chain{Table: filterTable, Name: name, Type: nftables.ChainTypeFilter, Hooknum: hook, Priority: &priority}
}

func (f *family) steerChain() *nftables.Chain {
	return &nftables.Chain{Table: f.table, Name: "steer", Type: nftables.ChainTypeNAT, Hooknum: nftables.ChainHookPrerouting, Priority: new(steerPriority)}
}

// A chain is one of the table's, with the rules that it should have.
type chain struct {
	*nftables.Chain
	rules []rule
}

type rule struct {
	comment     string // for whoever reads `nft list ruleset`
	expressions expressions
}

func newRule(comment string, parts ...expressions) rule {
	return rule{comment, slices.Concat(parts...)}
}

// chainsFor returns all of them. A NAT chain makes the host track every connection and undo the
// dataplane's steering, so there is one only in the families where that happens anyway, or where UDP needs it.
func chainsFor(vips []VIP, translated []*family) []chain {
	if len(vips) == 0 {
		return nil
	}
	chains := []chain{
		{bridgedChain, forEach(vips, bridgedRules)},
		{unownedChain, forEach(vips, unownedRules)},
		{outgoingChain, append(forEach(vips, resetRules), challengeRule())},
		{testedChain, testedRules()},
		{receivedChain, receivedRules()},
	}
	if rules := forEach(vips, guardRules); len(rules) > 0 {
		chains = append(chains, chain{guardChain, rules})
	}
	for _, f := range []*family{ipv4, ipv6} {
		rules, withTCP := forEach(f.among(vips), udpSteerRules), slices.Contains(translated, f)
		if withTCP {
			rules = append(rules, forEach(f.among(vips), steerRules)...)
		}
		if withTCP || len(rules) > 0 {
			chains = append(chains, chain{f.steerChain(), rules})
		}
	}
	return chains
}

func forEach(vips []VIP, rulesOf func(VIP) []rule) (rules []rule) {
	for _, vip := range vips {
		rules = append(rules, rulesOf(vip)...)
	}
	return rules
}

// bridgedRules serve a guest on the holder's bridge. The dataplane forwarded its SYN before conntrack
// had kept it, so under br_netfilter the answer from another master is invalid.
func bridgedRules(vip VIP) []rule {
	return []rule{newRule(fmt.Sprintf("answers from %s to guests are not invalid", vip.Address),
		inFamilyOf(vip.Address), from(vip.Address), protocolIs(unix.IPPROTO_TCP), untrack())}
}

// unownedRules let a segment of a dead master's connection, which conntrack has never seen, reach the stack that resets it.
func unownedRules(vip VIP) []rule {
	return []rule{newRule(fmt.Sprintf("segments to %s that no backend took are not invalid", vip.Address),
		inFamilyOf(vip.Address), to(vip.Address), familyOf(vip.Address).ttlIs(frame.LastMiss), protocolIs(unix.IPPROTO_TCP), untrack())}
}

func resetRules(vip VIP) []rule {
	return []rule{newRule(fmt.Sprintf("resets from %s are not invalid", vip.Address), inFamilyOf(vip.Address), from(vip.Address), isReset(), untrack())}
}

func challengeRule() rule {
	return newRule("challenges to a dead master's clients are not invalid", priorityIs(ChallengePriority), untrack())
}

// guardRules come before any DNAT, so that they close the host's NodePorts and hostPorts too. Under
// br_netfilter they also come before the dataplane, which needs its echoes.
func guardRules(vip VIP) []rule {
	if !vip.DropOtherPorts {
		return nil
	}
	ports := map[table.Protocol][]uint16{table.UDP: {config.EchoPort}}
	for _, service := range vip.Services {
		protocol := service.Port.Protocol
		ports[protocol] = append(ports[protocol], service.Port.Number)
		// The connect hook sends pods to a listener that is bound to the VIP.
		if service.SteerTo.Addr() == vip.Address {
			ports[protocol] = append(ports[protocol], service.SteerTo.Port())
		}
	}
	fromOutside := slices.Concat(inFamilyOf(vip.Address), to(vip.Address), notFromLoopback())
	return []rule{
		newRule(fmt.Sprintf("TCP ports of %s that are no service's", vip.Address),
			fromOutside, protocolIs(unix.IPPROTO_TCP), portIsNoneOf(ports[table.TCP]...), countAndDrop()),
		newRule(fmt.Sprintf("UDP ports of %s that are no service's", vip.Address),
			fromOutside, protocolIs(unix.IPPROTO_UDP), portIsNoneOf(ports[table.UDP]...), countAndDrop()),
	}
}

// steerRules take only the SYNs that the dataplane has kept for this node. Under br_netfilter they
// would otherwise come first, and keep every connection here.
func steerRules(vip VIP) []rule { return steerRulesFor(vip, table.TCP, unix.IPPROTO_TCP) }

// udpSteerRules also give the replies the VIP for their source, which few servers would do by themselves.
func udpSteerRules(vip VIP) []rule { return steerRulesFor(vip, table.UDP, unix.IPPROTO_UDP) }

func steerRulesFor(vip VIP, protocol table.Protocol, number byte) (rules []rule) {
	for _, service := range vip.Services {
		if service.SteerTo.IsValid() && service.Port.Protocol == protocol {
			rules = append(rules, newRule(fmt.Sprintf("%s to %s", service.Port.On(vip.Address), service.SteerTo),
				priorityIs(loader.SteeredPriority), to(vip.Address), protocolIs(number), portIs(service.Port.Number), translateTo(service.SteerTo)))
		}
	}
	return rules
}
