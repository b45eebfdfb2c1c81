//go:build kernels

// These tests need drivers that not every kernel has, and run only in the guests of `make test-kernels`.

package e2e

import (
	"bytes"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/features"
	"github.com/cloudflare/ipvs"
	"github.com/cloudflare/ipvs/netmask"
	"github.com/vishvananda/netlink"

	"github.com/xdplb/xdplb/control/admin"
	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/internal/nic"
	"github.com/xdplb/xdplb/lab"
	"github.com/xdplb/xdplb/lab/fleet"
	"github.com/xdplb/xdplb/lab/labtest"
	"github.com/xdplb/xdplb/lab/vm"
	"github.com/xdplb/xdplb/lab/workload"
	"github.com/xdplb/xdplb/loader"
)

// takenCables has those that some test has used.
var takenCables = map[int]bool{}

// takeCable returns the ends of an unused cable whose near NIC has that driver.
func (d deployment) takeCable(driver string) (near, far netlink.Link) {
	d.t.Helper()
	devices := labtest.Must(netlink.LinkList())(d.t)
	withMAC := func(mac net.HardwareAddr) netlink.Link {
		if i := slices.IndexFunc(devices, func(l netlink.Link) bool { return bytes.Equal(l.Attrs().HardwareAddr, mac) }); i >= 0 {
			return devices[i]
		}
		return nil
	}
	for cable := range len(takenCables) + len(devices) {
		nearMAC, farMAC := vm.CableEnds(cable)
		near, far = withMAC(nearMAC), withMAC(farMAC)
		if near != nil && !takenCables[cable] && labtest.Must(nic.ReadPort(near.Attrs().Name))(d.t).Driver.Name == driver {
			takenCables[cable] = true
			return near, far
		}
	}
	d.t.Fatalf("there is no unused %s NIC: run this test by `make test-kernels`, with enough cables", driver)
	return nil, nil
}

// plug gives the node a NIC with that driver, which is down. The cable leads to the switch through the
// returned host, whose end of it is called "far".
func (d deployment) plug(node *fleet.Node, driver, name string) (panel *lab.Host) {
	d.t.Helper()
	near, far := d.takeCable(driver)
	panel = labtest.Must(d.Switch.AddHost(node.Name() + "-" + name))(d.t)
	d.handOver(near, node.Host, name)
	d.handOver(far, panel, "far")

	bridge := &netlink.Bridge{LinkAttrs: linkNamed("br0"), MulticastSnooping: new(false)}
	labtest.Check(d.t, panel.Do(func() error { return errors.Join(netlink.LinkAdd(bridge), netlink.LinkSetUp(bridge)) }))
	d.onLink(panel, "eth0", enslaveTo(bridge))
	d.onLink(panel, "far", enslaveTo(bridge), netlink.LinkSetUp)
	return panel
}

// handOver moves one of the guest's NICs into a host.
func (d deployment) handOver(device netlink.Link, host *lab.Host, name string) {
	d.t.Helper()
	var network *os.File
	labtest.Check(d.t, host.Do(func() (err error) {
		network, err = os.Open("/proc/thread-self/ns/net")
		return err
	}))
	defer network.Close()
	// It travels under a name that is free on both sides: earlier tests' NICs come back with the names that they were given.
	interim := fmt.Sprint("moving", device.Attrs().Index)
	labtest.Check(d.t, errors.Join(netlink.LinkSetName(device, interim), netlink.LinkSetNsFd(device, int(network.Fd()))))
	d.onLink(host, interim, renameTo(name))
}

// moveTo replaces the node's eth0 with a NIC called ens3.
func (d deployment) moveTo(node *fleet.Node, driver string) (panel *lab.Host) {
	d.t.Helper()
	panel = d.plug(node, driver, "ens3")
	d.onLink(node.Host, "eth0", netlink.LinkDel)
	d.onLink(node.Host, "ens3", addAddress(node.NIC(0).Addrs()[0]), netlink.LinkSetUp)
	return panel
}

const confirmed = "other members hear what it transmits"

