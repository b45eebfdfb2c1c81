package loader

import (
	"encoding/binary"
	"fmt"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/cilium/ebpf"

	"github.com/xdplb/xdplb/loader/table"
)

// serveUDP commits a service whose own backend listens.
func (r *rig) serveUDP(t *testing.T, roles ...table.Roles) table.Service {
	t.Helper()
	service := r.udpService(freshPort(), roles...)
	listenUDP(t, service.Target)
	r.serve(t, service)
	return service
}

// offer tries a datagram at this node, as another's walk would at that step.
func (r *rig) offer(t *testing.T, what string, p packet, step uint8, want Reason) {
	t.Helper()
	v := map[bool]verdict{true: transmit, false: pass}[want == "miss_no_socket"]
	r.expectCounted(t, what, p.asUDP().sent(hostBackend, hostSelf, markTry+step).bytes(), v, want)
}

const seeking, settling = 0, 8 // the first step of each pass

func (r *rig) expectUDPFlows(t *testing.T, what string, want map[netip.AddrPort]UDPFlows) {
	t.Helper()
	equal(t, what, must(r.UDPFlows()), want)
}

// age makes the flows of a packet's slot so much older.
func (r *rig) age(t *testing.T, p packet, by time.Duration) {
	t.Helper()
	var flows bpfUdpFlows
	slot := uint32(modelSlot(p.from, p.to))
	check(t, r.maps.UdpFlows.Lookup(slot, &flows))
	for place := range flows.SeenAt {
		flows.SeenAt[place] -= uint32(by >> bpfUdpLimitUDP_TICK_BITS)
	}
	check(t, r.maps.UdpFlows.Put(slot, &flows))
}

// slotMates returns other clients' packets whose flows share a packet's slot.
func slotMates(p packet, count int) (mates []packet) {
	for mate := p; len(mates) < count; {
		mate.from = netip.AddrPortFrom(mate.from.Addr().Next(), p.from.Port())
		if modelSlot(mate.from, mate.to) == modelSlot(p.from, p.to) {
			mates = append(mates, mate)
		}
	}
	return mates
}

func TestUDPFlowsAreCountedAndForgotten(t *testing.T) {
	everywhere(t, func(t *testing.T, r *rig) {
		other, service := r.serveUDP(t, taker), r.serveUDP(t, soughtTaker, soughtTaker)
		r.serve(t, other, service)
		home, _ := r.segmentWhere(service, selfAt(0))
		displaced, _ := r.segmentWhere(service, selfAt(1))
		mates, others := slotMates(home, 2), r.segment(20000, other.Port)
		r.offer(t, "a lone datagram", mates[0], settling, "accepted")
		for _, p := range []packet{home, mates[1], displaced, others} {
			r.offer(t, "a first datagram", p, settling, "accepted")
			r.offer(t, "a second", p, seeking, "delivered")
		}
		want := map[netip.AddrPort]UDPFlows{service.Target: {New: 1, Lasting: 3, Displaced: 1}, other.Target: {Lasting: 1}}
		r.expectUDPFlows(t, "flows", want)

		equal(t, "forgotten within a limit", must(r.ForgetUDPFlows(service.Target, 1)), 1)
		equal(t, "forgotten after that", must(r.ForgetUDPFlows(service.Target, 10)), 2)
		want[service.Target] = UDPFlows{New: 1}
		r.expectUDPFlows(t, "flows that are left", want)
		r.offer(t, "a forgotten flow", displaced, seeking, "miss_no_socket")
	})
}

