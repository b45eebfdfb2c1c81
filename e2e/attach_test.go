package e2e

import (
	"errors"
	"fmt"
	"io"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"github.com/vishvananda/netlink"

	"github.com/xdplb/xdplb/control/admin"
	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/lab"
	"github.com/xdplb/xdplb/lab/fleet"
	"github.com/xdplb/xdplb/lab/labtest"
	"github.com/xdplb/xdplb/lab/workload"
	"github.com/xdplb/xdplb/loader"
)

const (
	xdpPass   = 2
	tcProceed = -1
)

// addPair adds two idle nodes, of which the first is to hold the VIP.
func (d deployment) addPair(adjustments ...func(*lab.HostConfig)) (holder *fleet.Node) {
	d.t.Helper()
	holder = d.addNodes(2, adjustments...)[0]
	preferAsHolder(holder)
	return holder
}

// addBridge makes the host's eth0 the port of a bridge.
func (d deployment) addBridge(host *lab.Host, name string) {
	d.t.Helper()
	bridge := &netlink.Bridge{LinkAttrs: linkNamed(name)}
	d.addLink(host, bridge)
	d.onLink(host, "eth0", enslaveTo(bridge))
}

func TestAutoPicksTCOnVirtualInterfacesAndSaysWhy(t *testing.T) {
	t.Parallel()
	for kind, name := range map[string]string{"veth": "eth0", "macvlan": "eth0", "bridge": "br0"} {
		t.Run(kind, func(t *testing.T) {
			t.Parallel()
			d := newDeployment(t, autoConfig)
			holder := d.addPair(func(host *lab.HostConfig) {
				host.NICs[0].Macvlan, host.NICs[0].DefaultOffloads = kind == "macvlan", true
			})
			if kind == "bridge" {
				d.addBridge(holder.Host, name)
			}
			d.launch(d.Nodes...)

			d.awaitAttached(holder, name, loader.TC, "this is a "+kind)
			d.expectBalancedBy(holder)
			expectMentions(t, d.statusText(holder), "Attached in tc mode: native XDP is for NICs and bonds, and this is a "+kind)
		})
	}
}

func TestNamedModeFailsInsteadOfFallingBack(t *testing.T) {
	t.Parallel()
	occupy := func(d deployment, node *fleet.Node) {
		foreign := d.newBystander(ebpf.XDP, xdpPass)
		d.onLink(node.Host, "eth0", func(device netlink.Link) error { return netlink.LinkSetXdpFd(device, foreign.FD()) })
	}
	bridge := func(d deployment, node *fleet.Node) { d.addBridge(node.Host, "br0") }

	for name, c := range map[string]struct {
		mode     config.Attach
		obstruct func(deployment, *fleet.Node)
		device   string
		cause    string
	}{
		"native on a taken hook":  {config.AttachNative, occupy, "eth0", "another XDP program is attached there"},
		"generic on a taken hook": {config.AttachGeneric, occupy, "eth0", "another XDP program is attached there"},
		"native on a bridge":      {config.AttachNative, bridge, "br0", "its driver has no native XDP"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			d := newDeployment(t, fleet.Config(c.mode))
			node := d.addNodes(1)[0]
			c.obstruct(d, node)

			before := d.footprint(node)
			expectOneError(t, d.runToEnd(node, agentCommand()), fmt.Sprintf(`attach to %q in %s mode`, c.device, c.mode), c.cause, "use `attach: tc`")
			d.expectFootprint(node, before)
		})
	}
}

// Some drivers reset the NIC for every swap.
func TestRestartLeavesTheXDPProgramInPlace(t *testing.T) {
	t.Parallel()
	d := newDeployment(t, fleet.Config(config.AttachNative))
	holder := d.addPair()
	d.launch(d.Nodes...)

	program := d.xdpProgramOf(holder, "eth0")
	d.restartAgent(holder)
	d.awaitAttached(holder, "eth0", loader.Native, "the config asks for it")
	if now := d.xdpProgramOf(holder, "eth0"); now != program {
		t.Errorf("XDP program %d became %d", program, now)
	}
	d.expectBalancedBy(holder)
}

func TestNamedXDPModeBesideCalicoIsKeptAndReported(t *testing.T) {
	t.Parallel()
	const cause, remedy = "Calico keeps trying to remove", "set `attach` to auto or tc"
	d := newDeployment(t, fleet.Config(config.AttachNative))
	node := d.addNodes(1)[0]
	d.startFelix(node)
	expectMentions(t, d.runToEnd(node, lab.Cmd(binary, "doctor")).Stdout, cause, remedy)

	labtest.Check(t, node.Start())
	d.awaitWarning(node, cause)
	d.awaitAttached(node, "eth0", loader.Native, "the config asks for it")

	labtest.Check(t, node.Configure(fleet.Config(config.AttachTC)))
	d.awaitAttached(node, "eth0", loader.TC, "the config asks for it")
	d.awaitStatus(node, "no warning of Calico", func(s admin.Status) bool { return !strings.Contains(fmt.Sprint(s.Warnings), cause) })
}

