package config

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"time"
	"unicode"
	"unicode/utf16"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"github.com/xdplb/xdplb/loader/table"
)

// full sets every key to something other than its default, but for those in announcing_test.go.
const full = `keyFile: /srv/key
interface: bond0
attach: tc
priority: 0
role: client
peers: [10.0.0.11, cp2.example.com]
probeInterval: 50ms
goneAfter: 1m30s
metricsAddress: "[::]:9100"
vips:
  - address: fd00::a
    interface: eth1
    forwarding: direct
    announce: false
    onConflict: claim
    otherPorts: drop
    services:
      - name: api
        port: 443
        targetPort: 6443
        backends: []
        check:
          type: https
          path: /livez?exclude=etcd
          port: 8443
          interval: 2s
          timeout: 3s
          rise: 5
          fall: 3
          caFile: /pki/ca.crt
          certFile: /pki/client.crt
          keyFile: /pki/client.key
          tokenFile: /pki/token
      - port: 9345
  - address: 10.0.0.10
`

func parse(text string) (Config, error) {
	return Source{Path: "/etc/lb/c.yaml"}.Parse([]byte(text))
}

func mustParse(t *testing.T, text string) Config {
	t.Helper()
	cfg, err := parse(text)
	if err != nil {
		t.Fatal(err)
	}
	return cfg
}

// spelledOut allows for the warnings that end when a default is named.
var spelledOut = cmpopts.IgnoreFields(Check{}, "Overlooked")

func assertSame(t *testing.T, want, got Config, options ...cmp.Option) {
	t.Helper()
	if diff := cmp.Diff(want, got, cmpopts.EquateComparable(netip.Addr{}, netip.AddrPort{}, netip.Prefix{}), cmp.Options(options)); diff != "" {
		t.Errorf("config differs (-want +got):\n%s", diff)
	}
}

func asUTF16(order binary.AppendByteOrder, text string) string {
	var encoded []byte
	for _, unit := range utf16.Encode([]rune(text)) {
		encoded = order.AppendUint16(encoded, unit)
	}
	return string(encoded)
}

func TestEveryKeyIsRead(t *testing.T) {
	const interval = 500 * time.Millisecond
	assertSame(t, Config{
		KeyFile: "/srv/key", Interface: "bond0", Attach: AttachTC, Priority: 0, Role: RoleClient,
		Peers:         []Peer{{Address: netip.MustParseAddr("10.0.0.11")}, {Name: "cp2.example.com"}},
		ProbeInterval: 50 * time.Millisecond, GoneAfter: 90 * time.Second,
		MetricsAddress: netip.MustParseAddrPort("[::]:9100"),
		VIPs: []VIP{{
			Address: netip.MustParseAddr("fd00::a"), Interface: "eth1", Forwarding: ForwardingDirect, AnnounceBy: AnnounceByARP,
			OnConflict: ConflictClaim, OtherPorts: OtherPortsDrop,
			Services: []Service{
				{"api", 443, table.TCP, 6443, Check{
					Type: CheckHTTPS, Path: "/livez?exclude=etcd", Port: 8443, Interval: 2 * time.Second, Timeout: 3 * time.Second, Rise: 5, Fall: 3,
					CAFile: "/pki/ca.crt", CertFile: "/pki/client.crt", KeyFile: "/pki/client.key", TokenFile: "/pki/token",
				}, nil, false},
				{"tcp-9345", 9345, table.TCP, 9345, Check{Type: CheckTCP, Port: 9345, Interval: interval, Timeout: time.Second}, nil, false},
			},
		}, {
			Address: netip.MustParseAddr("10.0.0.10"), Interface: "bond0", Forwarding: ForwardingAuto, Announce: true,
			AnnounceBy: AnnounceByARP, OnConflict: ConflictWait, OtherPorts: OtherPortsHolder,
			Services: []Service{
				{"kube-apiserver", 6443, table.TCP, 6443, Check{Type: CheckHTTPS, Path: "/readyz", Port: 6443, Interval: interval, Timeout: time.Second}, nil, false},
			},
		}},
	}, mustParse(t, full))
}

