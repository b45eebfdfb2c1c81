package config

import (
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
)

func withNeighbors(list string) string {
	return "bgp: {localAS: 4200000001, neighbors: [" + list + "]}\nvips: [{address: 10.9.0.10, announceBy: bgp}]"
}

func TestNeighborsAreReadAndPrinted(t *testing.T) {
	const hold = 9 * time.Second
	schema := compileSchema(t, "")
	for entry, want := range map[string]Neighbor{
		"address: Gateway":                    {Gateway: GatewayAny, HoldTime: hold},
		"interface: eth1, holdTime: 1m":       {Interface: "eth1", HoldTime: time.Minute},
		"address: 'fe80::1', interface: eth1": {Address: netip.MustParseAddr("fe80::1"), Interface: "eth1", HoldTime: hold},
		"address: gateway6, bfd: {}":          {Gateway: GatewayIPv6, HoldTime: hold, BFD: BFD{50 * time.Millisecond, 3, 2 * time.Minute}},
		"address: 10.0.0.1, remoteAS: 65000, passwordFile: /p, multihop: yes, sourceAddress: 10.3.0.0/24, communities: ['1:2', '3:4:5', no-export]": {
			Address: netip.MustParseAddr("10.0.0.1"), RemoteAS: 65000, PasswordFile: "/p", HoldTime: hold, Multihop: true,
			SourceAddress: netip.MustParsePrefix("10.3.0.0/24"),
			Communities:   []Community{{Numbers: [3]uint32{1, 2}}, {[3]uint32{3, 4, 5}, true}, {Numbers: [3]uint32{0xffff, 0xff01}}},
		},
	} {
		cfg := mustParse(t, withNeighbors("{"+entry+"}"))
		if diff := cmp.Diff(BGP{4200000001, []Neighbor{want}}, cfg.BGP, cmpopts.EquateComparable(netip.Addr{}, netip.Prefix{})); diff != "" {
			t.Errorf("%s:\n%s", entry, diff)
		}
		assertLoadsAgain(t, cfg)
		printed, err := cfg.YAML()
		if err == nil {
			err = validate(t, schema, string(printed))
		}
		if err != nil {
			t.Errorf("%s: %v", entry, err)
		}
	}
}

func TestMistakesUnderBGPAreExplained(t *testing.T) {
	for text, want := range map[string]string{
		withNeighbors(""): "no router to tell",
		"bgp: {neighbors: [address: gateway]}\nvips: [{address: 10.9.0.10, announceBy: bgp}]": "--bgp-local-as",
		withNeighbors("{remoteAS: 1}"):                                "has no address",
		withNeighbors("address: gateway, address: gateway"):           "listed twice",
		withNeighbors("address: 10.9.0.10"):                           "is a VIP",
		withNeighbors("address: 'fe80::1'"):                           "add the interface",
		withNeighbors("{address: 10.0.0.1, interface: eth0}"):         "remove one of the two",
		withNeighbors("{address: gateway, multihop: true}"):           "own link",
		withNeighbors("{address: gateway, remoteAS: 23456}"):          "the real one",
		withNeighbors("{address: gateway, holdTime: 2s}"):             "3s or more",
		withNeighbors("{address: gateway, communities: ['70000:1']}"): "not a community",
		withNeighbors("{address: gateway, bfd: {interval: 5ms}}"):     "10ms or more",
		withNeighbors("{address: gateway, password: hunter2}"):        "passwordFile",
	} {
		if _, err := (Source{}).Parse([]byte(text)); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%s: got %v, want %q", text, err, want)
		}
	}
}

func TestAPasswordReadsAsItWasTyped(t *testing.T) {
	path := filepath.Join(t.TempDir(), "bgp")
	for content, want := range map[string]string{
		"a secret": "a secret", "\uFEFFa secret\r\n": "a secret", "\xff\xfea\x00b\x00\r\x00\n\x00": "ab",
		"": "", "two\nsecrets": "", strings.Repeat("secret", 14): "",
	} {
		if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
		got, err := ReadPassword(path)
		if string(got) != want || (err == nil) != (want != "") || err != nil && strings.Contains(err.Error(), "secret") {
			t.Errorf("%q: got %q and %v", content, got, err)
		}
	}
}
