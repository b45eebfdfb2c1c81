package backend

import (
	"net/netip"
	"testing"

	"github.com/xdplb/xdplb/control/sockets"
)

func TestOnlyOtherMachinesOpenConnectionsAreListed(t *testing.T) {
	service, client := netip.MustParseAddrPort("10.0.0.10:6443"), netip.MustParseAddrPort("10.0.0.100:40000")
	census := newCensus([]netip.Addr{service.Addr()})
	census.addSocket(sockets.Connection{Local: service, Remote: client, Open: true})
	census.addSocket(sockets.Connection{Local: service, Remote: netip.MustParseAddrPort("10.0.0.10:40001"), Open: true})
	// A flood can forge any number of handshakes, and each listed client would be sent challenges.
	census.addSocket(sockets.Connection{Local: service, Remote: netip.MustParseAddrPort("10.0.0.101:40002")})

	list := census.Lists[service.Addr()]
	if census.Sockets[service] != 3 || census.TotalOpen() != 2 || list.Len() != 1 {
		t.Fatalf("%d sockets, %d open and %d listed, want 3, 2 and 1", census.Sockets[service], census.TotalOpen(), list.Len())
	}
	if _, listed := list.At(0); listed != client {
		t.Errorf("%s is listed, want %s", listed, client)
	}
}