func TestAUDPFlowEndsWhenItHasBeenSilentForItsLifetime(t *testing.T) {
	everywhere(t, func(t *testing.T, r *rig) {
		const margin = 10 * time.Second
		p := r.segment(20000, r.serveUDP(t, soughtTaker).Port)
		r.offer(t, "the first datagram", p, settling, "accepted")
		for range 2 {
			r.age(t, p, table.UDPFlowLifetime-margin)
			equal(t, "services with flows", len(must(r.UDPFlows())), 1)
			r.offer(t, "one in time", p, seeking, "delivered")
		}

		r.age(t, p, -time.Second/2)
		r.offer(t, "one on a CPU that read the clock before the last did", p, seeking, "delivered")

		r.age(t, p, table.UDPFlowLifetime+time.Second)
		r.expectUDPFlows(t, "flows after the lifetime", nil)
		r.offer(t, "one too late", p, seeking, "miss_no_socket")
		r.offer(t, "its second pass", p, settling, "accepted")
		r.expectUDPFlows(t, "flows at the end", map[netip.AddrPort]UDPFlows{p.to: {New: 1}})
	})
}

func TestAFloodOfNewUDPFlowsEvictsNoLastingOne(t *testing.T) {
	everywhere(t, func(t *testing.T, r *rig) {
		const places = int(bpfUdpLimitUDP_FLOWS_PER_SLOT)
		p := r.segment(20000, r.serveUDP(t, soughtTaker).Port)
		mates := slotMates(p, 4*places)
		lasting, flood := mates[:places-1], mates[places-1:]
		for _, p := range lasting {
			r.offer(t, "a first datagram", p, settling, "accepted")
			r.offer(t, "a second", p, settling, "delivered")
		}
		r.age(t, p, table.UDPFlowLifetime/2)
		for _, p := range flood {
			r.offer(t, "one of the flood", p, settling, "accepted")
		}
		for _, p := range lasting {
			r.offer(t, "a lasting flow", p, seeking, "delivered")
		}
		r.expectUDPFlows(t, "flows", map[netip.AddrPort]UDPFlows{p.to: {New: 1, Lasting: len(lasting)}})
	})
}

func TestAUDPFlowGoesBackToItsFirstOwner(t *testing.T) {
	everywhere(t, func(t *testing.T, r *rig) {
		service := r.udpService(53, 0, soughtTaker, soughtTaker)
		p, row := r.segmentWhere(service, selfAt(-1))
		p = p.asUDP()
		owner := &service.Backends[row[0]-hostSelf-1]

		owner.Roles = suspect
		r.serve(t, service)
		r.expect(t, "while the owner is out", p.bytes(), tried(p, row[1], 1))
		r.expect(t, "the next datagram", p.bytes(), hinted(p, row[1], 1))

		owner.Roles = soughtTaker
		r.serve(t, service)
		r.expect(t, "once it is back", p.bytes(), tried(p, row[0], 0))
	})
}

func TestEgressWrapsUDPRepliesAndTheirFragments(t *testing.T) {
	for _, f := range families {
		r := newRig(t, bpfProgXdplbEgress, f)
		next := r.table(r.udpService(53, taker), r.service(80, ready))
		next.TunnelKeys = tunnelKeys
		check(t, r.Commit(next))
		reply := func(port uint16, size int) packet {
			p := r.segment(20000, port).asUDP().sent(hostSelf, hostRouter, 64).reversed()
			p.payload = make([]byte, size)
			return p
		}
		r.expectIgnored(t, "a reply that needs no tunnel", unpadded(reply(53, 0).bytes()))

		const mtu = 1428
		next.VIPs[0].ReplyVia = table.Tunnel{Address: ipv6.address(hostBackend), MAC: mac(hostBackend), MTU: mtu}
		check(t, r.Commit(next))
		for what, p := range map[string]packet{
			"a reply": reply(53, 100), "an empty one": reply(53, 0), "one that just fits": reply(53, mtu-f.headerSize()-udpSize),
			"a first fragment": reply(53, 100).as(firstFragment), "a later one": reply(0, 0).as(laterFragment),
		} {
			frame := unpadded(p.bytes())
			got := r.observe(t, frame)
			chosen, _, _ := readEnvelope(got.Frame)
			want := envelope{wrappedReply, mac(hostSelf), mac(hostBackend), ipv6.address(hostSelf), ipv6.address(hostBackend), chosen.stamp}
			equal(t, what, got, unchanged(pass, want.around(padded(frame), tunnelKeys[0]), "wrapped"))
		}
		r.expectIgnored(t, "one from a TCP service's port", reply(80, 100).bytes())
		r.expectIgnored(t, "its first fragment", reply(80, 100).as(firstFragment).bytes())

		for _, piece := range []fragment{whole, firstFragment} {
			got := r.observe(t, reply(53, mtu).as(piece).bytes())
			ip, _ := readFrame(got.Frame)
			equal(t, "a reply that is too big", got.Reasons, map[Reason]uint64{"too_big": 1})
			equal(t, "the error's MTU", binary.BigEndian.Uint32(got.Frame[ip.body+4:]), mtu)
		}

		check(t, r.Commit(next.WithoutUDP()))
		r.expectIgnored(t, "a later fragment without a UDP service", reply(0, 0).as(laterFragment).bytes())
	}
}

