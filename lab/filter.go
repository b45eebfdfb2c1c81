package lab

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/google/nftables"
)

// Protocol is a kind of frame that a [Match] can pick.
type Protocol int

// The protocols. TCP and UDP cover both IP versions.
const (
	AnyProtocol Protocol = iota
	ARP
	TCP
	UDP
	ICMP
	ICMPv6
)

// Match picks frames on the lab's switches. Zero fields match everything.
type Match struct {
	// From and To are the hosts by whose ports a frame enters and leaves a
	// switch, whatever addresses it carries.
	From, To []*Host
	Protocol Protocol
	// Port is a source or destination port. It needs TCP or UDP.
	Port uint16
	// ICMPTypes needs ICMP or ICMPv6.
	ICMPTypes []uint8
	// Flooded picks only broadcast and multicast frames.
	Flooded bool
	// Percent, unless 0, picks that share of the frames at random.
	Percent uint8
	// Bits, if it has a mask, tests one byte of the IP header.
	Bits HeaderBits
}

// HeaderBits picks frames in which the masked bits of one byte have a value.
type HeaderBits struct{ Offset, Mask, Value uint8 }

// Filter drops frames until it is removed, also across power cuts. No host loses carrier.
type Filter struct {
	lab      *Lab
	table    *nftables.Table
	switches []*Switch
}

// Drop drops the frames that any of matches picks.
// A Match with only From and To is a one-way partition.
func (l *Lab) Drop(matches ...Match) (*Filter, error) {
	return l.addFilter(nftables.ChainHookForward, func() (map[*Switch][]rule, error) {
		rules := map[*Switch][]rule{}
		for _, match := range matches {
			if err := match.check(); err != nil {
				return nil, err
			}
			for _, s := range l.switches {
				rules[s] = append(rules[s], match.rules(s)...)
			}
		}
		return rules, nil
	})
}

// Isolate cuts hosts off from all others, as a VM's migration does.
func (l *Lab) Isolate(hosts ...*Host) (*Filter, error) {
	if len(hosts) == 0 {
		return nil, errors.New("isolate: no host given")
	}
	return l.Drop(Match{From: hosts}, Match{To: hosts})
}

// Partition drops all frames between two groups. Hosts in neither still reach both.
func (l *Lab) Partition(a, b []*Host) (*Filter, error) {
	if len(a) == 0 || len(b) == 0 {
		return nil, errors.New("partition: each side needs a host")
	}
	return l.Drop(Match{From: a, To: b}, Match{From: b, To: a})
}

// RestrictSources is port security: the switch takes IP and ARP from this NIC
// only if the source is one of its own addresses, one of allowed, IPv6
// link-local or unspecified.
func (n *NIC) RestrictSources(allowed ...netip.Addr) (*Filter, error) {
	return n.host.lab.addFilter(nftables.ChainHookPrerouting, func() (map[*Switch][]rule, error) {
		sources := []netip.Prefix{only(netip.IPv4Unspecified()), only(netip.IPv6Unspecified()), netip.MustParsePrefix("fe80::/64")}
		for _, own := range n.config.Addrs {
			sources = append(sources, only(own.Addr()))
		}
		for _, addr := range allowed {
			if !addr.IsValid() {
				return nil, errors.New("an allowed address is unset")
			}
			sources = append(sources, only(addr))
		}
		return map[*Switch][]rule{n.config.Switch: sourceRules(n.port(), sources)}, nil
	})
}

func (m Match) check() error {
	if m.Port != 0 && m.Protocol != TCP && m.Protocol != UDP {
		return errors.New("a port needs the protocol TCP or UDP")
	}
	if len(m.ICMPTypes) > 0 && m.Protocol != ICMP && m.Protocol != ICMPv6 {
		return errors.New("an ICMP type needs the protocol ICMP or ICMPv6")
	}
	if m.Percent > 100 {
		return fmt.Errorf("%d is no percentage", m.Percent)
	}
	return nil
}

func (l *Lab) addFilter(hook *nftables.ChainHook, plan func() (map[*Switch][]rule, error)) (*Filter, error) {
	f := &Filter{lab: l}
	err := l.change(func() error {
		rules, err := plan()
		if err != nil {
			return err
		}
		f.table = &nftables.Table{Family: nftables.TableFamilyBridge, Name: fmt.Sprintf("filter%d", l.nextSerial())}
		for s, rules := range rules {
			if len(rules) == 0 {
				continue
			}
			if err := f.install(s, hook, rules); err != nil {
				return errors.Join(err, f.uninstall())
			}
		}
		if len(f.switches) == 0 {
			return errors.New("it would drop nothing: the hosts share no switch")
		}
		return nil
	})
	if err != nil {
		return nil, fmt.Errorf("add a filter: %w", err)
	}
	return f, nil
}

func (f *Filter) install(s *Switch, hook *nftables.ChainHook, rules []rule) error {
	chain := &nftables.Chain{
		Table: f.table, Name: "filter", Type: nftables.ChainTypeFilter,
		Hooknum: hook, Priority: nftables.ChainPriorityFilter,
	}
	if err := s.net.do(func() error { return appendRules(chain, rules...) }); err != nil {
		return err
	}
	if !slices.Contains(f.switches, s) {
		f.switches = append(f.switches, s)
	}
	return nil
}

// Remove lets the frames pass again. Other filters stay, and a second call does nothing.
func (f *Filter) Remove() error {
	if err := f.lab.change(f.uninstall); err != nil {
		return fmt.Errorf("remove a filter: %w", err)
	}
	return nil
}

func (f *Filter) uninstall() error {
	var errs []error
	for _, s := range f.switches {
		errs = append(errs, s.commit(func(conn *nftables.Conn) { conn.DelTable(f.table) }))
	}
	f.switches = nil
	return errors.Join(errs...)
}

// commit applies a batch of nftables changes to the switch atomically.
func (s *Switch) commit(batch func(*nftables.Conn)) error {
	return s.net.do(func() error {
		var conn nftables.Conn
		batch(&conn)
		if err := conn.Flush(); err != nil {
			return fmt.Errorf("nftables, bridge family: %w", err)
		}
		return nil
	})
}