func TestForeignProgramsStayAndSeeTheirTraffic(t *testing.T) {
	t.Parallel()
	d := newDeployment(t, autoConfig)
	holder := d.addPair()
	// The filter ends the chain even for what it lets pass, as Cilium's does.
	xdp, tcx, filter := d.newBystander(ebpf.XDP, xdpPass), d.newBystander(ebpf.SchedCLS, tcProceed), d.newBystander(ebpf.SchedCLS, int32(netlink.TC_ACT_OK))
	foreign := map[string]bystander{"XDP": xdp}
	d.onLink(holder.Host, "eth0", func(device netlink.Link) error {
		attached, err := link.AttachTCX(link.TCXOptions{Interface: device.Attrs().Index, Program: tcx.Program, Attach: ebpf.AttachTCXIngress})
		if err == nil {
			foreign["tcx"] = tcx
			t.Cleanup(func() { _ = attached.Close() })
		} else if !errors.Is(err, ebpf.ErrNotSupported) {
			return err
		}
		return netlink.LinkSetXdpFd(device, xdp.FD())
	})

	// On one node the filter comes before the agent, and on the other after it.
	early := d.newBystander(ebpf.SchedCLS, int32(netlink.TC_ACT_OK))
	d.onLink(d.Nodes[1].Host, "eth0", early.addAsFilter)
	d.launch(d.Nodes...)
	d.onLink(holder.Host, "eth0", filter.addAsFilter)
	foreign["clsact"] = filter

	d.expectBalancedBy(holder)
	d.expectSeenBy(holder, foreign)
	d.expectSeenBy(d.Nodes[1], map[string]bystander{"clsact": early})

	labtest.Check(t, holder.StopAgent(t.Context()))
	d.succeed(holder, "cleanup")
	d.expectSeenBy(holder, foreign)
}

const sinkService = "{name: sink, port: 7000, check: {type: none}}"

// expectFullFramesForwarded uploads to the sinkService. Only the backend listens, so the holder forwards every frame.
func (d deployment) expectFullFramesForwarded(sender *lab.Host, holder, backend *fleet.Node, mtu, bulk int) {
	t := d.t
	t.Helper()
	sink := labtest.Must(backend.Listen(netip.AddrPortFrom(netip.Addr{}, 7000)))(t)
	defer sink.Close()
	service := netip.AddrPortFrom(fleet.VIP, 7000)
	d.awaitReady(service, []*fleet.Node{backend}, d.Nodes...)
	d.awaitHolder(fleet.VIP, holder, backend)

	conn := labtest.Must(sender.Dial(t.Context(), "tcp", service))(t)
	defer conn.Close()
	accepted := labtest.Must(sink.Accept())(t)
	defer accepted.Close()
	labtest.Check(t, accepted.SetDeadline(time.Now().Add(30*time.Second)))
	member := labtest.Must(backend.Status(t.Context()))(t).Self
	upload := func(size int) (packets, bytes uint64) {
		before := labtest.Must(holder.Status(t.Context()))(t).Counters.Backends[member]
		go func() { _, _ = conn.Write(make([]byte, size)) }()
		labtest.Must(io.CopyN(io.Discard, accepted, int64(size)))(t)
		after := labtest.Must(holder.Status(t.Context()))(t).Counters.Backends[member]
		return after.Packets - before.Packets, after.Bytes - before.Bytes
	}

	// In a long upload the receiver's window, and so its luck with the CPU, sizes the frames.
	const headersWithTimestamps = 52
	if packets, bytes := upload(mtu - headersWithTimestamps); packets == 0 || bytes/packets < uint64(mtu) {
		t.Errorf("one full segment was forwarded as %d frames of %d bytes in all", packets, bytes)
	}
	if _, bytes := upload(bulk); bytes < uint64(bulk) {
		t.Errorf("only %d of %d bytes were forwarded", bytes, bulk)
	}
}

func TestFullSizedFramesAreForwardedWithOffloadsOnAndOff(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		mode     config.Attach
		mtu      int
		offloads bool
	}{
		"auto, offloads":        {config.AttachAuto, 1500, true},
		"auto, jumbo":           {config.AttachAuto, 9000, false},
		"auto, jumbo, offloads": {config.AttachAuto, 9000, true},
		"generic, jumbo":        {config.AttachGeneric, 9000, false},
		"generic, offloads":     {config.AttachGeneric, 1500, true},
		"native":                {config.AttachNative, 1500, false},
		"native, jumbo":         {config.AttachNative, 9000, false},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			d := newDeployment(t, fleet.Config(c.mode)+"    services: ["+sinkService+"]\n")
			adjust := func(host *lab.HostConfig) { host.NICs[0].MTU, host.NICs[0].DefaultOffloads = c.mtu, c.offloads }
			holder := d.addPair(adjust)
			sender := lab.HostConfig{Name: "sender", NICs: []lab.NICConfig{d.Switch.NIC("10.0.0.101/24")}}
			adjust(&sender)

			for _, node := range d.Nodes {
				labtest.Check(t, node.StartAgent())
			}
			d.expectFullFramesForwarded(labtest.Must(d.Lab.AddHost(sender))(t), holder, d.Nodes[1], c.mtu, 4<<20)
		})
	}
}

