package lab

import (
	"encoding/binary"
	"errors"
	"fmt"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// ErrNoBridgeNetfilter says that the machine has not loaded br_netfilter. The lab does not load it, since the
// machine's own bridges would feel that.
var ErrNoBridgeNetfilter = errors.New("the kernel has no br_netfilter")

// TrackConnections puts a stateful filter on this NIC's port, as OpenStack's security groups do: the port gets a
// bridge and a conntrack zone of its own, which drops what it calls invalid. A [Match] that names this host
// must then leave its other side empty.
func (n *NIC) TrackConnections() (*Filter, error) {
	s := n.config.Switch
	f := &Filter{lab: n.host.lab, switches: []*Switch{s}}
	err := f.lab.change(func() error {
		f.table = &nftables.Table{Family: nftables.TableFamilyINet, Name: fmt.Sprintf("filter%d", f.lab.nextSerial())}
		return s.net.do(func() error {
			return sequence(n.insertBridge, func() error { return dropInvalid(f.table, n.bridge, n.serial) })
		})
	})
	if err != nil {
		return nil, fmt.Errorf("add a stateful filter: %w", err)
	}
	return f, nil
}

// SetFilterSysctl sets a sysctl where the filters of all the switch's ports run, as on a hypervisor.
func (n *NIC) SetFilterSysctl(name, value string) error {
	return n.config.Switch.net.do(sysctls{name: value}.apply)
}

// The functions below run in the switch's namespace.

// insertBridge puts one between the port and the switch, whose frames pass the IP families' hooks.
func (n *NIC) insertBridge() error {
	if !hasBridgeNetfilter() {
		return ErrNoBridgeNetfilter
	}
	if n.bridge != bridgeName {
		return nil
	}
	serial := n.host.lab.nextSerial()
	own := &netlink.Bridge{LinkAttrs: linkAttrs(fmt.Sprintf("guard%d", serial)), MulticastSnooping: new(false)}
	uplink := newVeth(fmt.Sprintf("up%d", serial), fmt.Sprintf("down%d", serial), serial)
	uplink.MTU, n.bridge = n.config.MTU, own.Name
	return sequence(
		func() error { return netlink.LinkAdd(own) },
		func() error { return callNetfilter(own) },
		func() error { return netlink.LinkSetUp(own) },
		func() error { return netlink.LinkAdd(uplink) },
		func() error { return enslave(uplink.Name, own.Name) },
		func() error { return enslave(uplink.PeerName, bridgeName) },
		func() error { return awaitCarrier(uplink.Name) },
		func() error { return enslave(n.port(), own.Name) },
	)
}

func enslave(port, bridge string) error {
	return withLink(bridge, func(master netlink.Link) error {
		return withLink(port, func(link netlink.Link) error {
			return errors.Join(netlink.LinkSetMaster(link, master), netlink.LinkSetUp(link))
		})
	})
}

// callNetfilter sets two options for which the netlink package has no field.
func callNetfilter(bridge *netlink.Bridge) error {
	request := nl.NewNetlinkRequest(unix.RTM_NEWLINK, unix.NLM_F_ACK)
	header := nl.NewIfInfomsg(unix.AF_UNSPEC)
	header.Index = int32(bridge.Index)
	info := nl.NewRtAttr(unix.IFLA_LINKINFO, nil)
	info.AddRtAttr(nl.IFLA_INFO_KIND, nl.NonZeroTerminated(bridge.Type()))
	options := info.AddRtAttr(nl.IFLA_INFO_DATA, nil)
	options.AddRtAttr(nl.IFLA_BR_NF_CALL_IPTABLES, []byte{1})
	options.AddRtAttr(nl.IFLA_BR_NF_CALL_IP6TABLES, []byte{1})
	request.AddData(header)
	request.AddData(info)
	_, err := request.Execute(unix.NETLINK_ROUTE, 0)
	return err
}

func dropInvalid(table *nftables.Table, bridge string, zone uint16) error {
	chain := func(name string, hook *nftables.ChainHook, priority *nftables.ChainPriority) *nftables.Chain {
		return &nftables.Chain{Table: table, Name: name, Type: nftables.ChainTypeFilter, Hooknum: hook, Priority: priority}
	}
	crosses := portIs(expr.MetaKeyIIFNAME, bridge)
	setZone := rule{
		&expr.Immediate{Register: 1, Data: binary.NativeEndian.AppendUint16(nil, zone)},
		&expr.Ct{Key: expr.CtKeyZONE, Register: 1, SourceRegister: true},
	}
	return errors.Join(
		appendRules(chain("zone", nftables.ChainHookPrerouting, nftables.ChainPriorityRaw), slices.Concat(crosses, setZone)),
		appendRules(chain("filter", nftables.ChainHookForward, nftables.ChainPriorityFilter), slices.Concat(crosses, stateIn(expr.CtStateBitINVALID), drop)),
	)
}

func hasBridgeNetfilter() bool { return unix.Access("/proc/sys/net/bridge", unix.F_OK) == nil }
