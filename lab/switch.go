package lab

import (
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink"
)

const bridgeName = "bridge"

// Switch is a learning bridge in a network namespace of its own. It floods all
// multicast, runs no spanning tree and sends nothing itself.
type Switch struct {
	lab *Lab
	net namespace
}

// AddSwitch adds a switch with nothing plugged in.
func (l *Lab) AddSwitch() (*Switch, error) {
	s := &Switch{lab: l}
	err := l.change(func() (err error) {
		if s.net, err = newNetNamespace(createBridge); err == nil {
			l.switches = append(l.switches, s)
		}
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("add a switch: %w", err)
	}
	return s, nil
}

func createBridge() error {
	if err := (sysctls{"net.ipv6.conf.default.disable_ipv6": "1"}).apply(); err != nil {
		return err
	}
	// Where br_netfilter is loaded, it would validate and trim the IP packets that pass.
	if err := setBridgeNetfilter("0"); err != nil {
		return err
	}
	bridge := &netlink.Bridge{LinkAttrs: linkAttrs(bridgeName), MulticastSnooping: new(false)}
	if err := netlink.LinkAdd(bridge); err != nil {
		return fmt.Errorf("create a bridge: %w", err)
	}
	return netlink.LinkSetUp(bridge)
}

// NIC describes a plain NIC on s, with addresses such as "10.0.0.11/24".
// It is meant for literals, and panics on a malformed one.
func (s *Switch) NIC(addrs ...string) NICConfig {
	config := NICConfig{Switch: s}
	for _, addr := range addrs {
		config.Addrs = append(config.Addrs, netip.MustParsePrefix(addr))
	}
	return config
}

// AddHost adds a host whose one NIC is s.NIC(addrs...).
func (s *Switch) AddHost(name string, addrs ...string) (*Host, error) {
	return s.lab.AddHost(HostConfig{Name: name, NICs: []NICConfig{s.NIC(addrs...)}})
}