func edited(oldNew ...string) string {
	return strings.NewReplacer(oldNew...).Replace(full)
}

var spellings = map[string]string{
	"byte order mark":       byteOrderMark + full,
	"CRLF":                  edited("\n", "\r\n"),
	"CR":                    edited("\n", "\r"),
	"PowerShell":            asUTF16(binary.LittleEndian, byteOrderMark+edited("\n", "\r\n")),
	"big-endian UTF-16":     asUTF16(binary.BigEndian, byteOrderMark+full),
	"UTF-16 without a mark": asUTF16(binary.LittleEndian, full),
	"document markers":      "---\n" + full + "---\n# nothing more\n",
	"quoted scalars":        edited(": 443", `: "443"`, "false", "'false'"),
	"capitals":              edited("https", "HTTPS", "fd00::a", "FD00:0::A", "cp2", "CP2", "50ms", "50 MS", "false", "No"),
	"host prefixes":         edited("fd00::a", "fd00::a/128", "10.0.0.10", "10.0.0.10/32"),
	"relative path":         edited("/srv/key", "../../srv/key"),
	"keys without values":   full + "    services:\n    interface: ''\n",
	"alias":                 edited("bond0", "&nic bond0") + "    interface: *nic\n",
	"merge keys":            edited("- port: 9345", "- {<<: [{port: 1, targetPort: 9345}, {targetPort: 2}], port: 9345}"),
}

func TestSpellingsMeanTheSame(t *testing.T) {
	want := mustParse(t, full)
	for name, text := range spellings {
		t.Run(name, func(t *testing.T) { assertSame(t, want, mustParse(t, text)) })
	}
}

const oneVIP = "vips:\n- address: 10.0.0.10\n"

func withAddress(address string) string { return "vips:\n- address: " + address }
func withServices(lines string) string  { return oneVIP + "  services:\n" + lines }
func withCheck(check string) string     { return withServices("  - check: " + check) }

// numbered repeats format, which holds one %d, for 1 to n.
func numbered(format string, n int) string {
	var text strings.Builder
	for i := range n {
		fmt.Fprintf(&text, format, i+1)
	}
	return text.String()
}

// mergeBomb expands to 9^12 mappings, all of them valid.
func mergeBomb() string {
	bomb := "<<:\n- &a0 {priority: 1}\n"
	for i := range 12 {
		bomb += fmt.Sprintf("- &a%d {<<: [%s]}\n", i+1, strings.Repeat(fmt.Sprintf("*a%d,", i), 9))
	}
	return bomb
}

