package loader

import (
	"encoding/binary"
	"errors"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"

	"github.com/xdplb/xdplb/internal/tunnel"
	"github.com/xdplb/xdplb/loader/table"
)

var (
	tunnelKeys  = tunnel.Keys([][]byte{[]byte("the present key"), []byte("the next key")})
	strangerKey = tunnel.Keys([][]byte{[]byte("another cluster's")})[0]
)

// serveByTunnel has the next member serve, and reaches that over IPv4.
func (r *rig) serveByTunnel(t *testing.T) table.Service {
	t.Helper()
	service := r.service(freshPort(), 0, ready)
	next := r.table(service)
	next.TunnelKeys = tunnelKeys
	next.VIPs[0].Stations[1].Address, next.VIPs[0].Stations[1].TunnelMTU = ipv4.address(hostBackend), 1448
	check(t, r.Commit(next))
	return service
}

func fromBackend(kind uint8, s stamp) envelope {
	return envelope{kind, mac(hostRouter), mac(hostSelf), ipv4.address(hostBackend), ipv4.address(hostSelf), s}
}

func (r *rig) expectCounted(t *testing.T, what string, frame []byte, v verdict, reasons ...Reason) {
	t.Helper()
	got := r.observe(t, frame)
	got.Frame, got.Backends = nil, map[byte]BackendCounters{}
	equal(t, what, got, unchanged(v, nil, reasons...))
}

func TestTheTunnelAdmitsOnlyMembersFreshPacketsForAService(t *testing.T) {
	everywhere(t, func(t *testing.T, r *rig) {
		service := r.serveByTunnel(t)
		try := r.segment(20000, service.Port).sent(hostBackend, hostSelf, markTry)
		try.payload = []byte("more than fits the padding")
		var serial uint16
		wrap := func(p []byte, key table.TunnelKey, epoch uint32) []byte {
			serial++
			return fromBackend(wrappedStep, stamp{serial, 1, epoch}).around(p, key)
		}
		expectMissed := func(what string, frame []byte) {
			t.Helper()
			r.expectCounted(t, what, frame, transmit, "unwrapped", "miss_no_socket", "wrapped")
		}

		first := wrap(try.bytes(), tunnelKeys[0], 10)
		expectMissed("a try", first)
		expectMissed("one under the second key", wrap(try.bytes(), tunnelKeys[1], 10))
		expectMissed("one that was overtaken", wrap(try.bytes(), tunnelKeys[0], 9))
		r.expectCounted(t, "the first again", first, drop, "drop_tunnel_replayed")
		r.expectCounted(t, "an old one", wrap(try.bytes(), tunnelKeys[0], 8), drop, "drop_tunnel_replayed")
		r.expectCounted(t, "another key's", wrap(try.bytes(), strangerKey, 10), drop, "drop_tunnel_forged")

		const outerSource, stampAt, innerAt = ethernetSize + 15, ethernetSize + 28 + 6, ethernetSize + 28 + tunnelHeaderSize
		for what, offset := range map[string]int{
			"sender": outerSource, "serial": stampAt, "epoch": stampAt + 6, "client": innerAt + 15, "port": innerAt + r.headerSize() + 3,
		} {
			changed := wrap(try.bytes(), tunnelKeys[0], 10)
			changed[offset]++
			r.expectCounted(t, "one with another "+what, changed, drop, "drop_tunnel_forged")
		}

		forHost, unmarked := try, try
		forHost.to, unmarked.ttl = r.endpoint(hostSelf, 22), 64
		whole := wrap(try.bytes(), tunnelKeys[0], 10)
		for what, frame := range map[string][]byte{
			"nested":          wrap(wrap(try.bytes(), tunnelKeys[0], 10), tunnelKeys[0], 10),
			"for the host":    wrap(forHost.bytes(), tunnelKeys[0], 10),
			"without a mark":  wrap(unmarked.bytes(), tunnelKeys[0], 10),
			"one byte short":  whole[:len(whole)-1],
			"cut in a header": whole[:innerAt+10],
		} {
			r.expectCounted(t, what, frame, drop, "drop_tunnel_malformed")
		}

		slot := uint32(golden >> 54)
		check(t, r.maps.TunnelSenders.Put(slot, bpfSender{Latest: 1<<32 | 10}))
		r.expectCounted(t, "one of an epoch that began long ago", wrap(try.bytes(), tunnelKeys[0], 10), drop, "drop_tunnel_replayed")
		expectMissed("one of the next", wrap(try.bytes(), tunnelKeys[0], 11))

		// Whatever listens there, it is no service.
		otherPort := r.segment(20000, freshPort()).asSYN().sent(hostBackend, hostSelf, markTry+8)
		listen(t, otherPort.to)
		expectMissed("a SYN for another port of the VIP", wrap(otherPort.bytes(), tunnelKeys[0], 11))
	})
}

