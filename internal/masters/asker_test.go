package masters

import (
	"net"
	"net/netip"
	"slices"
	"testing"

	"github.com/xdplb/xdplb/control/config"
)

// Each reply here is truly signed, and would be believed if it came as it should.
func TestOnlyTheFirstReplyFromTheMachineThatWasAskedCounts(t *testing.T) {
	master, err := net.ListenUDP("udp", &net.UDPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		t.Fatal(err)
	}
	defer master.Close()
	asked := netip.MustParseAddrPort(master.LocalAddr().String())
	cfg := configWith("")
	cfg.Peers = []config.Peer{{Address: asked.Addr()}}
	memory := Memory{}.For(cfg)
	memory.Services[api] = Record{Keys: []PublicKey{newSigner([][]byte{cipherKey}).key}}

	a := NewAsker(memory)
	a.port = asked.Port()
	a.follow(Request{Config: cfg, Peers: []netip.Addr{asked.Addr()}})
	a.ask(master)
	buffer := make([]byte, maxDatagram)
	size, err := master.Read(buffer)
	if err != nil {
		t.Fatal(err)
	}

	forged := answererOf(api, following(api, 9))
	a.hear(master, reply{netip.AddrPortFrom(asked.Addr().Next(), asked.Port()), forged.Answer(buffer[:size])})
	a.hear(master, reply{netip.AddrPortFrom(asked.Addr(), asked.Port()+1), forged.Answer(buffer[:size])})
	a.hear(master, reply{asked, forged.Answer(question{service: api}.encode())})
	a.hear(master, reply{asked, answererOf(api, following(api, 1)).Answer(buffer[:size])})
	a.hear(master, reply{asked, forged.Answer(buffer[:size])})
	if got := (<-a.Found).Memory.Services[api].Masters; !slices.Equal(got, []netip.Addr{api.VIP.Next()}) {
		t.Errorf("the masters are %v", got)
	}
}

func TestAMistakenEditOfPeersCanBeTakenBack(t *testing.T) {
	a := NewAsker(exampleMemory())
	for _, edit := range []struct{ peers, masters string }{{"ab", "cd"}, {"x", ""}, {"ab", "cd"}} {
		a.follow(Request{Config: configWith(edit.peers)})
		a.publish()
		if got := (<-a.Found).Memory.Services[api].Masters; !slices.Equal(got, addressesOf(edit.masters)) {
			t.Errorf("with the peers %s the masters are %v", edit.peers, got)
		}
	}
}
