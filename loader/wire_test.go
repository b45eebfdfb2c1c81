package loader

import (
	"errors"
	"math"
	"net"
	"slices"
	"testing"
	"time"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	rawsocket "github.com/mdlayher/packet"
	"github.com/safchain/ethtool"
	"github.com/vishvananda/netlink"
	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"

	"github.com/xdplb/xdplb/lab/labtest"
	"github.com/xdplb/xdplb/loader/table"
)

// A wire is an interface for the dataplane, and the far end of its cable.
type wire struct {
	device  netlink.Link
	ifindex table.Ifindex
	far     *rawsocket.Conn
}

func newWire(t *testing.T, name string) *wire {
	t.Helper()
	self, farName := mac(hostSelf), name+"-far"
	check(t, netlink.LinkAdd(&netlink.Veth{LinkAttrs: netlink.LinkAttrs{Name: name, HardwareAddr: self[:]}, PeerName: farName}))
	device, far := must(netlink.LinkByName(name)), must(netlink.LinkByName(farName))
	t.Cleanup(func() { _ = netlink.LinkDel(device) })

	// Native XDP can transmit only to a peer that polls.
	tool := must(ethtool.NewEthtool())
	defer tool.Close()
	check(t, tool.Change(farName, map[string]bool{"rx-gro": true}))
	check(t, errors.Join(netlink.LinkSetUp(device), netlink.LinkSetUp(far)))

	socket := must(rawsocket.Listen(must(net.InterfaceByName(farName)), rawsocket.Raw, unix.ETH_P_ALL, nil))
	t.Cleanup(func() { _ = socket.Close() })
	return &wire{device, table.Ifindex(device.Attrs().Index), socket}
}

func (w *wire) table(f family, services ...table.Service) table.Table {
	t := f.table(services...)
	t.Links[0].Index, t.VIPs[0].Link = w.ifindex, w.ifindex
	return t
}

func (w *wire) send(t *testing.T, frame []byte) {
	t.Helper()
	_, err := w.far.WriteTo(frame, &rawsocket.Addr{HardwareAddr: frame[:6]})
	check(t, err)
}

// exchange repeats a frame, since a new link may lose some, until a wanted one comes back.
func (w *wire) exchange(t *testing.T, frame []byte, wanted func([]byte) bool) {
	t.Helper()
	buffer := make([]byte, 2048)
	eventually(t, "the frame is answered", func() bool {
		w.send(t, frame)
		check(t, w.far.SetReadDeadline(time.Now().Add(100*time.Millisecond)))
		for {
			length, _, err := w.far.ReadFrom(buffer)
			if err != nil || wanted(buffer[:length]) {
				return err == nil
			}
		}
	})
}

// forwarded is a service whose every flow goes to the next member.
var forwarded = ipv4.service(6443, 0, ready)

func (w *wire) expectForwarding(t *testing.T) {
	t.Helper()
	p := ipv4.segment(freshPort(), forwarded.Port)
	want := tried(p, hostSelf+1, 0).Frame
	w.exchange(t, p.bytes(), func(frame []byte) bool { return slices.Equal(frame, want) })
}

// An attachKind is a mode, on a kernel with or without tcx.
type attachKind struct {
	Mode
	clsact bool
}

var (
	modes       = []Mode{Native, Generic, TC}
	attachKinds = []attachKind{{Native, false}, {Generic, false}, {TC, false}, {Native, true}, {TC, true}}
)

func (h attachKind) String() string {
	return string(h.Mode) + map[bool]string{true: " with clsact"}[h.clsact]
}

func eachAttachKind(t *testing.T, test func(*testing.T, attachKind)) {
	for _, h := range labtest.Variants(t, attachKinds...) {
		t.Run(h.String(), func(t *testing.T) { test(t, h) })
	}
}

