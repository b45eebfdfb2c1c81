package loader

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/xdplb/xdplb/loader/table"
)

// A fabric is a switch with real dataplanes on it, from hostSelf on. It sends a frame to whoever has
// its MAC, even the sender. It also has two machines that route, as every Kubernetes node does: the
// router, and a member that has lost its dataplane. The members after that one miss every bare try.
type fabric struct {
	nodes  []*rig
	holder byte // where those two send what is for a VIP
}

const (
	fabricNodes   = 3
	hostBare      = hostSelf + fabricNodes
	fabricMembers = 12

	mostTransmissions = 2 * 2 * fabricMembers // a whole walk's tries and misses
)

func newFabric(t *testing.T) *fabric {
	f := &fabric{holder: hostSelf}
	for i := range fabricNodes {
		r := newRig(t, ingressPrograms[i%len(ingressPrograms)], ipv4)
		r.maxFlows, f.nodes = trialFlows, append(f.nodes, r)
	}
	return f
}

// carry passes a frame around until it rests, and returns what the dataplanes transmitted.
func (f *fabric) carry(t reporter, first []byte) (sent [][]byte) {
	t.Helper()
	fail := func(why string) {
		t.Helper()
		t.Fatalf("%s:\n%s", why, describe(append([][]byte{first}, sent...)))
	}
	for queue := [][]byte{first}; len(queue) > 0; queue = queue[1:] {
		frame, receiver := queue[0], receiverOf(queue[0])
		if routed, ok := f.route(frame); ok {
			queue = append(queue, routed)
		}
		// Every node sees every frame, as when a switch floods.
		for i, node := range f.nodes {
			if !node.canRun(frame) {
				continue
			}
			v, output, err := node.run(frame)
			check(t, err)
			if v != transmit {
				continue
			}
			if self, router := mac(hostSelf+byte(i)), mac(hostRouter); receiverOf(output) == self && senderOf(output) == (table.MAC{}) {
				output = slices.Concat(router[:], self[:], output[12:]) // The host routes an unwrapped reply.
			}
			sent, queue = append(sent, output), append(queue, output)
			askedOfAll := isGroup(receiver) && slices.Equal(frame, first) && isAboutNeighbours(frame)
			switch self := mac(hostSelf + byte(i)); {
			case len(sent) > mostTransmissions:
				fail("a frame loops")
			case senderOf(output) != self:
				fail("a frame has another's source MAC")
			case receiver != self && !askedOfAll:
				fail("a frame is multiplied by a node that it was not for")
			case isGroup(receiverOf(output)) && !isAboutNeighbours(output):
				fail("a frame is sent to everybody")
			}
		}
	}
	return sent
}

func isAboutNeighbours(frame []byte) bool {
	ip, isIP := readFrame(frame)
	return !isIP || ip.isNDP()
}

func (f *fabric) route(frame []byte) (routed []byte, ok bool) {
	receiver := receiverOf(frame)
	ip, isIP := readFrame(frame)
	if host := receiver[5]; isIP && ip.isTry() && receiver == mac(host) && host > hostBare && host < hostSelf+fabricMembers {
		return ip.sent(receiver, senderOf(frame), ip.ttl+16), true
	}
	if !isIP || ip.ttl <= 1 || receiver != mac(hostRouter) && receiver != mac(hostBare) {
		return nil, false
	}
	for host := byte(hostVIP); host < hostBare; host++ {
		if ip.destination == ip.family.address(host) {
			return ip.sent(receiver, mac(map[bool]byte{true: f.holder, false: host}[host == hostVIP]), ip.ttl-1), true
		}
	}
	return nil, false
}

func describe(frames [][]byte) string {
	var lines strings.Builder
	for _, frame := range frames {
		ip, _ := readFrame(frame)
		fmt.Fprintf(&lines, "%s > %s, TTL %d: %x\n", senderOf(frame), receiverOf(frame), ip.ttl, frame[12:])
	}
	return lines.String()
}

