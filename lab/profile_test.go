package lab_test

import (
	"errors"
	"net"
	"net/netip"
	"os"
	"syscall"
	"testing"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"

	"github.com/xdplb/xdplb/lab"
	"github.com/xdplb/xdplb/lab/labtest"
)

// An end is a node, and its address in the family under test.
type end struct {
	*lab.Node
	addr netip.Addr
}

func (e end) port(number uint16) netip.AddrPort { return netip.AddrPortFrom(e.addr, number) }

// A nodeScene is a node with two pods on its bridge, and a bare neighbour that has no route to them.
type nodeScene struct {
	host                           *lab.Host
	node, neighbour, pod, otherPod end
}

const openedPort = 6443

// onRebootedNode runs a test in each family, on a node that had its ports opened before a power cut.
func onRebootedNode(t *testing.T, profile lab.Profile, test func(*testing.T, nodeScene)) {
	t.Helper()
	l := newTrio(t)
	nic := l.lan.NIC("10.0.0.11/24", "fd00::11/64")
	host := labtest.Must(l.AddHost(lab.HostConfig{Name: "node", NICs: []lab.NICConfig{nic}, Profile: profile}))(t)
	labtest.Check(t, errors.Join(host.OpenPorts(lab.TCP, openedPort), host.PowerOff(), host.PowerOn()))
	pod := labtest.Must(host.AddPod("pod", host.PodAddrs(0)...))(t)
	otherPod := labtest.Must(host.AddPod("other", host.PodAddrs(1)...))(t)

	for family, name := range []string{"IPv4", "IPv6"} {
		t.Run(name, func(t *testing.T) {
			test(t, nodeScene{
				host:      host,
				node:      end{&host.Node, nic.Addrs[family].Addr()},
				neighbour: end{&l.a.Node, l.a.NIC(0).Addrs()[family].Addr()},
				pod:       end{&pod.Node, host.PodAddrs(0)[family]},
				otherPod:  end{&otherPod.Node, host.PodAddrs(1)[family]},
			})
		})
	}
}

func TestNodeAdmitsOnlyOpenedPorts(t *testing.T) {
	port := uint16(8000)
	onRebootedNode(t, lab.KubernetesNode, func(t *testing.T, s nodeScene) {
		expectConnect(t, true, s.neighbour.Node, s.node.Node, s.node.port(openedPort).String())

		port++
		closed := s.node.port(port).String()
		expectConnect(t, false, s.neighbour.Node, s.node.Node, closed)
		expectConnect(t, false, s.pod.Node, s.node.Node, closed)
		expectConnect(t, true, s.node.Node, s.node.Node, closed)
		expectDatagram(t, false, s.neighbour.Node, s.node.Node, closed)

		labtest.Check(t, s.host.OpenPorts(lab.UDP, port))
		expectDatagram(t, true, s.neighbour.Node, s.node.Node, closed)
		expectConnect(t, false, s.neighbour.Node, s.node.Node, closed)
	})
}

func TestNodeMasqueradesOnlyWhatLeavesThePodNetwork(t *testing.T) {
	onRebootedNode(t, lab.KubernetesNode, func(t *testing.T, s nodeScene) {
		expectEqual(t, "the pod's address, to a neighbour", sourceSeen(t, s.pod, s.neighbour), s.node.addr)
		expectEqual(t, "the pod's address, to another pod", sourceSeen(t, s.pod, s.otherPod), s.pod.addr)
	})
}

func sourceSeen(t *testing.T, from, to end) netip.Addr {
	t.Helper()
	listener := labtest.Must(to.Listen(to.port(80)))(t)
	defer listener.Close()
	defer labtest.Must(from.Dial(t.Context(), "tcp", to.port(80)))(t).Close()
	accepted := labtest.Must(listener.Accept())(t)
	defer accepted.Close()
	return netip.MustParseAddrPort(accepted.RemoteAddr().String()).Addr()
}

func TestOnlyTheFirewallDropsInvalidSegments(t *testing.T) {
	for name, profile := range map[string]lab.Profile{"with": lab.KubernetesNode, "without": lab.NodeWithoutFirewall} {
		t.Run(name, func(t *testing.T) {
			passes := profile == lab.NodeWithoutFirewall
			onRebootedNode(t, profile, func(t *testing.T, s nodeScene) {
				t.Run("input", func(t *testing.T) { expectChallenge(t, passes, s.neighbour, s.node) })
				t.Run("output", func(t *testing.T) { expectChallenge(t, passes, s.node, s.neighbour) })
				t.Run("forward", func(t *testing.T) { expectChallenge(t, passes, s.pod, s.neighbour) })
				t.Run("bridge", func(t *testing.T) {
					_, err := os.Stat("/proc/sys/net/bridge")
					labtest.Require(t, "br_netfilter", err)
					expectChallenge(t, passes, s.pod, s.otherPod)
				})
			})
		})
	}
}

// expectChallenge checks whether a SYN+ACK that answers no SYN gets through, on a path that takes a SYN.
func expectChallenge(t *testing.T, want bool, from, to end) {
	t.Helper()
	expectSegment(t, want, from, to, layers.TCP{SrcPort: 1000, DstPort: openedPort, SYN: true, ACK: true})
	expectSegment(t, true, from, to, layers.TCP{SrcPort: 1001, DstPort: openedPort, SYN: true})
}

func expectSegment(t *testing.T, want bool, from, to end, segment layers.TCP) {
	t.Helper()
	network := "ip4:6"
	var header gopacket.NetworkLayer = &layers.IPv4{SrcIP: from.addr.AsSlice(), DstIP: to.addr.AsSlice()}
	if to.addr.Is6() {
		network, header = "ip6:6", &layers.IPv6{SrcIP: from.addr.AsSlice(), DstIP: to.addr.AsSlice()}
	}
	buffer := gopacket.NewSerializeBuffer()
	labtest.Check(t, segment.SetNetworkLayerForChecksum(header))
	labtest.Check(t, segment.SerializeTo(buffer, gopacket.SerializeOptions{FixLengths: true, ComputeChecksums: true}))

	// A raw socket gets a segment after the input hook, whether or not anything listens.
	destination := &net.IPAddr{IP: to.addr.AsSlice()}
	var sender, receiver *net.IPConn
	labtest.Check(t, to.Do(func() (err error) { receiver, err = net.ListenIP(network, destination); return err }))
	defer receiver.Close()
	labtest.Check(t, from.Do(func() (err error) { sender, err = net.DialIP(network, nil, destination); return err }))
	defer sender.Close()
	if _, err := sender.Write(buffer.Bytes()); !errors.Is(err, syscall.EPERM) {
		labtest.Check(t, err)
	}
	expectRead(t, want, receiver)
}