func TestHandshakeOverTheWire(t *testing.T) {
	eachAttachKind(t, func(t *testing.T, h attachKind) {
		d, w := create(t), newWire(t, "eth0")
		d.withoutTCX = h.clsact
		for _, f := range families {
			router := mac(hostRouter)
			check(t, netlink.NeighAdd(&netlink.Neigh{
				LinkIndex: int(w.ifindex), State: netlink.NUD_PERMANENT, IP: f.address(hostRouter).AsSlice(), HardwareAddr: router[:],
			}))
			check(t, netlink.RouteAdd(&netlink.Route{LinkIndex: int(w.ifindex), Dst: netlink.NewIPNet(f.address(hostRouter).AsSlice())}))

			for _, cookies := range []string{"0", "2"} {
				setSysctl(t, "ipv4/tcp_syncookies", cookies)
				for _, steered := range []bool{false, true} {
					service := f.service(freshPort(), ready)
					if steered {
						service.Target = f.endpoint(hostSelf, freshPort())
					}
					check(t, d.Commit(w.table(f, service)))
					must(d.Attach(w.ifindex, h.Mode))
					t.Logf("%s, tcp_syncookies %s, steered %t", f, cookies, steered)
					w.handshake(t, f, service)
				}
			}
		}
	})
}

// handshake connects with first-pass tries, which only a strong stake takes.
func (w *wire) handshake(t *testing.T, f family, service table.Service) {
	t.Helper()
	listener := listen(t, service.Target)
	check(t, listener.SetDeadline(time.Now().Add(patience)))
	p := f.segment(20000, service.Port).sent(hostSelf+1, hostSelf, markTry)
	p.from = f.endpoint(hostRouter, 20000)

	var synAck *layers.TCP
	w.exchange(t, p.asSYN().bytes(), func(frame []byte) bool {
		synAck, _ = gopacket.NewPacket(frame, layers.LayerTypeEthernet, gopacket.Default).TransportLayer().(*layers.TCP)
		return synAck != nil && synAck.SYN && synAck.ACK && uint16(synAck.SrcPort) == service.Port
	})

	// A cookie is good only for the flow that it was made for, and a handshake only for the answer to its own SYN+ACK.
	p.seq, p.ackSeq = p.seq+1, synAck.Seq+1
	otherFlow, otherBackend := p, p
	otherFlow.from = f.endpoint(hostRouter, 20001)
	otherBackend.ackSeq += 1 << 20
	for _, unowned := range []packet{otherFlow, otherBackend} {
		miss := unowned.sent(hostSelf, hostSelf+1, markMiss).bytes()
		w.exchange(t, unowned.bytes(), func(frame []byte) bool { return slices.Equal(frame, miss) })
	}

	w.send(t, p.bytes())
	server, err := listener.AcceptTCP()
	check(t, err)
	defer server.Close()
	check(t, server.SetLinger(0))
	equal(t, "addresses", server.RemoteAddr().String()+" "+server.LocalAddr().String(), p.from.String()+" "+p.to.String())
}

func TestTaggedFramesAreLeftToTheirVLAN(t *testing.T) {
	eachAttachKind(t, func(t *testing.T, h attachKind) {
		n := startNode(t, h)
		before := n.sent()
		// Frames of one sender stay in order, so the second comes back after the first has been seen.
		p := ipv4.segment(20000, forwarded.Port).asSYN()
		n.send(t, tagged(p.bytes()))
		n.expectForwarding(t)
		equal(t, "SYNs sent on", n.sent().SYNs, before.SYNs)
	})
}

func TestPriorityTagIsNoVLANUnderTC(t *testing.T) {
	n := startNode(t, attachKind{Mode: TC})
	// The kernel hides a tag from packet sockets, but not from their filters.
	check(t, n.far.SetBPF(must(bpf.Assemble([]bpf.Instruction{
		bpf.LoadExtension{Num: bpf.ExtVLANTagPresent},
		bpf.JumpIf{Cond: bpf.JumpEqual, Val: 0, SkipTrue: 1},
		bpf.RetConstant{Val: 0},
		bpf.RetConstant{Val: math.MaxUint16},
	}))))
	p := ipv4.segment(20000, forwarded.Port)
	want := tried(p, hostSelf+1, 0).Frame
	n.exchange(t, prioritised(p.bytes()), func(frame []byte) bool { return slices.Equal(frame, want) })
}
