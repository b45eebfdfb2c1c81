package attachmode

import (
	"strings"
	"testing"

	"github.com/xdplb/xdplb/internal/nic"
	"github.com/xdplb/xdplb/loader"
)

func factsOf(kind string, mtu int, drivers ...string) Facts {
	facts := Facts{Interface: nic.Interface{Kind: kind, MTU: mtu}}
	for _, driver := range drivers {
		facts.Ports = append(facts.Ports, nic.Port{Name: "eth0", Driver: nic.LookupDriver(driver)})
	}
	return facts
}

func besideCalico(facts Facts) Facts {
	facts.Calico = true
	return facts
}

func withLRO(facts Facts) Facts {
	facts.Ports[0].LRO = true
	return facts
}

func TestAdvice(t *testing.T) {
	for _, c := range []struct {
		facts Facts
		want  Advice
	}{
		{factsOf("device", 1500, "mlx5_core"), Advice{Use, "the driver mlx5_core only restarts its queues"}},
		{factsOf("device", 9000, "mlx5_core"), Advice{Leave, "an MTU of 9000 is too large"}},
		{factsOf("device", 1500, "ixgbe"), Advice{Avoid, "the driver ixgbe drops the link"}},
		{factsOf("device", 1500, "bnxt_en"), Advice{Avoid, "resets the NIC for every change"}},
		{factsOf("device", 1500, "newcomer"), Advice{Avoid, "the driver newcomer is not known"}},
		{factsOf("device", 1500, ""), Advice{Avoid, "the driver is not known"}},
		{factsOf("bond", 1500, "ice", "mlx5_core"), Advice{Use, "native XDP, and the port driver mlx5_core"}},
		{factsOf("bond", 1500, "ice", "ixgbe"), Advice{Avoid, "the port driver ixgbe"}},
		{factsOf("bond", 9000, "ice", "mlx5_core"), Advice{Leave, "too large"}},
		{factsOf("bond", 1500), Advice{Avoid, "no ports"}},
		{factsOf("vlan", 1500, "ice"), Advice{Leave, "this is a vlan"}},
		{besideCalico(factsOf("device", 1500, "ice")), Advice{Leave, "Calico"}},
		{besideCalico(factsOf("device", 1500, "ixgbe")), Advice{Leave, "Calico"}},
	} {
		if got := c.facts.Advise(); got.Native != c.want.Native || !strings.Contains(got.Reason, c.want.Reason) {
			t.Errorf("%+v: got %+v, want %+v", c.facts, got, c.want)
		}
	}
}

func TestHazards(t *testing.T) {
	for _, c := range []struct {
		facts Facts
		mode  loader.Mode
		want  string
	}{
		{besideCalico(factsOf("device", 1500, "ice")), loader.Native, "Calico"},
		{besideCalico(factsOf("device", 1500, "ice")), loader.Generic, "Calico"},
		{besideCalico(factsOf("device", 1500, "ice")), loader.TC, ""},
		{factsOf("device", 1500, "hv_netvsc"), loader.TC, ""},
		{withLRO(factsOf("device", 1500, "hv_netvsc")), loader.TC, `LRO on "eth0"`},
		{withLRO(factsOf("vlan", 1500, "newcomer")), loader.TC, `LRO on "eth0"`},
		{withLRO(factsOf("device", 1500, "vmxnet3")), loader.TC, ""},
	} {
		got := c.facts.Hazards(c.mode)
		if c.want == "" && len(got) > 0 || c.want != "" && (len(got) != 1 || !strings.Contains(got[0].Cause, c.want)) {
			t.Errorf("%+v in %s mode: got %+v, want %q", c.facts, c.mode, got, c.want)
		}
	}
}
