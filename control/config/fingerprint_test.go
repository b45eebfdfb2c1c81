package config

import (
	"net/netip"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/xdplb/xdplb/loader/table"
)

func TestFingerprintCoversOnlySharedSettings(t *testing.T) {
	want := mustParse(t, full).Fingerprint()
	same := []string{
		edited("/srv", "/etc", "/pki", "/tls", "bond0", "eth0", "eth1", "eth2", "attach: tc", "", "priority: 0", "",
			"role: client", "", "cp2", "cp3", "9100", "9101"),
		edited("  - address: 10.0.0.10\n", "", "vips:\n", "vips:\n  - address: 10.0.0.10\n"),
		edited("      - port: 9345\n", "", "services:\n", "services:\n      - port: 9345\n"),
	}
	for _, text := range same {
		if got := mustParse(t, text).Fingerprint(); got != want {
			t.Errorf("fingerprint %s, want %s, for:\n%s", got, want, text)
		}
	}
	for from, to := range map[string]string{
		"50ms": "60ms", "1m30s": "1m", "fd00::a": "fd00::b", "direct": "auto", "false": "true", "claim": "wait",
		"name: api": "name: web", ": 443": ": 444", "6443": "6444", "livez": "readyz", "8443": "8444", ": 2s": ": 4s",
		": 3s": ": 4s", "port: 9345": "{port: 9345, check: {type: none}}",
	} {
		if mustParse(t, edited(from, to)).Fingerprint() == want {
			t.Errorf("changing %q to %q left the fingerprint alone", from, to)
		}
	}
}

const listed = `vips:
  - address: 10.0.0.10
    services:
      - {port: 80, backends: [10.0.0.21, web.example.com]}
      - {port: 443, backends: [10.0.0.22]}
`

func TestFingerprintKnowsWhichServiceHasWhichBackends(t *testing.T) {
	want := mustParse(t, listed).Fingerprint()
	for name, row := range map[string]struct {
		edits []string
		same  bool
	}{
		"another order":        {[]string{"10.0.0.21, web.example.com", "WEB.example.com, 10.0.0.21"}, true},
		"one fewer":            {[]string{", web.example.com", ""}, false},
		"none":                 {[]string{"10.0.0.22", ""}, false},
		"two services swapped": {[]string{".21", ".22", ".22", ".21"}, false},
	} {
		got := mustParse(t, strings.NewReplacer(row.edits...).Replace(listed)).Fingerprint()
		if (got == want) != row.same {
			t.Errorf("%s: the fingerprint went from %s to %s", name, want, got)
		}
	}
}

// The digits are from the first release's `xdplb config check`, which was given the files without otherPorts, rise and fall.
func TestReleasedFingerprintIsTheReleasesOwn(t *testing.T) {
	for name, row := range map[string]struct {
		text, want string
		complete   bool
	}{
		"every released key":           {edited("    otherPorts: drop\n", "", "          rise: 5\n          fall: 3\n", ""), "d38fcb16", true},
		"later keys at their defaults": {edited("otherPorts: drop", "otherPorts: holder", "rise: 5", "rise: 2", "fall: 3", "fall: 1"), "d38fcb16", true},
		"other ports dropped":          {edited("rise: 5", "rise: 2", "fall: 3", "fall: 1"), "d38fcb16", false},
		"other thresholds":             {edited("otherPorts: drop", "otherPorts: holder"), "d38fcb16", false},
		"backends":                     {listed, "3ecacc7b", false},
	} {
		cfg := mustParse(t, row.text)
		if got := cfg.ReleasedFingerprint(); got != row.want {
			t.Errorf("%s: the released fingerprint is %s, want %s", name, got, row.want)
		}
		if got := cfg.Fingerprint(); (got == row.want) != row.complete {
			t.Errorf("%s: the fingerprint is %s, and the released one %s", name, got, row.want)
		}
	}
}