func TestADataplaneUnwrapsTheAgentsProbes(t *testing.T) {
	everywhere(t, func(t *testing.T, r *rig) {
		try := r.segment(20000, r.serveByTunnel(t).Port).sent(hostBackend, hostSelf, markTry).bytes()
		for _, outer := range families {
			e := tunnel.Envelope{Kind: tunnel.Step, From: outer.address(hostBackend), To: outer.address(hostSelf), Sender: 7, SentAt: time.Hour}
			header := outer.datagram(hostSelf, nil).bytes()[:ethernetSize]
			frame := slices.Concat(header, e.Wrap(tunnelKeys[0], try[ethernetSize:]))
			r.expectCounted(t, "a probe over "+string(outer), frame, transmit, "unwrapped", "miss_no_socket", "wrapped")
		}
	})
}

func TestEgressFitsRepliesToTheTunnel(t *testing.T) {
	for _, f := range families {
		r := newRig(t, bpfProgXdplbEgress, f)
		service := r.serveByTunnel(t)
		answer := func(port, mss uint16) packet {
			p := r.segment(20000, port).sent(hostSelf, hostRouter, 64)
			p.from, p.to, p.syn, p.mss = p.to, p.from, true, mss
			return p
		}
		fitting := uint16(1448 - f.headerSize() - 20)
		r.expect(t, "a SYN+ACK", answer(service.Port, 1460).bytes(), unchanged(pass, answer(service.Port, fitting).bytes()))
		r.expectIgnored(t, "one that fits", answer(service.Port, 1000).bytes())
		r.expectIgnored(t, "one from another port", answer(22, 1460).bytes())

		next := r.Table()
		next.VIPs[0].ReplyVia = table.Tunnel{Address: ipv6.address(hostBackend), MAC: mac(hostBackend), MTU: 1428}
		check(t, r.Commit(next))
		got := r.observe(t, answer(service.Port, 1460).bytes())
		chosen, _, _ := readEnvelope(got.Frame)
		want := envelope{wrappedReply, mac(hostSelf), mac(hostBackend), ipv6.address(hostSelf), ipv6.address(hostBackend), chosen.stamp}
		equal(t, "a reply by the holder", got, unchanged(pass, want.around(answer(service.Port, fitting).bytes(), tunnelKeys[0]), "wrapped"))
	}
}

// Some drivers leave all that follows the UDP header of a large frame outside the linear part.
func TestAWrappedReplyIsFoundBehindXDPWhereverItLies(t *testing.T) {
	r := newRig(t, bpfProgXdplbSteer, ipv4)
	reply := r.segment(20000, r.serveByTunnel(t).Port)
	reply.from, reply.to, reply.payload = reply.to, reply.from, make([]byte, 1000)
	frame := fromBackend(wrappedReply, stamp{Sender: 1}).around(reply.bytes(), tunnelKeys[0])

	// It is struct __sk_buff up to data_end, which gives the size of the linear part.
	context := [21]uint32{20: ethernetSize + 20 + udpSize}
	code, err := r.program.Run(&ebpf.RunOptions{Data: frame, Context: context})
	if errors.Is(err, unix.EINVAL) {
		t.Skip("this kernel makes only linear test packets")
	}
	check(t, err)
	equal(t, "the verdict", verdicts[bpfProgXdplbTc][int32(code)], transmit)
}

// The vector of docs/development/wire.md.
func TestTunnelTag(t *testing.T) {
	inner := ipv4.segment(40000, 6443).sent(hostSelf, hostBackend, markTry)
	inner.from = netip.MustParseAddrPort("198.51.100.7:40000")
	e := envelope{kind: wrappedStep, from: ipv4.address(hostSelf), to: ipv4.address(hostBackend), stamp: stamp{1, 2, 3}}
	_, header, _ := readEnvelope(e.around(inner.bytes(), tunnel.Keys([][]byte{make([]byte, 32)})[0]))
	equal(t, "the tag", binary.LittleEndian.Uint64(header[16:]), uint64(0xde3891f6e625cc9b))
}