func TestVirtioServesThroughARestartAndAJumboMTU(t *testing.T) {
	const jumbo = 9000
	d := newDeployment(t, autoConfig)
	holder := d.addPair(func(host *lab.HostConfig) { host.NICs[0].MTU = jumbo })
	other := d.Nodes[1]
	panel := d.moveTo(holder, "virtio_net")
	d.launch(d.Nodes...)

	const linux63 = 6<<16 | 3<<8
	mode, reason := loader.TC, "drops jumbo frames under native XDP on this kernel"
	if labtest.Must(features.LinuxVersionCode())(t) >= linux63 {
		mode, reason = loader.Native, "the driver virtio_net only pauses its queues for native XDP; "+confirmed
	}
	d.awaitAttached(holder, "ens3", mode, reason)
	if mode == loader.Native {
		program := d.xdpProgramOf(holder, "ens3")
		d.restartAgent(holder)
		d.awaitAttached(holder, "ens3", mode, "the driver virtio_net")
		if now := d.xdpProgramOf(holder, "ens3"); now != program {
			t.Errorf("a restart swapped XDP program %d for %d", program, now)
		}
	}
	d.expectBalancedBy(holder)

	enlarge := func(device netlink.Link) error { return netlink.LinkSetMTU(device, jumbo) }
	labtest.Check(t, errors.Join(panel.NIC(0).SetMTU(jumbo), d.Client.NIC(0).SetMTU(jumbo)))
	d.onLink(panel, "far", enlarge)
	d.onLink(holder.Host, "ens3", enlarge)
	d.awaitAttached(holder, "ens3", mode, reason)
	for _, node := range d.Nodes {
		labtest.Check(t, node.Configure(autoConfig+"    services: [{name: kube-apiserver, port: 6443, check: {type: tcp}}, "+sinkService+"]\n"))
	}
	d.expectFullFramesForwarded(d.Client, holder, other, jumbo, 256<<10)

	// A drained holder hands the VIP over, and its connections then reach it as tries.
	conns := d.dialEach()
	d.succeed(holder, "drain")
	d.awaitHolder(fleet.VIP, other, holder)
	d.expectAlive(conns)
}

func TestAutoStepsAsideForCalicoAndForATakenHook(t *testing.T) {
	d := newDeployment(t, autoConfig)
	holder := d.addPair()
	other := d.Nodes[1]
	d.plug(holder, "virtio_net", "ens3")
	d.addBond(holder, "ens3")
	d.onLink(holder.Host, "eth0", netlink.LinkDel)
	d.moveTo(other, "virtio_net")
	foreign := d.newBystander(ebpf.XDP, xdpPass)
	d.onLink(other.Host, "ens3", func(device netlink.Link) error { return netlink.LinkSetXdpFd(device, foreign.FD()) })
	d.launch(d.Nodes...)

	d.awaitAttached(other, "ens3", loader.TC, "another XDP program is attached there")
	d.awaitAttached(holder, "bond0", loader.Native, "the port driver virtio_net")
	d.expectBalancedBy(holder)

	conns := d.dialEach()
	d.startFelix(holder)
	for deadline := time.Now().Add(30 * time.Second); d.xdpProgramOf(holder, "bond0") != 0; time.Sleep(10 * time.Millisecond) {
		if attempt := workload.Request(d.Client, workload.RequestConfig{Target: fleet.API}); !attempt.Clean() {
			t.Fatalf("while Calico arrived: %v", attempt)
		}
		if time.Now().After(deadline) {
			t.Fatal("the XDP program stays")
		}
	}
	d.awaitAttached(holder, "bond0", loader.TC, "Calico keeps trying to remove")
	d.expectAlive(conns)
	d.expectBalancedBy(holder)
}

func TestVmxnet3IsServedInTCAndItsLROIsSeen(t *testing.T) {
	const remark = "the driver vmxnet3 resets the NIC when native XDP comes or goes"
	d := newDeployment(t, autoConfig)
	holder := d.addPair(func(host *lab.HostConfig) { host.Profile = lab.BareHost })
	d.moveTo(holder, "vmxnet3")
	expectMentions(t, d.runToEnd(holder, lab.Cmd(binary, "doctor")).Stdout, "`attach: auto` takes tc mode: "+remark)
	d.launch(d.Nodes...)
	d.awaitAttached(holder, "ens3", loader.TC, remark)
	d.expectBalancedBy(holder)

	// The warning about LRO says that forwarding turns it off.
	for forwarding, want := range []bool{true, false} {
		labtest.Check(t, holder.SetSysctl("net.ipv4.ip_forward", strconv.Itoa(forwarding)))
		d.onLink(holder.Host, "ens3", func(netlink.Link) error {
			port, err := nic.ReadPort("ens3")
			if err == nil && port.LRO != want {
				err = fmt.Errorf("with ip_forward=%d, the port is %+v", forwarding, port)
			}
			return err
		})
	}
}

