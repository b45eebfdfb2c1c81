package fleet

import (
	"errors"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/lab"
	"github.com/xdplb/xdplb/loader/table"
)

// The agents' ports, as docs/netfilter.md gives them. They are not taken from the agent's code,
// so that a test fails when that needs another.
const (
	gossipPort = 7460
	echoPort   = 7461
)

func (n *Node) openAgentPorts() error {
	if err := n.OpenPorts(lab.TCP, gossipPort); err != nil {
		return err
	}
	return n.OpenPorts(lab.UDP, gossipPort, echoPort)
}

// openServicePorts opens what docs/netfilter.md asks for a config. A bad one, which tests write on purpose, asks for nothing.
func (n *Node) openServicePorts(text string) error {
	var tcp, udp []uint16
	if settings, err := (config.Source{}).Parse([]byte(text)); err == nil {
		for _, vip := range settings.VIPs {
			for _, service := range vip.Services {
				if service.Protocol == table.UDP {
					udp = append(udp, service.Port, service.TargetPort)
				} else {
					tcp = append(tcp, service.Port, service.TargetPort)
				}
				tcp = append(tcp, service.Check.Port)
			}
		}
	}
	return errors.Join(n.OpenPorts(lab.TCP, tcp...), n.OpenPorts(lab.UDP, udp...))
}

// gatewaysFor returns the gateway's addresses that are on the host's subnets.
func (c *Cluster) gatewaysFor(host lab.HostConfig) (gateways []netip.Addr) {
	var subnets []netip.Prefix
	for _, nic := range host.NICs {
		if nic.Switch == c.Switch {
			subnets = append(subnets, nic.Addrs...)
		}
	}
	for _, gateway := range c.Gateway.NIC(0).Addrs() {
		if slices.ContainsFunc(subnets, func(subnet netip.Prefix) bool { return subnet.Contains(gateway.Addr()) }) {
			gateways = append(gateways, gateway.Addr())
		}
	}
	return gateways
}

func addGateway(l *lab.Lab, lan *lab.Switch) (*lab.Host, error) {
	nic := lan.NIC("10.0.0.254/24", "fd00::254/64")
	gateway, err := l.AddHost(lab.HostConfig{Name: "gateway", NICs: []lab.NICConfig{nic}, Router: true})
	if err != nil {
		return nil, err
	}
	return gateway, gateway.Do(func() error {
		for _, unspecified := range []netip.Addr{netip.IPv4Unspecified(), netip.IPv6Unspecified()} {
			everywhere := &net.IPNet{IP: unspecified.AsSlice(), Mask: net.CIDRMask(0, unspecified.BitLen())}
			if err := netlink.RouteAdd(&netlink.Route{Dst: everywhere, Type: unix.RTN_BLACKHOLE}); err != nil {
				return err
			}
		}
		return nil
	})
}