func TestTheTunnelAdmitsOnlyAUDPServicesReplies(t *testing.T) {
	for _, f := range families {
		r := newRig(t, bpfProgXdplbTc, f)
		next := r.table(r.udpService(53, taker), r.service(80, ready))
		next.TunnelKeys = tunnelKeys
		check(t, r.Commit(next))
		wrap := func(p packet) []byte {
			return fromBackend(wrappedReply, stamp{Sender: 1}).around(padded(p.reversed().bytes()), tunnelKeys[0])
		}

		reply := r.segment(20000, 53).asUDP()
		for what, p := range map[string]packet{
			"a reply": reply, "the same again": reply, "a first fragment": reply.as(firstFragment),
			"a later one": r.segment(0, 0).asUDP().as(laterFragment), "a reply probe": r.segment(53, 53),
		} {
			r.expectCounted(t, what, wrap(p), transmit, "unwrapped")
		}
		r.expectCounted(t, "a segment from its port", wrap(r.segment(20000, 53)), drop, "drop_tunnel_malformed")
		r.expectCounted(t, "a datagram from a TCP service's", wrap(r.segment(20000, 80).asUDP()), drop, "drop_tunnel_malformed")
	}
}

func TestDatagramsForAnotherTargetAreMarkedForDNAT(t *testing.T) {
	for _, name := range []string{bpfProgXdplbTc, bpfProgXdplbSteer} {
		for _, f := range families {
			r := newRig(t, name, f)
			plain, steered := r.udpService(freshPort(), taker), r.udpService(freshPort(), taker)
			steered.Target = r.endpoint(hostSelf, freshPort())
			listenUDP(t, plain.Target)
			listenUDP(t, steered.Target)
			r.serve(t, plain, steered)

			for _, piece := range []fragment{whole, firstFragment, laterFragment} {
				for port, want := range map[uint16]bpfPriority{plain.Port: 0, steered.Port: bpfPriorityPRIORITY_STEERED} {
					var skb skbContext
					p := r.segment(20000, port).asUDP().as(piece)
					p.seq = uint32(port)
					must(r.program.Run(&ebpf.RunOptions{Data: p.bytes(), ContextOut: &skb}))
					equal(t, fmt.Sprint("the priority of piece ", piece, " under ", name), skb.priority(), want)
				}
			}
		}
	}
}

func TestTableReadsBackUDPServices(t *testing.T) {
	for _, f := range families {
		r := newRig(t, bpfProgXdplbXdp, f)
		udp := r.udpService(53, soughtOnly, soughtTaker, taker)
		udp.Target, udp.Peers = r.endpoint(hostSelf, 5353), []netip.AddrPort{r.endpoint(hostBackend, 5353)}
		sorted := []table.Service{r.service(53, ready), udp, r.service(80, ready)}
		reversed := slices.Clone(sorted)
		slices.Reverse(reversed)

		r.serve(t, reversed...)
		check(t, r.readLive())
		equal(t, "table", r.Table(), r.table(sorted...))
	}
}
