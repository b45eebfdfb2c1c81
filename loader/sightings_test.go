package loader

import (
	"net/netip"
	"slices"
	"testing"
)

func (r *rig) sightingsOf(service netip.AddrPort) []Sighting {
	return slices.DeleteFunc(must(r.Sightings()), func(s Sighting) bool { return s.Service != service })
}

func TestOnlyACompletedHandshakeMakesAClientKnown(t *testing.T) {
	everywhere(t, func(t *testing.T, r *rig) {
		port := freshPort()
		r.serve(t, r.service(port, ready))
		ack, syn := r.segment(40000, port), r.segment(40001, port).asSYN()
		listener := listen(t, ack.to)
		expect := func(what string, syns, completions uint32) {
			t.Helper()
			equal(t, what, r.sightingsOf(ack.to), []Sighting{{ack.to, ack.from.Addr(), syns, completions}})
		}

		r.observe(t, syn.bytes())
		r.observe(t, syn.bytes())
		r.observe(t, ack.bytes())
		expect("after two SYNs and a stray ACK", 2, 0)

		r.observe(t, open(t, listener, ack, handshaking).bytes())
		expect("after a handshake's last ACK", 0, 1)

		r.observe(t, syn.bytes())
		expect("after another SYN", 1, 1)
	})
}

func TestSelfTestIsNeitherWalkedNorCounted(t *testing.T) {
	everywhere(t, func(t *testing.T, r *rig) {
		port := freshPort()
		r.serve(t, r.service(port, 0, ready))
		syn := r.segment(SelfTestPort, port).asSYN()

		r.expectIgnored(t, "from this node's MAC", syn.sent(hostSelf, hostSelf, markTry).bytes())
		r.expect(t, "from a client's", syn.bytes(), tried(syn, hostSelf+1, 0))
		equal(t, "sightings", r.sightingsOf(syn.to), []Sighting{})
	})
}