// addBond makes an active-backup bond of the node's interfaces.
func (d deployment) addBond(node *fleet.Node, ports ...string) {
	d.t.Helper()
	bond := netlink.NewLinkBond(linkNamed("bond0"))
	bond.Mode, bond.Miimon = netlink.BOND_MODE_ACTIVE_BACKUP, 10
	d.addLink(node.Host, bond)
	for _, port := range ports {
		d.onLink(node.Host, port, netlink.LinkSetDown, enslaveTo(bond))
	}
}

func (d deployment) awaitActivePort(node *fleet.Node, port string) {
	d.t.Helper()
	labtest.Eventually(d.t, func() error {
		active, err := node.ReadFile("/sys/class/net/bond0/bonding/active_slave")
		if err == nil && string(active) != port+"\n" {
			err = fmt.Errorf("the active port of %s is %q, want %s", node.Name(), active, port)
		}
		return err
	})
}

// A bond of veths stands for any NIC on which `auto` would not start native XDP, but an earlier agent has.
func TestBondStaysInNativeXDPUnlessItIsMuteAndFailsOver(t *testing.T) {
	d := newDeployment(t, fleet.Config(config.AttachNative))
	// With the default offloads a veth takes native XDP, and loses all that it transmits.
	native := d.addPair(func(host *lab.HostConfig) {
		host.NICs = append(host.NICs, d.Switch.NIC())
		for i := range host.NICs {
			host.NICs[i].DefaultOffloads = len(d.Nodes) == 1
		}
	})
	mute := d.Nodes[1]
	for _, node := range d.Nodes {
		d.addBond(node, "eth0", "eth1")
		labtest.Check(t, node.Start())
		d.awaitAttached(node, "bond0", loader.Native, "the config asks for it")
		labtest.Check(t, errors.Join(node.StopAgent(t.Context()), node.Configure(autoConfig)))
	}
	labtest.Check(t, errors.Join(native.StartAgent(), mute.StartAgent()))

	d.awaitAttached(mute, "bond0", loader.TC, "under native XDP no other member heard")
	d.awaitAttached(native, "bond0", loader.Native, "stays until the next boot because the port driver veth")
	d.awaitAttached(native, "bond0", loader.Native, confirmed)
	d.settle(d.Nodes...)
	d.expectBalancedBy(native)

	conns := d.dialEach()
	for _, node := range d.Nodes {
		d.awaitActivePort(node, "eth0")
		labtest.Check(t, node.NIC(0).Pull())
		d.awaitActivePort(node, "eth1")
		d.expectAlive(conns)
	}
	d.expectBalancedBy(native)

	d.restartAgent(mute)
	d.awaitAttached(mute, "bond0", loader.TC, "the port driver veth loses what native XDP sends")
}

func TestVLANIsServedAndItsFramesAreLeftAloneOnTheParent(t *testing.T) {
	// A second VIP puts the dataplane on the parent too, where it sees every tagged frame first.
	d := newDeployment(t, autoConfig+"  - address: 10.0.1.10\n")
	holder := d.addPair()
	tag := func(host *lab.Host) {
		d.addLink(host, &netlink.Vlan{LinkAttrs: d.linkOnEth0(host, "vlan7"), VlanId: 7})
		untagged := netip.AddrFrom4([4]byte{10, 0, 1, host.Addr().As4()[3]})
		d.onLink(host, "eth0", addAddress(netip.PrefixFrom(untagged, 24)))
	}
	tag(d.Client)
	tag(holder.Host)
	tag(d.Nodes[1].Host)
	d.launch(d.Nodes...)

	d.awaitAttached(holder, "vlan7", loader.TC, "this is a vlan")
	d.expectBalancedBy(holder)

	// Untagged, the parent's VIP is balanced. Tagged, it is just an address of the node that gets the frame.
	parentVIP := netip.MustParseAddrPort("10.0.1.10:6443")
	d.awaitHolder(parentVIP.Addr(), holder, d.Nodes[1])
	reached := func() (attempts workload.Attempts) {
		for range 30 {
			attempts = append(attempts, workload.Request(d.Client, workload.RequestConfig{Target: parentVIP}))
		}
		return attempts
	}
	if attempts := reached(); !spreadOver(attempts.Spread(), d.Nodes) || len(attempts.Failed()) > 0 {
		t.Errorf("untagged, want both backends: %v", attempts)
	}
	d.onLink(d.Client, "vlan7", func(device netlink.Link) error {
		return netlink.RouteAdd(&netlink.Route{
			LinkIndex: device.Attrs().Index, Dst: netlink.NewIPNet(parentVIP.Addr().AsSlice()), Gw: holder.Addr().AsSlice(),
		})
	})
	if attempts := reached(); !spreadOver(attempts.Spread(), d.Nodes[:1]) || len(attempts.Failed()) > 0 {
		t.Errorf("tagged, want only %s: %v", holder.Name(), attempts)
	}
}

