package config

import "testing"

func TestOnlyAnAPIServerWithoutACheckTypeIsWarnedOf(t *testing.T) {
	for services, want := range map[string]int{
		"[{port: 6443}]":                                1,
		"[{port: 6443}, {port: 9345}]":                  1,
		"[{name: api}]":                                 1,
		"[{port: 6443, check: {interval: 1s}}]":         1,
		"[{port: 6443, targetPort: 7443}]":              1,
		"[{port: 6443}, {port: 443, targetPort: 6443}]": 2,
		"[{port: 6443, check: {type: tcp}}]":            0,
		"[{port: 6443, check: {type: https}}]":          0,
		"[{port: 6443, check: {port: 8080}}]":           0,
		"[{port: 6443, protocol: udp}]":                 0,
		"[{port: 9345, check: {port: 6443}}]":           0,
	} {
		cfg := mustParse(t, "vips: [{address: 10.0.0.10, services: "+services+"}, {address: 10.0.0.20}]")
		if got := cfg.Warnings(); len(got) != want {
			t.Errorf("%s: want %d warnings, got %q", services, want, got)
		}
		assertLoadsAgain(t, cfg)
	}
}

func TestNamingTheDefaultCheckKeepsTheFingerprints(t *testing.T) {
	bare := mustParse(t, "vips: [{address: 10.0.0.10, services: [{port: 6443}]}]")
	named := mustParse(t, "vips: [{address: 10.0.0.10, services: [{port: 6443, check: {type: tcp}}]}]")
	if bare.Fingerprint() != named.Fingerprint() || bare.ReleasedFingerprint() != named.ReleasedFingerprint() {
		t.Errorf("the fingerprints are %s and %s", bare.Fingerprint(), named.Fingerprint())
	}
}
