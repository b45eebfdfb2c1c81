package lab

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

const podLink = "eth0"

// The host's end of every pod's veth has these addresses.
var (
	podGateway4 = netip.MustParsePrefix("169.254.77.1/32")
	podGateway6 = netip.MustParsePrefix("fe80::1/64")
)

// Pod is a network namespace and a child cgroup inside a host, whose files it shares.
// It lasts until the host loses power.
type Pod struct{ Node }

// AddPod adds a pod, mounted at /run/netns/NAME. With addresses from [Host.PodAddrs] it is on the
// host's bridge. With others it is routed through the host, which starts to forward.
//
// A node masquerades what its pods in 10.244.0.0/16 and fd44::/32 send to other addresses. For all
// else, other hosts need a route to addrs through this one, from [Host.SetRoute].
func (h *Host) AddPod(name string, addrs ...netip.Addr) (*Pod, error) {
	pod := &Pod{Node{name: name}}
	err := h.change(fmt.Sprintf("add pod %q to", name), func() error {
		if err := checkName(name); err != nil {
			return err
		}
		host, err := h.instance()
		if err != nil {
			return err
		}
		i := &instance{mount: host.mount, uts: host.uts, cgroup: host.cgroup.child("pod-" + name)}
		if err := i.cgroup.create(); err != nil {
			return err
		}
		// From here on the host's power-off clears up, whatever fails.
		i.net, err = newNetNamespace(initStack)
		pod.running.Store(i)
		h.pods = append(h.pods, pod)
		if err != nil {
			return err
		}
		return pod.connect(h, i.net, addrs)
	})
	if err != nil {
		return nil, err
	}
	return pod, nil
}

func (p *Pod) connect(h *Host, net namespace, addrs []netip.Addr) error {
	serial := h.lab.nextSerial()
	veth := newVeth(fmt.Sprintf("pod%d", serial), podLink, serial)
	veth.PeerNamespace = netlink.NsFd(net.file.Fd())
	plugIn := func() error { return routeToPod(veth, addrs) }
	var own []podAddress
	for _, addr := range addrs {
		address, bridged := h.podAddress(addr)
		own = append(own, address)
		if bridged {
			plugIn = func() error { return bridgeToPod(veth) }
		}
	}
	return sequence(
		func() error { return p.Do(p.publish) },
		func() error { return h.Do(plugIn) },
		func() error { return p.Do(func() error { return routeFromPod(own) }) },
		func() error { return h.Do(func() error { return awaitIPv6(veth.Name) }) },
	)
}

// A podAddress is one of a pod's addresses, and its gateway in that family.
type podAddress struct {
	prefix  netip.Prefix
	gateway netip.Addr
}

func (h *Host) podAddress(addr netip.Addr) (_ podAddress, bridged bool) {
	for _, bridge := range h.bridgeAddrs {
		if bridge.Contains(addr) {
			return podAddress{netip.PrefixFrom(addr, bridge.Bits()), bridge.Addr()}, true
		}
	}
	if addr.Is6() {
		return podAddress{only(addr), podGateway6.Addr()}, false
	}
	return podAddress{only(addr), podGateway4.Addr()}, false
}

func bridgeToPod(veth *netlink.Veth) error {
	return withLink(podBridge, func(bridge netlink.Link) error {
		veth.MasterIndex = bridge.Attrs().Index
		return sequence(
			func() error { return netlink.LinkAdd(veth) },
			func() error { return netlink.LinkSetHairpin(veth, true) },
			func() error { return netlink.LinkSetUp(veth) },
		)
	})
}

// publish mounts the calling thread's network namespace where container runtimes do.
func (p *Pod) publish() error {
	path := filepath.Join("/run/netns", p.name)
	if err := replaceFile(path, nil, 0o444); err != nil {
		return err
	}
	return os.NewSyscallError("mount", unix.Mount("/proc/thread-self/ns/net", path, "", unix.MS_BIND, ""))
}

func routeToPod(veth *netlink.Veth, addrs []netip.Addr) error {
	err := sequence(
		forwardingSysctls().apply,
		func() error { return netlink.LinkAdd(veth) },
		func() error { return bringUp(veth.Name, nil) },
		func() error {
			// Link scope keeps the host from choosing it as a source, or taking it for its own address.
			return netlink.AddrAdd(veth, &netlink.Addr{IPNet: ipNet(podGateway4), Scope: unix.RT_SCOPE_LINK})
		},
		func() error { return bringUp(veth.Name, []netip.Prefix{podGateway6}) },
	)
	if err != nil {
		return fmt.Errorf("create the pod's veth: %w", err)
	}
	for _, addr := range addrs {
		if err := netlink.RouteAdd(&netlink.Route{LinkIndex: veth.Index, Dst: ipNet(only(addr))}); err != nil {
			return fmt.Errorf("route to %s: %w", addr, err)
		}
	}
	return nil
}

func routeFromPod(addresses []podAddress) error {
	for _, address := range addresses {
		if err := bringUp(podLink, []netip.Prefix{address.prefix}); err != nil {
			return err
		}
		err := withLink(podLink, func(link netlink.Link) error {
			return netlink.RouteReplace(&netlink.Route{
				LinkIndex: link.Attrs().Index,
				Dst:       ipNet(everywhere(address.gateway)),
				Gw:        address.gateway.AsSlice(),
				Flags:     unix.RTNH_F_ONLINK,
			})
		})
		if err != nil {
			return err
		}
	}
	return sequence(
		func() error { return bringUp(podLink, nil) },
		func() error { return awaitIPv6(podLink) },
	)
}

func (p *Pod) halt() error {
	i := p.running.Swap(nil)
	return errors.Join(i.destroy(), i.net.close())
}
