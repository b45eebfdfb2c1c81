package table

import (
	"net/netip"
	"slices"
	"testing"
)

func TestPortIDsReadAndSort(t *testing.T) {
	ports := []PortID{{443, TCP}, {53, UDP}, {53, TCP}}
	slices.SortFunc(ports, PortID.Compare)
	for i, want := range []string{"53", "53/udp", "443"} {
		if got := ports[i].String(); got != want {
			t.Errorf("port %d is %s, want %s", i, got, want)
		}
	}
}

func TestServiceIDText(t *testing.T) {
	ipv4, ipv6 := netip.MustParseAddrPort("10.0.0.10:53"), netip.MustParseAddrPort("[fd00::10]:53")
	for want, spellings := range map[ServiceID][]string{
		TCP.At(ipv4): {"10.0.0.10:53", "10.0.0.10:53/tcp"},
		UDP.At(ipv4): {"10.0.0.10:53/udp", "10.0.0.10:53/UDP", "[::ffff:10.0.0.10]:53/udp"},
		TCP.At(ipv6): {"[fd00::10]:53"},
		UDP.At(ipv6): {"[fd00::10]:53/udp", "[fd00::10%eth0]:53/udp"},
	} {
		if text, err := want.MarshalText(); err != nil || string(text) != spellings[0] {
			t.Errorf("%s is written as %s, %v", spellings[0], text, err)
		}
		for _, text := range spellings {
			var got ServiceID
			if err := got.UnmarshalText([]byte(text)); err != nil || got != want {
				t.Errorf("%s is read as %v, %v", text, got, err)
			}
		}
	}
}

func TestServiceIDRejectsOtherText(t *testing.T) {
	for _, text := range []string{"53/udp", "10.0.0.10/udp", "10.0.0.10:53/", "10.0.0.10:53/sctp", "10.0.0.10:53/udp/udp", "10.0.0.10:65536/udp"} {
		var got ServiceID
		if err := got.UnmarshalText([]byte(text)); err == nil || got.IsValid() {
			t.Errorf("%q is read as %v, %v", text, got, err)
		}
	}
}