// runKubeProxy does what kube-proxy does in IPVS mode with strictARP, for services that lead to the node's own backend.
func (d deployment) runKubeProxy(node *fleet.Node, clusterIP netip.AddrPort, nodePort uint16) {
	d.t.Helper()
	for name, value := range map[string]string{"conf.all.arp_ignore": "1", "conf.all.arp_announce": "2", "vs.conntrack": "1", "ip_forward": "1"} {
		labtest.Check(d.t, node.SetSysctl("net.ipv4."+name, value))
	}
	labtest.Check(d.t, node.Do(func() error {
		client, err := ipvs.New()
		if err != nil {
			return err
		}
		defer client.(interface{ Close() error }).Close()

		dummy := &netlink.Dummy{LinkAttrs: linkNamed("kube-ipvs0")}
		errs := []error{netlink.LinkAdd(dummy), addAddress(netip.PrefixFrom(clusterIP.Addr(), 32))(dummy)}
		for _, front := range []netip.AddrPort{clusterIP, netip.AddrPortFrom(node.Addr(), nodePort)} {
			service := ipvs.Service{
				Family: ipvs.INET, Protocol: ipvs.TCP, Address: front.Addr(), Port: front.Port(), Netmask: netmask.MaskFrom(32, 32), Scheduler: "rr",
			}
			endpoint := ipvs.Destination{Family: ipvs.INET, Address: node.Addr(), Port: workload.DefaultPort, FwdMethod: ipvs.Masquerade, Weight: 1}
			errs = append(errs, client.CreateService(service), client.CreateDestination(service, endpoint))
		}
		return errors.Join(errs...)
	}))
}

func TestVIPIsServedBesideIPVSWithStrictARP(t *testing.T) {
	const nodePort = 30443
	clusterIP := netip.MustParseAddrPort("10.96.0.1:443")
	d := newDeployment(t, autoConfig)
	holder := d.addPair()
	other := d.Nodes[1]
	d.openPort(nodePort, d.Nodes...)
	// As in a real cluster, kube-proxy comes after the agent on one node and before it on the other.
	d.runKubeProxy(other, clusterIP, nodePort)
	d.launch(d.Nodes...)
	d.runKubeProxy(holder, clusterIP, nodePort)

	d.expectBalancedBy(holder)
	labtest.Eventually(t, func() error { return d.answeredOnlyBy(holder.Host) })
	for _, node := range d.Nodes {
		for what, attempt := range map[string]workload.Attempt{
			"its node port":                workload.Request(d.Client, workload.RequestConfig{Target: netip.AddrPortFrom(node.Addr(), nodePort)}),
			"the cluster IP, from within":  workload.Request(node.Host, workload.RequestConfig{Target: clusterIP}),
			"the VIP, from its own client": labtest.Must(workload.RequestProcess(node.Host, workload.RequestConfig{Target: fleet.API}))(t),
		} {
			if !attempt.Clean() || attempt.Backend != node.Name() {
				t.Errorf("%s on %s: %v", what, node.Name(), attempt)
			}
		}
	}

	// The holder loses power: its idle client is reset, and the other's connection lives on.
	conns := d.dialEach()
	orphan := conns[holder.Name()]
	delete(conns, holder.Name())
	time.Sleep(2 * time.Second) // Members share their connections a few times a second, and show no sign of it.
	labtest.Check(t, errors.Join(holder.PowerOff(), orphan.SetDeadline(time.Now().Add(30*time.Second))))
	if _, err := orphan.Read(make([]byte, 1)); workload.Classify(err) != workload.Reset {
		t.Errorf("want the dead node's idle client reset: %v", err)
	}
	d.awaitStatus(other, "itself as the holder", func(s admin.Status) bool { return s.VIPs[0].Holder == s.Self })
	d.expectAlive(conns)
}
