package lab

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/net/ipv4"
	"golang.org/x/net/ipv6"
	"golang.org/x/sys/unix"
)

// An openPort is a destination port that a node's firewall admits.
type openPort struct {
	protocol Protocol
	number   uint16
}

// OpenPorts lets new TCP or UDP traffic for the ports through the firewall of a [KubernetesNode],
// from and to any address, for this boot and later ones. Other hosts have no closed port.
func (h *Host) OpenPorts(protocol Protocol, ports ...uint16) error {
	return h.change("open ports on", func() error {
		if protocol != TCP && protocol != UDP {
			return errors.New("a port needs the protocol TCP or UDP")
		}
		if h.config.Profile != KubernetesNode {
			return nil
		}
		for _, number := range ports {
			port := openPort{protocol, number}
			if slices.Contains(h.openPorts, port) {
				continue
			}
			if err := h.Do(port.admit); err != nil && !errors.Is(err, ErrPoweredOff) {
				return err
			}
			h.openPorts = append(h.openPorts, port)
		}
		return nil
	})
}

// The functions below act on the calling thread's network namespace.

func firewallChain(name string, hook *nftables.ChainHook, policy nftables.ChainPolicy) *nftables.Chain {
	return &nftables.Chain{
		Table: &nftables.Table{Family: nftables.TableFamilyINet, Name: "firewall"},
		Name:  name, Type: nftables.ChainTypeFilter, Hooknum: hook, Priority: nftables.ChainPriorityFilter, Policy: &policy,
	}
}

func inputChain() *nftables.Chain {
	return firewallChain("input", nftables.ChainHookInput, nftables.ChainPolicyDrop)
}

func (p openPort) admit() error { return appendRules(inputChain(), p.rule()) }

func (p openPort) rule() rule {
	number := binary.BigEndian.AppendUint16(nil, p.number)
	return slices.Concat(p.protocol.match(), payloadIs(expr.PayloadBaseTransportHeader, destinationPortOffset, number), accept)
}

func installFirewall(ports []openPort) error {
	// The counter is for whoever looks into a failure with nft.
	dropInvalid := slices.Concat(stateIn(expr.CtStateBitINVALID), rule{&expr.Counter{}}, drop)
	input := []rule{
		dropInvalid,
		slices.Concat(stateIn(expr.CtStateBitESTABLISHED|expr.CtStateBitRELATED), accept),
		slices.Concat(portIs(expr.MetaKeyIIFNAME, "lo"), accept),
		acceptICMP(ICMP, byte(ipv4.ICMPTypeDestinationUnreachable)),
	}
	// IPv6 needs these where IPv4 has ARP, DHCP and "fragmentation needed".
	for _, icmpType := range []ipv6.ICMPType{
		ipv6.ICMPTypeNeighborSolicitation, ipv6.ICMPTypeNeighborAdvertisement, ipv6.ICMPTypeRouterAdvertisement, ipv6.ICMPTypePacketTooBig,
	} {
		input = append(input, acceptICMP(ICMPv6, byte(icmpType)))
	}
	for _, port := range ports {
		input = append(input, port.rule())
	}
	return errors.Join(
		appendRules(inputChain(), input...),
		appendRules(firewallChain("forward", nftables.ChainHookForward, nftables.ChainPolicyAccept), dropInvalid),
		appendRules(firewallChain("output", nftables.ChainHookOutput, nftables.ChainPolicyAccept), dropInvalid),
	)
}

func acceptICMP(protocol Protocol, icmpType byte) rule {
	return slices.Concat(protocol.match(), payloadIs(expr.PayloadBaseTransportHeader, icmpTypeOffset, []byte{icmpType}), accept)
}

func stateIn(states uint32) rule {
	none := make([]byte, 4)
	return rule{
		&expr.Ct{Key: expr.CtKeySTATE, Register: 1},
		&expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: 4, Mask: binary.NativeEndian.AppendUint32(nil, states), Xor: none},
		&expr.Cmp{Op: expr.CmpOpNeq, Register: 1, Data: none},
	}
}

func masqueradePods() error {
	var rules []rule
	for _, pods := range podNetworks {
		rules = append(rules, slices.Concat(leaves(pods), rule{&expr.Masq{}}))
	}
	return appendRules(&nftables.Chain{
		Table: &nftables.Table{Family: nftables.TableFamilyINet, Name: "pods"},
		Name:  "postrouting", Type: nftables.ChainTypeNAT, Hooknum: nftables.ChainHookPostrouting, Priority: nftables.ChainPriorityNATSource,
	}, rules...)
}

// leaves picks the packets from a network, whose length is whole bytes, to any address outside it.
func leaves(network netip.Prefix) rule {
	family, source := byte(unix.NFPROTO_IPV4), uint32(ipv4SourceOffset)
	if network.Addr().Is6() {
		family, source = unix.NFPROTO_IPV6, ipv6SourceOffset
	}
	address := network.Addr().AsSlice()
	leading, destination := address[:network.Bits()/8], source+uint32(len(address))
	return slices.Concat(
		metaIs(expr.MetaKeyNFPROTO, []byte{family}),
		payloadIs(expr.PayloadBaseNetworkHeader, source, leading),
		comparePayload(expr.CmpOpNeq, expr.PayloadBaseNetworkHeader, destination, leading),
	)
}

// appendRules adds rules to a chain, which it creates with its table if need be.
func appendRules(chain *nftables.Chain, rules ...rule) error {
	// The acknowledgements of a larger batch could overflow the socket's buffer.
	const batchSize = 64
	for batch := range slices.Chunk(rules, batchSize) {
		var conn nftables.Conn
		conn.AddTable(chain.Table)
		conn.AddChain(chain)
		for _, r := range batch {
			conn.AddRule(&nftables.Rule{Table: chain.Table, Chain: chain, Exprs: r})
		}
		if err := conn.Flush(); err != nil {
			return fmt.Errorf("nftables, chain %s of table %s: %w", chain.Name, chain.Table.Name, err)
		}
	}
	return nil
}
