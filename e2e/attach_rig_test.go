package e2e

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"strings"
	"time"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/xdplb/xdplb/control/admin"
	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/lab"
	"github.com/xdplb/xdplb/lab/fleet"
	"github.com/xdplb/xdplb/lab/labtest"
	"github.com/xdplb/xdplb/lab/workload"
	"github.com/xdplb/xdplb/loader"
)

var autoConfig = fleet.Config(config.AttachAuto)

// onLink changes one of a host's interfaces.
func (d deployment) onLink(host *lab.Host, name string, changes ...func(netlink.Link) error) {
	d.t.Helper()
	labtest.Check(d.t, host.Do(func() error {
		device, err := netlink.LinkByName(name)
		for i := 0; err == nil && i < len(changes); i++ {
			err = changes[i](device)
		}
		return err
	}))
}

// The functions that return or are a change are for onLink.

func addAddress(prefix netip.Prefix) func(netlink.Link) error {
	return func(device netlink.Link) error {
		address, err := netlink.ParseAddr(prefix.String())
		if err != nil {
			return err
		}
		return netlink.AddrAdd(device, address)
	}
}

func flushAddresses(device netlink.Link) error {
	addresses, err := netlink.AddrList(device, netlink.FAMILY_ALL)
	for _, address := range addresses {
		err = errors.Join(err, netlink.AddrDel(device, &address))
	}
	return err
}

func renameTo(name string) func(netlink.Link) error {
	return func(device netlink.Link) error { return netlink.LinkSetName(device, name) }
}

func enslaveTo(master netlink.Link) func(netlink.Link) error {
	return func(device netlink.Link) error { return netlink.LinkSetMaster(device, master) }
}

// addLink creates an interface on a host, and gives it eth0's IPv4 address.
func (d deployment) addLink(host *lab.Host, device netlink.Link) {
	d.t.Helper()
	d.onLink(host, "eth0", flushAddresses, func(netlink.Link) error { return netlink.LinkAdd(device) })
	d.onLink(host, device.Attrs().Name, addAddress(host.NIC(0).Addrs()[0]), netlink.LinkSetUp)
}

func linkNamed(name string) netlink.LinkAttrs {
	attrs := netlink.NewLinkAttrs()
	attrs.Name = name
	return attrs
}

// linkOnEth0 describes an interface whose parent is the host's eth0.
func (d deployment) linkOnEth0(host *lab.Host, name string) netlink.LinkAttrs {
	attrs := linkNamed(name)
	d.onLink(host, "eth0", func(parent netlink.Link) error { attrs.ParentIndex = parent.Attrs().Index; return nil })
	return attrs
}

// preferAsHolder makes the node the holder whenever it can be. It must come before its start.
func preferAsHolder(node *fleet.Node) { node.Flags = append(node.Flags, "--priority=200") }

// awaitAttached waits until the node's status gives a mode and a reason, and the kernel agrees.
func (d deployment) awaitAttached(node *fleet.Node, name string, mode loader.Mode, reason string) {
	d.t.Helper()
	d.awaitStatus(node, fmt.Sprintf("%s in %s mode because %s", name, mode, reason), func(s admin.Status) bool {
		vip := s.VIPs[0]
		return vip.Interface == name && vip.Attachment.Mode == mode && strings.Contains(vip.Attachment.Reason, reason)
	})
	d.onLink(node.Host, name, func(device netlink.Link) error {
		const inDriver = 1
		native := false
		if xdp := device.Attrs().Xdp; xdp != nil && xdp.AttachMode == inDriver {
			native = isOwnProgram(ebpf.ProgramID(xdp.ProgId))
		}
		if native != (mode == loader.Native) {
			return fmt.Errorf("the status says %s, but the kernel has %+v", mode, device.Attrs().Xdp)
		}
		return nil
	})
}

// xdpProgramOf returns the ID of the XDP program on one of the node's interfaces, or 0.
func (d deployment) xdpProgramOf(node *fleet.Node, name string) (id uint32) {
	d.t.Helper()
	d.onLink(node.Host, name, func(device netlink.Link) error {
		if xdp := device.Attrs().Xdp; xdp != nil {
			id = xdp.ProgId
		}
		return nil
	})
	return id
}

func (d deployment) restartAgent(node *fleet.Node) {
	d.t.Helper()
	labtest.Check(d.t, errors.Join(node.StopAgent(d.t.Context()), node.StartAgent()))
}

// startFelix pins the map that Calico's Felix does before it turns to the node's XDP programs.
func (d deployment) startFelix(node *fleet.Node) {
	d.t.Helper()
	const directory = "/sys/fs/bpf/calico"
	ports := labtest.Must(ebpf.NewMap(&ebpf.MapSpec{Type: ebpf.Hash, KeySize: 4, ValueSize: 1, MaxEntries: 1}))(d.t)
	defer ports.Close()
	labtest.Check(d.t, node.Do(func() error {
		var mounted unix.Statfs_t
		err := unix.Statfs("/sys/fs/bpf", &mounted)
		if err == nil && mounted.Type != unix.BPF_FS_MAGIC {
			err = unix.Mount("bpf", "/sys/fs/bpf", "bpf", 0, "")
		}
		return errors.Join(err, os.Mkdir(directory, 0o700), ports.Pin(directory+"/calico_failsafe_ports_v1"))
	}))
}

