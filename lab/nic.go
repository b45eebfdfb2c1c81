package lab

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
)

const (
	defaultMTU = 1500
	minIPv6MTU = 1280
)

// NICConfig describes a network interface and the switch that its cable leads to.
type NICConfig struct {
	Switch *Switch
	// Addrs are usable at once: there is no duplicate address detection.
	Addrs []netip.Prefix
	// MAC defaults to one that is unique in the lab.
	MAC net.HardwareAddr
	// MTU defaults to 1500.
	MTU int
	// Macvlan makes the NIC filter multicast as hardware does, which a veth does not.
	// It has no native XDP.
	Macvlan bool
	// DefaultOffloads leaves the kernel's offloads on. Native XDP then can neither
	// transmit on this NIC nor forward what it sends, whose checksums are unfinished.
	DefaultOffloads bool
}

// NIC is a host's interface, together with its cable and its port on the switch.
type NIC struct {
	host   *Host
	name   string
	serial uint16

	// Guarded by the lab's mutex.
	config  NICConfig
	created bool
	pulled  bool
	// bridge is the one that its port is on: the switch, or a filter before that.
	bridge string
}

func newNIC(h *Host, index int, config NICConfig) (*NIC, error) {
	n := &NIC{host: h, name: fmt.Sprintf("eth%d", index), serial: h.lab.nextSerial(), config: config, bridge: bridgeName}
	if config.Switch == nil || config.Switch.lab != h.lab {
		return nil, fmt.Errorf("%s needs a switch of this lab", n.name)
	}
	n.config.MTU = cmp.Or(config.MTU, defaultMTU)
	if config.MAC == nil {
		n.config.MAC = serialMAC(n.serial)
	}
	return n, nil
}

func serialMAC(serial uint16) net.HardwareAddr {
	return net.HardwareAddr{0x02, 0, 0, 0, byte(serial >> 8), byte(serial)}
}

// Name returns the interface's name on its host.
func (n *NIC) Name() string { return n.name }

// MAC returns the MAC that the interface boots with.
func (n *NIC) MAC() net.HardwareAddr { return slices.Clone(n.config.MAC) }

// Addrs returns the addresses that the interface boots with.
func (n *NIC) Addrs() []netip.Prefix { return slices.Clone(n.config.Addrs) }

// Pull pulls the cable: the host loses carrier. It stays out across power cuts.
func (n *NIC) Pull() error {
	return n.host.change("pull the cable of", func() error {
		n.pulled = true
		return n.silence()
	})
}

// Plug puts the cable back. The link carries traffic on return.
func (n *NIC) Plug() error {
	return n.host.change("plug in", func() error {
		n.pulled = false
		if !n.created {
			return nil
		}
		return n.raisePort()
	})
}

// SetMTU changes the MTU of the interface and of its port, for this boot and later ones.
func (n *NIC) SetMTU(mtu int) error {
	return n.host.change("set an MTU on", func() error {
		set := func(link netlink.Link) error { return netlink.LinkSetMTU(link, mtu) }
		err := sequence(
			func() error { return n.onSwitch(n.port(), set) },
			func() error {
				if !n.config.Macvlan {
					return nil
				}
				return n.onSwitch(n.lower(), set)
			},
			func() error { return n.host.Do(func() error { return withLink(n.name, set) }) },
		)
		if err == nil {
			n.config.MTU = mtu
		}
		return err
	})
}

// port names the switch's end of the cable. Filters rely on it being the same on every boot.
func (n *NIC) port() string { return fmt.Sprintf("port%d", n.serial) }

// lower names the device under a macvlan, which stays out of the host's sight.
func (n *NIC) lower() string { return fmt.Sprintf("lower%d", n.serial) }

func (n *NIC) onSwitch(name string, fn func(netlink.Link) error) error {
	return n.config.Switch.net.do(func() error { return withLink(name, fn) })
}

func (n *NIC) create(host namespace) error {
	err := sequence(
		func() error { return n.config.Switch.net.do(func() error { return n.createCable(host) }) },
		func() error { return host.do(n.configure) },
	)
	if err != nil || n.pulled {
		return err
	}
	if err := n.raisePort(); err != nil || n.config.MTU < minIPv6MTU {
		return err
	}
	return host.do(func() error { return awaitIPv6(n.name) })
}

// createCable runs in the switch's namespace.
func (n *NIC) createCable(host namespace) error {
	bridge, err := netlink.LinkByName(n.bridge)
	if err != nil {
		return err
	}
	veth := newVeth(n.port(), n.lower(), n.serial)
	veth.MTU, veth.MasterIndex = n.config.MTU, bridge.Attrs().Index
	if !n.config.Macvlan {
		veth.PeerName, veth.PeerHardwareAddr, veth.PeerNamespace = n.name, n.config.MAC, netlink.NsFd(host.file.Fd())
	}
	if err := netlink.LinkAdd(veth); err != nil {
		return fmt.Errorf("create a veth: %w", err)
	}
	n.created = true

	if !n.config.DefaultOffloads {
		// XDP_TX is dropped unless the peer polls, which GRO makes it do.
		if err := setFeatures(n.port(), map[string]bool{featureTXChecksum: false, featureReceiveOffload: true}); err != nil {
			return err
		}
	}
	if !n.config.Macvlan {
		return nil
	}
	return withLink(n.lower(), func(lower netlink.Link) error { return n.createMacvlan(lower, host) })
}

func (n *NIC) createMacvlan(lower netlink.Link, host namespace) error {
	if !n.config.DefaultOffloads {
		if err := setFeatures(n.lower(), map[string]bool{featureTXChecksum: false}); err != nil {
			return err
		}
	}
	attrs := linkAttrs(n.name)
	attrs.ParentIndex, attrs.HardwareAddr, attrs.Namespace = lower.Attrs().Index, n.config.MAC, netlink.NsFd(host.file.Fd())
	if err := netlink.LinkAdd(&netlink.Macvlan{LinkAttrs: attrs, Mode: netlink.MACVLAN_MODE_BRIDGE}); err != nil {
		return fmt.Errorf("create a macvlan: %w", err)
	}
	return netlink.LinkSetUp(lower)
}

// configure runs in the host's namespace.
func (n *NIC) configure() error {
	if !n.config.DefaultOffloads && !n.config.Macvlan {
		if err := setFeatures(n.name, map[string]bool{featureTXChecksum: false}); err != nil {
			return err
		}
	}
	return bringUp(n.name, n.config.Addrs)
}

func (n *NIC) raisePort() error {
	return sequence(
		func() error { return n.onSwitch(n.port(), netlink.LinkSetUp) },
		func() error { return n.config.Switch.net.do(func() error { return awaitCarrier(n.port()) }) },
		func() error { return n.host.Do(func() error { return awaitCarrier(n.name) }) },
	)
}

func (n *NIC) silence() error { return n.onPortIfAny(netlink.LinkSetDown) }

func (n *NIC) remove() error {
	err := n.onPortIfAny(netlink.LinkDel)
	n.created = false
	return err
}

// onPortIfAny allows for a host that is off, or whose interface a test has deleted.
func (n *NIC) onPortIfAny(fn func(netlink.Link) error) error {
	err := n.onSwitch(n.port(), fn)
	if _, gone := errors.AsType[netlink.LinkNotFoundError](err); gone {
		return nil
	}
	return err
}
