package masters

import (
	"bytes"
	"net/netip"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/loader/table"
)

func configWith(peers string) config.Config {
	cfg := config.Config{VIPs: []config.VIP{{Address: api.VIP, Services: []config.Service{{Port: api.Port.Number}}}}}
	for _, address := range addressesOf(peers) {
		cfg.Peers = append(cfg.Peers, config.Peer{Address: address})
	}
	return cfg
}

// exampleMemory has learnt of c and d. Of its peers a and b have left, s is a stranger, and z has no agent.
func exampleMemory() Memory {
	memory := Memory{}.For(configWith("abcsz"))
	memory.Services[api] = Record{
		Keys: []PublicKey{ourKey}, Masters: addressesOf("cd"), Former: addressesOf("ab"),
		Aliases: map[netip.Addr]netip.Addr{at('p'): at('d')}, Spared: map[netip.Addr]plan.Cause{at('s'): plan.CauseStranger},
	}
	return memory
}

func saved(t testing.TB) (path string, content []byte) {
	path = filepath.Join(t.TempDir(), "state", "masters.json")
	if err := exampleMemory().Save(path); err != nil {
		t.Fatal(err)
	}
	content, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return path, content
}

func TestAMemoryLoadsAsItWasSaved(t *testing.T) {
	path, content := saved(t)
	if got, err := Load(path); err != nil || !reflect.DeepEqual(got, exampleMemory()) {
		t.Errorf("%+v, %v", got, err)
	}
	edited := append([]byte("\uFEFF"), bytes.ReplaceAll(content, []byte("\n"), []byte("\r\n"))...)
	if got, err := decodeMemory(edited); err != nil || !reflect.DeepEqual(got, exampleMemory()) {
		t.Errorf("as an editor saves it: %+v, %v", got, err)
	}
	if got, err := Load(path + ".missing"); err != nil || got.Services != nil {
		t.Errorf("without a file: %+v, %v", got, err)
	}
}

func TestADamagedFileIsRefusedWhole(t *testing.T) {
	path, content := saved(t)
	good := string(content)
	for name, text := range map[string]string{
		"empty":           "",
		"cut short":       good[:len(good)/2],
		"zeros":           strings.Repeat("\x00", len(good)),
		"huge":            strings.Repeat(" ", maxFileSize) + good,
		"a short key":     strings.Replace(good, `"0100`, `"01`, 1),
		"no key":          strings.Replace(good, `"keys"`, `"locks"`, 1),
		"loopback":        strings.ReplaceAll(good, at('d').String(), "127.0.0.1"),
		"another family":  strings.ReplaceAll(good, at('d').String(), "fd00::1"),
		"a foreign cause": strings.Replace(good, `"stranger"`, `"\u001b[2J"`, 1),
	} {
		if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		if got, err := Load(path); err == nil || !strings.Contains(err.Error(), path) || got.Services != nil {
			t.Errorf("%s: %+v, %v", name, got, err)
		}
	}
}

func TestAnEditOfPeersKeepsTheListUnlessItPointsElsewhere(t *testing.T) {
	for peers, kept := range map[string]bool{
		"abcsz": true, "zscba": true, "d": true, "cx": true, "zx": true, "ab": true,
		"xy": false, "axy": false, "s": false,
	} {
		if got := exampleMemory().For(configWith(peers)).Services[api]; len(got.Masters) > 0 != kept {
			t.Errorf("with the peers %s: %+v", peers, got)
		}
	}
	onlyStrangers := exampleMemory()
	onlyStrangers.Peers = []string{at('s').String()}
	if got := onlyStrangers.For(configWith("s")).Services[api]; len(got.Masters) == 0 {
		t.Error("a stranger at the only peer's address has made the worker start anew")
	}
}

func TestANewServiceStartsFromTheMastersThatAreKnown(t *testing.T) {
	otherVIP := api.VIP.Next()
	for _, c := range []struct {
		peers    string
		vip      netip.Addr
		inherits bool
	}{{"ab", api.VIP, true}, {"abz", api.VIP, true}, {"ab", otherVIP, true}, {"abz", otherVIP, false}} {
		cfg := configWith(c.peers)
		cfg.VIPs = append(cfg.VIPs, config.VIP{Address: c.vip, Services: []config.Service{{Port: 9345}}})
		var want Record
		if c.inherits {
			want = Record{Keys: []PublicKey{ourKey}, Masters: addressesOf("cd"), Former: addressesOf("ab")}
		}
		if got := exampleMemory().For(cfg).Services[cfg.VIPs[1].Services[0].PortID().On(c.vip)]; !reflect.DeepEqual(got, want) {
			t.Errorf("%+v: got %+v", c, got)
		}
	}
}

func TestAServiceThatListsItsBackendsLearnsNothing(t *testing.T) {
	cfg := configWith("c")
	cfg.VIPs[0].Services[0].Backends = cfg.Peers
	if got := exampleMemory().For(cfg).Services; !reflect.DeepEqual(got, map[table.ServiceID]Record{}) {
		t.Error(got)
	}
}

func FuzzMemory(f *testing.F) {
	_, content := saved(f)
	f.Add(content)
	f.Fuzz(func(t *testing.T, content []byte) {
		memory, _ := decodeMemory(content)
		list := NewList(memory.For(configWith("c")).Services[api])
		list.NextRound(addressesOf("c"))
		for _, address := range list.Record().Apply(plan.Listing{}).Addresses {
			if !mayServe(address, api) {
				t.Errorf("%s is a backend", address)
			}
		}
	})
}