func isOwnProgram(id ebpf.ProgramID) bool {
	program, err := ebpf.NewProgramFromID(id)
	if err != nil {
		return false
	}
	defer program.Close()
	info, err := program.Info()
	return err == nil && strings.HasPrefix(info.Name, "xdplb")
}

// expectBalancedBy waits until the node holds the VIP and a run of connections, each with a download
// of many frames, reaches every node without a failure. It is light enough for an emulated machine.
func (d deployment) expectBalancedBy(holder *fleet.Node) {
	d.t.Helper()
	d.awaitHolder(fleet.VIP, holder, d.Except(holder)...)
	labtest.Eventually(d.t, func() error {
		var attempts workload.Attempts
		for len(attempts) < 20 || !spreadOver(attempts.Spread(), d.Nodes) {
			attempt := workload.Request(d.Client, workload.RequestConfig{Target: fleet.API, Download: 64 << 10})
			if attempts = append(attempts, attempt); !attempt.Clean() || len(attempts) > 200 {
				return fmt.Errorf("%v; the last: %v", attempts, attempt)
			}
		}
		return nil
	})
}

// dialEach returns an established connection through the VIP to each node.
func (d deployment) dialEach() map[string]*workload.Conn {
	d.t.Helper()
	conns := map[string]*workload.Conn{}
	labtest.Eventually(d.t, func() error {
		conn, err := workload.Dial(d.Client, fleet.API, 0)
		if err != nil {
			return err
		}
		d.t.Cleanup(func() { _ = conn.Close() })
		if conns[conn.Backend] = conn; len(conns) < len(d.Nodes) {
			return fmt.Errorf("only %d backends were reached", len(conns))
		}
		return nil
	})
	return conns
}

func (d deployment) expectAlive(conns map[string]*workload.Conn) {
	d.t.Helper()
	for backend, conn := range conns {
		if err := errors.Join(conn.SetDeadline(time.Now().Add(30*time.Second)), conn.Ping()); err != nil {
			d.t.Errorf("the connection to %s broke: %v", backend, err)
		}
	}
}

// A bystander is another's program on an interface, which counts the frames of bystanderLength.
type bystander struct {
	*ebpf.Program
	count *ebpf.Map
}

// bystanderLength is that of no frame that xdplb or the workload sends.
const bystanderLength = 1111

func (d deployment) newBystander(kind ebpf.ProgramType, verdict int32) bystander {
	d.t.Helper()
	count := labtest.Must(ebpf.NewMap(&ebpf.MapSpec{Type: ebpf.Array, KeySize: 4, ValueSize: 8, MaxEntries: 1}))(d.t)
	loadLength := asm.Instructions{asm.LoadMem(asm.R2, asm.R1, 0, asm.Word)}
	if kind == ebpf.XDP {
		loadLength = asm.Instructions{
			asm.LoadMem(asm.R2, asm.R1, 4, asm.Word), asm.LoadMem(asm.R3, asm.R1, 0, asm.Word), asm.Sub.Reg(asm.R2, asm.R3),
		}
	}
	program := labtest.Must(ebpf.NewProgram(&ebpf.ProgramSpec{Name: "bystander", Type: kind, Instructions: append(loadLength,
		asm.JNE.Imm(asm.R2, bystanderLength, "done"),
		asm.LoadMapValue(asm.R1, count.FD(), 0),
		asm.Mov.Imm(asm.R2, 1),
		asm.StoreXAdd(asm.R1, asm.R2, asm.DWord),
		asm.Mov.Imm(asm.R0, verdict).WithSymbol("done"),
		asm.Return(),
	)}))(d.t)
	d.t.Cleanup(func() { _, _ = program.Close(), count.Close() })
	return bystander{program, count}
}

// addAsFilter attaches it as a CNI does on a kernel without tcx.
func (b bystander) addAsFilter(device netlink.Link) error {
	index := device.Attrs().Index
	qdisc := netlink.QdiscAttrs{LinkIndex: index, Handle: netlink.MakeHandle(0xffff, 0), Parent: netlink.HANDLE_CLSACT}
	return errors.Join(netlink.QdiscReplace(&netlink.Clsact{QdiscAttrs: qdisc}), netlink.FilterReplace(&netlink.BpfFilter{
		FilterAttrs: netlink.FilterAttrs{LinkIndex: index, Parent: netlink.HANDLE_MIN_INGRESS, Handle: 1, Priority: 1, Protocol: unix.ETH_P_ALL},
		Fd:          b.FD(), Name: "bystander", DirectAction: true,
	}))
}

// expectSeenBy sends the node a datagram that is none of xdplb's business, which each must count.
func (d deployment) expectSeenBy(node *fleet.Node, bystanders map[string]bystander) {
	d.t.Helper()
	const headers, discardPort = 14 + 20 + 8, 9
	for name, b := range bystanders {
		labtest.Check(d.t, b.count.Put(uint32(0), uint64(0)))
		labtest.Eventually(d.t, func() error {
			conn := labtest.Must(d.Client.Dial(d.t.Context(), "udp", netip.AddrPortFrom(node.Addr(), discardPort)))(d.t)
			defer conn.Close()
			labtest.Must(conn.Write(make([]byte, bystanderLength-headers)))(d.t)

			var seen uint64
			if labtest.Check(d.t, b.count.Lookup(uint32(0), &seen)); seen == 0 {
				return fmt.Errorf("the foreign %s program sees nothing", name)
			}
			return nil
		})
	}
}
