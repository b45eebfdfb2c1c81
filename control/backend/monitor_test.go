package backend

import (
	"net/netip"
	"strings"
	"testing"
)

func TestWhereConnectionsAndChecksGo(t *testing.T) {
	vip, own, previous := netip.MustParseAddr("10.0.0.10"), netip.MustParseAddr("10.0.0.11"), netip.MustParseAddr("10.1.0.1")
	const none = "invalid IP"

	for listening, want := range map[string]struct{ connections, checks string }{
		"":                      {none, "10.1.0.1"},
		"0.0.0.0":               {"0.0.0.0", "10.0.0.11"},
		"::":                    {none, "10.0.0.11"},
		"127.0.0.1":             {none, "127.0.0.1"},
		"10.0.0.10":             {"10.0.0.10", "10.1.0.1"},
		"10.0.0.11 10.0.0.2":    {"10.0.0.11", "10.0.0.11"},
		"10.0.0.2 10.0.0.11":    {"10.0.0.11", "10.0.0.11"},
		"172.16.0.9 172.16.0.1": {"172.16.0.1", "172.16.0.1"},
	} {
		var addresses []netip.Addr
		for text := range strings.FieldsSeq(listening) {
			addresses = append(addresses, netip.MustParseAddr(text))
		}
		connections, checks := listenerFor(addresses, vip, own), checkAddress(addresses, vip, own, previous)
		if connections.String() != want.connections || checks.String() != want.checks {
			t.Errorf("listening on %q: connections go to %s and checks to %s, want %v", listening, connections, checks, want)
		}
	}
}
