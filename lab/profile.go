package lab

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"net/netip"

	"github.com/vishvananda/netlink"
)

// Profile says what a host has at every boot besides its NICs and routes.
type Profile int

// The profiles. With none, [Lab.AddHost] makes a bare host, and a fleet makes its own kind of node.
const (
	// BareHost has the kernel's defaults: it does not forward, and has no netfilter rule.
	BareHost Profile = iota + 1
	// KubernetesNode is what a distribution, a CNI, kube-proxy and a careful administrator leave
	// behind, in both families. It forwards, filters by loose reverse path and tracks connections.
	// Its pods are on the bridge cni0, pass br_netfilter if the kernel has that loaded, and are
	// masqueraded. It drops what conntrack calls invalid in input, forward and output, and all
	// input that is not for a port opened by [Host.OpenPorts].
	KubernetesNode
	// NodeWithoutFirewall is a KubernetesNode that drops nothing, for a test that brings its own firewall.
	NodeWithoutFirewall
)

func (p Profile) runsPods() bool { return p == KubernetesNode || p == NodeWithoutFirewall }

const podBridge = "cni0"

// podNetworks hold the pods of all nodes. What a pod sends to any other address is masqueraded.
var podNetworks = []netip.Prefix{netip.MustParsePrefix("10.244.0.0/16"), netip.MustParsePrefix("fd44::/32")}

// podSubnets returns the addresses of the bridge of a lab's nth node. The subnets of number 0 are on no bridge.
func podSubnets(n int) ([]netip.Prefix, error) {
	if n > 255 {
		return nil, fmt.Errorf("%s has no subnet left for its pods: make it a bare host", podNetworks[0])
	}
	return []netip.Prefix{
		netip.MustParsePrefix(fmt.Sprintf("10.244.%d.1/24", n)),
		netip.MustParsePrefix(fmt.Sprintf("fd44:0:0:%d::1/64", n)),
	}, nil
}

// PodAddrs returns the IPv4 and the IPv6 address for the pod of that index on the host's bridge,
// to pass to [Host.AddPod]. A bare host has none.
func (h *Host) PodAddrs(index uint8) (addrs []netip.Addr) {
	for _, bridge := range h.bridgeAddrs {
		addr := bridge.Addr().Next()
		for range index {
			addr = addr.Next()
		}
		addrs = append(addrs, addr)
	}
	return addrs
}

// applyProfile runs in the host's namespace, once it has its NICs.
func (h *Host) applyProfile() error {
	if !h.config.Profile.runsPods() {
		return nil
	}
	err := sequence(h.createPodBridge, masqueradePods, nodeSysctls().apply, func() error { return setBridgeNetfilter("1") })
	if err != nil || h.config.Profile == NodeWithoutFirewall {
		return err
	}
	return installFirewall(h.openPorts)
}

func (h *Host) createPodBridge() error {
	bridge := &netlink.Bridge{LinkAttrs: linkAttrs(podBridge)}
	// Without a MAC of its own a bridge borrows a port's, and changes it as pods come.
	bridge.HardwareAddr = serialMAC(h.lab.nextSerial())
	if err := netlink.LinkAdd(bridge); err != nil {
		return fmt.Errorf("create the pods' bridge: %w", err)
	}
	return bringUp(podBridge, h.bridgeAddrs)
}

func nodeSysctls() sysctls {
	s := sysctls{
		// These are the defaults of systemd, as Ubuntu applies them.
		"net.ipv4.conf.all.rp_filter":           "2",
		"net.ipv4.conf.default.rp_filter":       "2",
		"net.ipv4.conf.all.promote_secondaries": "1",
		// kube-proxy sets these.
		"net.ipv4.conf.all.route_localnet":                   "1",
		"net.netfilter.nf_conntrack_tcp_timeout_established": "86400",
		"net.netfilter.nf_conntrack_tcp_timeout_close_wait":  "3600",
	}
	maps.Copy(s, forwardingSysctls())
	return s
}

// setBridgeNetfilter says whether bridged frames pass the IP families' hooks. It does nothing
// without br_netfilter, and does not load that, since the machine's own bridges would feel it.
func setBridgeNetfilter(value string) error {
	err := sysctls{
		"net.bridge.bridge-nf-call-iptables":  value,
		"net.bridge.bridge-nf-call-ip6tables": value,
		"net.bridge.bridge-nf-call-arptables": value,
	}.apply()
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}
