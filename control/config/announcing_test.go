package config

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
)

func withKeys(keys string) string { return "vips: [{address: 10.9.0.10, " + keys + "}]" }

func TestAnnouncingKeysAreReadAndPrinted(t *testing.T) {
	type announcing struct {
		By        AnnounceBy
		Table     RouteTable
		Notify    Notify
		HasHolder bool
	}
	schema := compileSchema(t, "")
	for keys, want := range map[string]announcing{
		"":                  {By: AnnounceByARP, HasHolder: true},
		"announce: false":   {By: AnnounceByARP},
		"announceBy: Route": {By: AnnounceByRoute, Table: 198},
		"announceBy: route, routeTable: 4294967295": {By: AnnounceByRoute, Table: 1<<32 - 1},
		`notify: {command: [/bin/a b, " $x; ", 007, no]}`: {By: AnnounceByARP, HasHolder: true,
			Notify: Notify{Command: []string{"/bin/a b", " $x; ", "007", "no"}, Timeout: 10 * time.Second}},
		"announceBy: notify, forwarding: none, notify: {url: 'https://a/b', caFile: ca, tokenFile: /t, timeout: 2s, interval: 5m}": {
			By: AnnounceByNotify, HasHolder: true,
			Notify: Notify{URL: "https://a/b", CAFile: "/etc/lb/ca", TokenFile: "/t", Timeout: 2 * time.Second, Interval: 5 * time.Minute}},
		"notify: {url: 'http://[::1]:80', tokenFile: /t}": {By: AnnounceByARP, HasHolder: true,
			Notify: Notify{URL: "http://[::1]:80", TokenFile: "/t", Timeout: 10 * time.Second}},
	} {
		cfg := mustParse(t, withKeys(keys))
		vip := cfg.VIPs[0]
		if diff := cmp.Diff(want, announcing{vip.AnnounceBy, vip.RouteTable, vip.Notify, vip.HasHolder()}); diff != "" {
			t.Errorf("%s:\n%s", keys, diff)
		}
		assertLoadsAgain(t, cfg)
		printed, err := cfg.YAML()
		if err != nil {
			t.Fatal(err)
		}
		if err := validate(t, schema, string(printed)); err != nil {
			t.Errorf("%s: %v", keys, err)
		}
	}
}

func TestAnnouncingThatCannotWorkIsRefused(t *testing.T) {
	for keys, want := range map[string]string{
		"announceBy: route, announce: false":                         "does not announce this VIP at all",
		"announceBy: route, forwarding: none":                        "only a holder can serve it",
		"announceBy: notify":                                         "no hook to move the address",
		"announceBy: route, notify: {command: [/x]}":                 "has no holder",
		"announce: false, notify: {command: [/x]}":                   "has no holder",
		"routeTable: 7":                                              "only announceBy: route",
		"announceBy: route, routeTable: 255":                         "the machine's own addresses",
		"announceBy: route, routeTable: main":                        "not a whole number",
		"notify: {}":                                                 "nothing to call",
		"notify: /x":                                                 "command: [/usr/local/bin/move-ip]",
		"notify: {command: /x --now}":                                "expected a list",
		"notify: {command: [move-ip]}":                               "not a full path",
		`notify: {command: [/x, "a\0"]}`:                             "NUL",
		"notify: {command: [/x], url: 'http://a'}":                   "a command or a url",
		"notify: {command: [/x], tokenFile: /t}":                     "only a url",
		"notify: {command: [/x], interval: 1m}":                      "only with announceBy: notify",
		"notify: {url: 'a.example/hunter2'}":                         "not an http or https URL",
		"notify: {url: 'https://me:hunter2@a'}":                      "use tokenFile",
		"notify: {url: 'http://a', caFile: /c}":                      "use https",
		"notify: {url: 'http://a', tokenFile: /t}":                   "in the clear",
		"announceBy: notify, notify: {command: [/x], interval: 5ms}": "flood",
	} {
		if _, err := parse(withKeys(keys)); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%s: got %v, want %q", keys, err, want)
		}
	}
}

// A cluster can move from its own routing to announceBy: route one node at a time, beside members of the first release.
func TestRoutedVIPIsAnUnannouncedOneToTheFirstRelease(t *testing.T) {
	var released, complete []string
	for _, keys := range []string{"announce: false", "announceBy: route", "announceBy: route, routeTable: 7"} {
		cfg := mustParse(t, withKeys(keys))
		released, complete = append(released, cfg.ReleasedFingerprint()), append(complete, cfg.Fingerprint())
	}
	if len(slices.Compact(released)) != 1 || len(slices.Compact(complete)) != 2 {
		t.Errorf("the released fingerprints are %q, and the complete ones %q", released, complete)
	}
}