func TestSecondNICOnTheSegmentDoesNotAnswerForTheVIP(t *testing.T) {
	t.Parallel()
	for name, addressed := range map[string]bool{"with an address": true, "without one": false} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			d := newDeployment(t, autoConfig)
			holder := d.addPair(func(host *lab.HostConfig) {
				second := d.Switch.NIC()
				if second.Macvlan = true; addressed {
					second.Addrs = d.Switch.NIC(fmt.Sprintf("10.0.0.%d/24", 50+len(d.Nodes))).Addrs
				}
				host.NICs = append(host.NICs, second)
			})
			d.launch(d.Nodes...)
			d.expectBalancedBy(holder)
			// A second NIC's answer would come with every one of the holder's.
			labtest.Eventually(t, func() error { return d.answeredOnlyBy(holder.Host) })

			labtest.Check(t, holder.StopAgent(t.Context()))
			d.succeed(holder, "cleanup")
			if value := labtest.Must(holder.Sysctl("net.ipv4.conf.eth1.arp_ignore"))(t); value != "0" {
				t.Errorf("cleanup left the second NIC's arp_ignore at %s", value)
			}
		})
	}
}

func TestAgentFollowsARenamedInterface(t *testing.T) {
	t.Parallel()
	d := newDeployment(t, autoConfig)
	holder := d.addPair()
	d.launch(d.Nodes...)

	d.onLink(holder.Host, "eth0", netlink.LinkSetDown, renameTo("uplink"), netlink.LinkSetUp)
	d.awaitAttached(holder, "uplink", loader.TC, "veth")
	d.expectBalancedBy(holder)
}

func TestAgentFollowsARecreatedInterface(t *testing.T) {
	t.Parallel()
	d := newDeployment(t, "interface: lan0\n"+autoConfig)
	holder := d.addPair()
	create := func(node *fleet.Node) {
		d.addLink(node.Host, &netlink.Macvlan{LinkAttrs: d.linkOnEth0(node.Host, "lan0"), Mode: netlink.MACVLAN_MODE_BRIDGE})
	}
	for _, node := range d.Nodes {
		labtest.Check(t, node.SetSysctl("net.ipv4.conf.eth0.arp_ignore", "1"))
		create(node)
	}
	d.launch(d.Nodes...)
	d.expectBalancedBy(holder)

	d.onLink(holder.Host, "lan0", netlink.LinkDel)
	d.awaitWarning(holder, `there is no interface "lan0"`)
	d.awaitHolder(fleet.VIP, d.Nodes[1])

	create(holder) // with another index and another MAC
	d.awaitAttached(holder, "lan0", loader.TC, "macvlan")
	d.expectBalancedBy(holder)
	d.awaitServing(d.Nodes...)
}

func TestAgentWaitsForAnInterfaceThatIsLate(t *testing.T) {
	t.Parallel()
	type step func(deployment, *fleet.Node)
	change := func(changes ...func(netlink.Link) error) step {
		return func(d deployment, node *fleet.Node) { d.onLink(node.Host, "eth0", changes...) }
	}
	for name, c := range map[string]struct {
		config, sign  string
		before, after step
	}{
		"down": {sign: "agent started", before: change(netlink.LinkSetDown), after: change(netlink.LinkSetUp)},
		"without carrier": {
			sign:   "agent started",
			before: func(d deployment, node *fleet.Node) { labtest.Check(d.t, node.NIC(0).Pull()) },
			after:  func(d deployment, node *fleet.Node) { labtest.Check(d.t, node.NIC(0).Plug()) },
		},
		"named, down and without an address": {
			config: "interface: eth0\n", sign: "waiting for an interface",
			before: change(flushAddresses, netlink.LinkSetDown),
			after:  change(netlink.LinkSetUp, addAddress(netip.MustParsePrefix("10.0.0.11/24"))),
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			d := newDeployment(t, c.config+autoConfig)
			late := d.addPair()
			d.launch(d.Nodes[1])
			c.before(d, late)
			labtest.Check(t, late.Start())
			labtest.Eventually(t, func() error {
				if !strings.Contains(late.Log(), c.sign) {
					return fmt.Errorf("the log lacks %q", c.sign)
				}
				return nil
			})
			labtest.Eventually(t, func() error {
				if attempt := workload.Request(d.Client, workload.RequestConfig{Target: fleet.API}); attempt.Backend != d.Nodes[1].Name() {
					return fmt.Errorf("want the other node to serve meanwhile: %v", attempt)
				}
				return nil
			})

			c.after(d, late)
			d.settle(d.Nodes...)
			d.expectBalancedBy(late)
		})
	}
}