var mistakes = []struct {
	text string
	line int
	want string
}{
	{"", 0, "no VIP is given"},
	{"\nvips: []", 2, "no VIP is given"},
	{"10.0.0.10", 1, "expected keys and values"},
	{"vips: 10.0.0.10", 1, "expected a list"},
	{"vips:\n- 10.0.0.10", 2, `such as "address: 10.0.0.10"`},
	{"vips:\n- announce: true", 2, "has no address"},
	{oneVIP + "-", 3, "an entry is empty"},
	{oneVIP + "weight: 0", 3, "from 1 to 1000"},
	{oneVIP + "weight: 1001", 3, "from 1 to 1000"},
	{"vips: [{address: 10.0.0.10, services: [balance: least]}]", 1, "use one of hash, load"},
	{"vips: [{address: 10.0.0.10, forwarding: none, services: [balance: load]}]", 1, "use hash"},
	{oneVIP + "priorty: 1", 3, `unknown key "priorty"; did you mean "priority"?`},
	{oneVIP + "KEY_FILE: /k", 3, `did you mean "keyFile"?`},
	{oneVIP + "services: []", 3, "it belongs in an entry of vips"},
	{oneVIP + "router: 51", 3, "the keys at the top level are keyFile,"},
	{withCheck("{type:https}"), 4, "put a space after the colon"},
	{oneVIP + `"\e[2J\nx": 1`, 3, `unknown key "\x1b[2J\nx"`},
	{oneVIP + "vips: []", 3, "repeats the key on line 1"},
	{"vips:\n\t- address: 10.0.0.10", 2, "a tab indents this line"},
	{oneVIP + "\tannounce: true", 3, "a tab indents this line"},
	{oneVIP + "\u00a0 announce: true", 3, "use plain spaces"},
	{oneVIP + "   announce: true", 3, "not valid YAML"},
	{edited("      - port: 9345", "     - port: 9345"), 34, "not valid YAML"},
	{oneVIP + "peers: [cp1, cp2\nattach: tc", 3, "not valid YAML"},
	{oneVIP + "interface: *nic\nattach: tc", 3, "unknown anchor"},
	{withAddress("fd00::"), 2, "starts or ends with a colon"},
	{"```yaml\n" + oneVIP + "```", 1, "not valid YAML"},
	{oneVIP + "# caf\xe9", 3, "not UTF-8"},
	{asUTF16(binary.LittleEndian, byteOrderMark+oneVIP) + "\n", 0, "half a character"},
	{oneVIP + "---\n" + oneVIP, 3, "a second YAML document"},
	{mergeBomb(), 3, "aliases expand"},
	{"&self {<<: *self}", 1, "aliases expand"},
	{oneVIP + "keyFile: " + strings.Repeat("k", maxValueSize+1), 3, "longer than the limit"},
	{oneVIP + "keyFile: " + strings.Repeat("k", maxValueSize), 3, "the full path is longer"},
	{oneVIP + "keyFile: ~/key", 3, "write the full path"},
	{oneVIP + "goneAfter: 2", 3, `"2" has no unit; write "2ms" or "2s"`},
	{oneVIP + "goneAfter: soon", 3, "not a duration"},
	{oneVIP + "probeInterval: -1s", 3, "out of range"},
	{oneVIP + "probeInterval: 1s", 3, "more than 3 times probeInterval"},
	{oneVIP + "priority: 256", 3, "from 0 to 255"},
	{oneVIP + "attach: xdp", 3, "use one of auto, native, generic, tc"},
	{oneVIP + "interface: eth0:1", 3, "cannot name an interface"},
	{oneVIP + "role: client", 3, "list them in peers"},
	{oneVIP + "metricsAddress: localhost:7462", 3, "write 127.0.0.1:7462"},
	{oneVIP + "metricsAddress: 0.0.0.0:7460", 3, "members talk to each other on port 7460"},
	{oneVIP + "metricsAddress: 0.0.0.0:6443", 2, "that of metricsAddress"},
	{oneVIP + "peers:\n- 10.0.0.11\n- 10.0.0.10", 5, "10.0.0.10 is a VIP"},
	{oneVIP + "peers: [cp1, CP1]", 3, "cp1 is listed twice"},
	{oneVIP + "peers: [10.0.11]", 3, "not an IP address"},
	{oneVIP + "peers: ['cp1:7460']", 3, "has a port"},
	{oneVIP + "peers: [cp1 cp2]", 3, "not an address or a DNS name"},
	{oneVIP + "peers:\n" + numbered("- cp%d\n", 65), 68, "the limit is 64"},
	{withAddress("010.0.0.10"), 2, "leading zero"},
	{withAddress("10.0.0.10/24"), 2, "write 10.0.0.10"},
	{withAddress("10.0.0.0/24"), 2, "is a network"},
	{withAddress("::ffff:10.0.0.10"), 2, "write 10.0.0.10"},
	{withAddress("10.0.0.10:6443"), 2, "has a port"},
	{withAddress("api.example.com"), 2, "not an IP address"},
	{withAddress("224.0.0.18"), 2, "multicast"},
	{withAddress("::1"), 2, "loopback"},
	{withAddress("::10.0.0.10"), 2, "reserved"},
	{withAddress("fe80::1"), 2, "tied to one link"},
	{withAddress("0.0.0.0"), 2, "no single machine"},
	{withAddress("255.255.255.255"), 2, "no single machine"},
	{oneVIP + "- address: 10.0.0.10/32", 3, "listed twice"},
	{"vips:\n" + numbered("- address: 10.0.0.%d\n", 17), 18, "the limit is 16"},
	{oneVIP + "  announce: maybe", 3, "use true or false"},
	{oneVIP + "  forwarding: direct\n  services:\n  - backends: [cp1]", 5, "use auto or nat"},
	{oneVIP + "  forwarding: none\n  announce: false", 4, "remove one of the two"},
	{oneVIP + "  services: []", 3, "the list is empty"},
	{withServices("  - backends: ['fd00::11']"), 4, "not of the family"},
	{withServices("  - backends: [10.0.0.10]"), 4, "is a VIP"},
	{withServices("  - backends: [10.0.0.9]") + "\n- address: 10.0.0.9", 5, "also a backend"},
	{withServices("  - backends:\n" + numbered("    - 10.0.1.%d\n", 31)), 2, "the limit is 30"},
	{withServices("  - port: 0"), 4, "from 1 to 65535"},
	{withServices("  - port: 65536"), 4, "from 1 to 65535"},
	{withServices("  - port: 0443"), 4, "write 443"},
	{withServices("  - port: 7460"), 4, "members talk to each other"},
	{withServices("  - targetPort: 7461"), 4, "members talk to each other"},
	{withServices("  - name: a b"), 4, "cannot name a service"},
	{withServices("  - name: a\n  - name: b"), 5, "port 6443 is already that of service a"},
	{withServices("  - name: a\n  - {name: a, port: 80}"), 5, "two services named a"},
	{withServices(numbered("  - port: %d\n", 64)) + "- address: 10.0.0.20", 68, "the limit over all VIPs is 64"},
	{withCheck("{path: /readyz}"), 4, "type tcp has no use for it"},
	{withCheck("{type: http, caFile: /ca}"), 4, "type http has no use for it"},
	{withCheck("{type: https, path: readyz}"), 4, "start with /"},
	{withCheck("{type: https, certFile: /c}"), 4, "both certFile and keyFile"},
	{"role: client\n" + withCheck("{type: https, tokenFile: /t}"), 5, "not verified"},
}

