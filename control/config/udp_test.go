package config

import (
	"reflect"
	"strings"
	"testing"

	"github.com/xdplb/xdplb/loader/table"
)

func TestAPortMayCarryBothProtocols(t *testing.T) {
	cfg := mustParse(t, withKeys("services: [{port: 53, protocol: udp}, {port: 53}, {port: 443, protocol: udp, check: {type: https}}]"))
	var got []string
	for _, s := range cfg.VIPs[0].Services {
		got = append(got, s.Name+" "+s.PortID().String()+" "+string(s.Check.Type))
	}
	if want := []string{"udp-53 53/udp none", "tcp-53 53 tcp", "udp-443 443/udp https"}; !reflect.DeepEqual(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
	if main := cfg.VIPs[0].MainService(); main.Protocol != table.TCP {
		t.Errorf("the main service is %s", main.Name)
	}
	printed, err := cfg.YAML()
	if err != nil {
		t.Fatal(err)
	}
	if again := mustParse(t, string(printed)); !reflect.DeepEqual(again, cfg) {
		t.Errorf("printed and read again, it is %+v", again)
	}
}

func TestUDPThatCannotWorkIsRefused(t *testing.T) {
	const dns = "{port: 53, protocol: udp"
	for text, want := range map[string]string{
		withKeys("services: [protocol: udp]"):                                   "no default port",
		withKeys("services: [{port: 53, protocol: sctp}]"):                      "one of tcp, udp",
		withKeys("services: [" + dns + "}, " + dns + ", name: b}]"):             "port 53/udp is already",
		withKeys("services: [{port: 7461, protocol: udp}]"):                     "7461",
		withKeys("forwarding: nat, services: [" + dns + "}]"):                   "nat carries no UDP",
		withKeys("services: [" + dns + ", backends: [10.0.0.11]}]"):             "run xdplb on them",
		withKeys("services: [" + dns + ", balance: load}]"):                     "hash alone",
		"role: client\npeers: [10.0.0.11]\n" + withKeys("services: ["+dns+"}]"): "add a check",
	} {
		if _, err := parse(text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", text, err, want)
		}
	}
}