func (f *fabric) flows(t reporter, host byte) (flows []Flow) {
	check(t, f.nodes[host-hostSelf].VisitFlows(func(flow Flow) {
		flows = append(flows, Flow{Client: flow.Client, Service: flow.Service, Source: flow.Source, Backend: flow.Backend})
	}))
	slices.SortFunc(flows, func(a, b Flow) int { return a.Backend.Compare(b.Backend) })
	return flows
}

// With one port for NAT, which is also the backends', one node's flows meet another's as often as they can.
func TestNoFrameLoopsOrMultiplies(t *testing.T) {
	f := newFabric(t)
	newStack(t)
	rapid.Check(t, func(t *rapid.T) {
		d := dice{t, pick(dice{T: t}, "members", fabricNodes+1, fabricMembers)}
		node := func() byte { return dice{t, fabricNodes}.member() }
		f.holder = node()
		for i, r := range f.nodes {
			r.forget(t)
			check(t, r.Commit(d.table(hostSelf+byte(i), pick(d, "NAT ports", table.NATPorts{}, oneNATPort))))
			check(t, r.SetLease(d.lease()))
		}
		for range 40 {
			host := node()
			f.carry(t, d.frame(host, f.flows(t, host)))
		}
	})
}

func (f *fabric) serve(t *testing.T, self byte, family family, service table.Service) {
	t.Helper()
	next := view(self, oneNATPort)
	next.VIPs[slices.Index(families, family)].Services = []table.Service{service}
	check(t, f.nodes[self-hostSelf].Commit(next))
}

// The try returns one below the lowest mark, where it could pass for a client's packet.
func TestTryThatIsRoutedBackStartsNoWalk(t *testing.T) {
	f := newFabric(t)
	for _, family := range families {
		service := family.service(6443)
		service.Backends = []table.Backend{{Member: member(hostBare), Roles: ready}}
		f.serve(t, hostSelf, family, service)
		p := family.segment(20000, service.Port)
		equal(t, "frames sent", f.carry(t, p.bytes()), [][]byte{tried(p, hostBare, 0).Frame})
	}
}

// A try at step s comes back as one at s-1, whose miss comes back as one at s-2.
func TestMissThatIsRoutedBackEndsTheWalk(t *testing.T) {
	f := newFabric(t)
	for _, members := range []int{fabricNodes + 1, fabricMembers} {
		service := ipv4.service(6443, slices.Repeat([]table.Roles{ready}, members)...)
		for i := range byte(fabricNodes) {
			f.serve(t, hostSelf+i, ipv4, service)
		}
		for port := range uint16(100) {
			p := ipv4.segment(20000+port, service.Port)
			f.carry(t, p.bytes())
			for step := range uint8(16) {
				f.carry(t, p.sent(hostBare, hostSelf, markMiss+step).bytes())
			}
		}
	}
}

// Each node would take the other's request for a reply, and NAT resets the TTL.
func TestNATOpensNoFlowFromAVIP(t *testing.T) {
	f := newFabric(t)
	for _, family := range families {
		pairs := [][2]byte{{hostSelf, hostSelf + 1}, {hostSelf + 1, hostSelf}}
		for _, pair := range pairs {
			service := family.natService()
			service.Backends = []table.Backend{{Member: member(pair[1]), Roles: underNAT, NATPort: table.FirstNATPort}}
			f.serve(t, pair[0], family, service)
		}
		p := family.segment(0, natPort)
		p.from, p.ackSeq = p.to, p.seq+1
		var sent [][]byte
		for _, forged := range []packet{p.asSYN(), p} {
			for _, pair := range pairs {
				sent = append(sent, f.carry(t, forged.sent(pair[1], pair[0], 64).bytes())...)
			}
		}
		equal(t, "frames sent", sent, nil)
	}
}