func TestMistakesAreLocatedAndExplained(t *testing.T) {
	for _, m := range mistakes {
		_, err := parse(m.text)
		located, ok := errors.AsType[*Error](err)
		if !ok || located.Line != m.line || !strings.Contains(err.Error(), m.want) {
			t.Errorf("%.200q:\n got %v\nwant line %d with %q", m.text, err, m.line, m.want)
		}
	}
}

func TestLargestConfigIsAccepted(t *testing.T) {
	cfg := mustParse(t, "peers:\n"+numbered("- cp%d\n", MaxPeers)+"vips:\n"+
		numbered("- {address: 10.0.0.%d, services: [{port: 1}, {port: 2}, {port: 3}, {port: 4}]}\n", MaxVIPs))
	assertLoadsAgain(t, cfg)
}

func assertLoadsAgain(t *testing.T, cfg Config) {
	t.Helper()
	asYAML, yamlErr := cfg.YAML()
	asJSON, jsonErr := json.MarshalIndent(cfg, "", "\t")
	asFile, fileErr := cfg.File()
	if err := errors.Join(yamlErr, jsonErr, fileErr); err != nil {
		t.Fatal(err)
	}
	assertSame(t, cfg, mustParse(t, string(asFile)))
	assertSame(t, cfg, mustParse(t, string(asYAML)), spelledOut)
	assertSame(t, cfg, mustParse(t, string(asJSON)), spelledOut)
}

// FuzzParse holds that any input gives either one bounded line of error, or a config that survives being printed.
func FuzzParse(f *testing.F) {
	for _, text := range spellings {
		f.Add(text)
	}
	for _, m := range mistakes {
		f.Add(m.text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		cfg, err := parse(text)
		if err == nil {
			assertLoadsAgain(t, cfg)
		} else if message := err.Error(); len(message) > 1024 || strings.ContainsFunc(message, unicode.IsControl) {
			t.Errorf("the error is not one short line: %q", message)
		}
	})
}