// localFields are those that may differ between the nodes of a cluster, beside all under BGP.
var localFields = []string{
	"KeyFile", "KeyFrom", "Interface", "Attach", "Priority", "Weight", "Role", "Peers.Address", "Peers.Name", "MetricsAddress", "VIPs.Interface",
	"VIPs.RouteTable", "VIPs.Notify.Command", "VIPs.Notify.URL", "VIPs.Notify.CAFile", "VIPs.Notify.TokenFile", "VIPs.Notify.Timeout", "VIPs.Notify.Interval",
	"VIPs.Services.Check.CAFile", "VIPs.Services.Check.CertFile", "VIPs.Services.Check.KeyFile", "VIPs.Services.Check.TokenFile",
	"VIPs.Services.Check.Overlooked",
}

func TestEveryFieldIsInTheFingerprintOrLocal(t *testing.T) {
	var cfg Config
	var fields []string
	visitFields("", reflect.ValueOf(&cfg).Elem(), func(path string, field reflect.Value) {
		fields = append(fields, path)
		before := cfg.Fingerprint()
		setExample(t, path, field)
		counts := cfg.Fingerprint() != before
		field.SetZero()

		switch local := slices.Contains(localFields, path) || strings.HasPrefix(path, "BGP."); {
		case counts && local:
			t.Errorf("%s may differ between nodes, but it changes the fingerprint", path)
		case !counts && !local:
			t.Errorf("the fingerprint ignores %s: add it to laterFacts, or to localFields if nodes may differ in it", path)
		}
	})
	for _, path := range localFields {
		if !slices.Contains(fields, path) {
			t.Errorf("localFields has %s, which is no field", path)
		}
	}
}

// visitFields goes through this package's structs, and gives every list one element on the way.
func visitFields(path string, value reflect.Value, visit func(path string, field reflect.Value)) {
	isOwn := value.Type().PkgPath() == reflect.TypeFor[Config]().PkgPath()
	switch {
	case value.Kind() == reflect.Slice:
		value.Set(reflect.MakeSlice(value.Type(), 1, 1))
		visitFields(path, value.Index(0), visit)
	case value.Kind() == reflect.Struct && isOwn:
		for i := range value.NumField() {
			visitFields(strings.TrimPrefix(path+"."+value.Type().Field(i).Name, "."), value.Field(i), visit)
		}
	default:
		visit(path, value)
	}
}

// setExample gives a field a value that is neither zero nor its default.
func setExample(t *testing.T, path string, field reflect.Value) {
	t.Helper()
	for _, example := range []any{OtherPortsDrop, table.UDP, netip.MustParsePrefix("10.0.0.0/8"), [3]uint32{1}, netip.MustParseAddr("10.0.0.1"), netip.MustParseAddrPort("10.0.0.1:1")} {
		if field.Type() == reflect.TypeOf(example) {
			field.Set(reflect.ValueOf(example))
			return
		}
	}
	switch {
	case field.Kind() == reflect.String:
		field.SetString("example")
	case field.Kind() == reflect.Bool:
		field.SetBool(true)
	case field.CanInt():
		field.SetInt(7)
	case field.CanUint():
		field.SetUint(7)
	default:
		t.Fatalf("setExample has no value for %s, a %s", path, field.Type())
	}
}

func TestWeightIsANodesOwnAndBalanceIsShared(t *testing.T) {
	plain := mustParse(t, "vips: [{address: 10.0.0.10, services: [port: 80]}]")
	if spelled := mustParse(t, "weight: 100\nvips: [{address: 10.0.0.10, services: [{port: 80, balance: hash}]}]"); !reflect.DeepEqual(spelled, plain) {
		t.Errorf("the defaults make %+v", spelled)
	}
	heavy := mustParse(t, "weight: 300\nvips: [{address: 10.0.0.10, services: [port: 80]}]")
	byLoad := mustParse(t, "vips: [{address: 10.0.0.10, services: [{port: 80, balance: load}]}]")
	if heavy.Fingerprint() != plain.Fingerprint() || byLoad.Fingerprint() == plain.Fingerprint() || byLoad.ReleasedFingerprint() != plain.Fingerprint() {
		t.Errorf("fingerprints: plain %s, heavy %s, by load %s", plain.Fingerprint(), heavy.Fingerprint(), byLoad.Fingerprint())
	}
	for _, cfg := range []Config{heavy, byLoad} {
		printed, err := cfg.YAML()
		if again := mustParse(t, string(printed)); err != nil || !reflect.DeepEqual(again, cfg) {
			t.Errorf("%+v is printed as:\n%s", cfg, printed)
		}
	}
}
