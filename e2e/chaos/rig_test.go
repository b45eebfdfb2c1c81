package chaos

import (
	"fmt"
	"net/netip"
	"os"
	"testing"
	"time"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/lab"
	"github.com/xdplb/xdplb/lab/fleet"
	"github.com/xdplb/xdplb/lab/labtest"
	"github.com/xdplb/xdplb/lab/workload"
)

var vips = []netip.Addr{fleet.VIP, fleet.VIP6}

// unusedService comes and goes with reloads.
const unusedService = "unused"

// traffic is the load on each VIP.
var traffic = workload.Config{
	Interval: 20 * time.Millisecond,
	Busy:     25, Idle: 25, PingInterval: 100 * time.Millisecond, Lifetime: 20 * time.Second,
	Timeout: 15 * time.Second, // Longer than any fault, with the retransmissions that follow it.
}

// settings are what differs between members' configs, and changes with a reload.
type settings struct {
	attach        config.Attach
	priority      config.Priority
	checkInterval time.Duration
	secondService bool
	neverNAT      bool
}

func (d dice) settings() settings {
	return settings{
		attach:        pick(d, config.AttachNative, config.AttachNative, config.AttachGeneric, config.AttachTC),
		priority:      pick[config.Priority](d, 100, 100, 100, 50, 150),
		checkInterval: pick(d, 300*time.Millisecond, 500*time.Millisecond),
		secondService: pick(d, false, true),
	}
}

func (s settings) config() string {
	text := fmt.Sprintf("attach: %s\npriority: %d\nvips:\n", s.attach, s.priority)
	for _, vip := range vips {
		text += fmt.Sprintf("- address: %s\n", vip)
		if s.neverNAT {
			text += "  forwarding: direct\n"
		}
		text += "  services:\n"
		text += fmt.Sprintf("  - {port: %d, check: {type: https, path: /readyz, interval: %v}}\n", workload.DefaultPort, s.checkInterval)
		if s.secondService {
			text += fmt.Sprintf("  - {name: %s, port: 8443, targetPort: %d}\n", unusedService, workload.DefaultPort)
		}
	}
	return text
}

// A rig is a settled dual-stack cluster under load.
type rig struct {
	*fleet.Cluster
	t     *testing.T
	loads []*workload.Load
}

func startRig(t *testing.T, settings [members]settings) *rig {
	t.Helper()
	r := &rig{Cluster: labtest.Must(fleet.New(labtest.New(t), binary, ""))(t), t: t}
	for _, own := range settings {
		host := r.NextHost()
		if os.Getenv("XDPLB_TEST_OTHER_BINARY") != "" {
			// The last release can't reset idle clients through a firewall that drops invalid output.
			host.Profile = lab.NodeWithoutFirewall
		}
		node := labtest.Must(r.AddNode(host))(t)
		labtest.Check(t, node.Configure(own.config()))
		labtest.Check(t, node.Start())
	}
	labtest.Eventually(t, r.settled)

	for _, vip := range vips {
		load := traffic
		load.Target = netip.AddrPortFrom(vip, workload.DefaultPort)
		started := labtest.Must(workload.Start(r.Client, load))(t)
		t.Cleanup(func() { _, _ = started.Stop() })
		r.loads = append(r.loads, started)
	}
	return r
}

// settled looks at the one service that all members have.
func (r *rig) settled() error {
	return fleet.SettledOn(r.t.Context(), workload.DefaultPort, r.Nodes...)
}

// reports are the records of the loads, by VIP.
type reports map[netip.Addr]workload.Report

func (r *rig) stop() reports {
	r.t.Helper()
	all := reports{}
	for i, load := range r.loads {
		all[vips[i]] = labtest.Must(load.Stop())(r.t)
	}
	return all
}
