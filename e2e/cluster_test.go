package e2e

import (
	"net/netip"
	"testing"
	"time"

	"github.com/xdplb/xdplb/lab"
	"github.com/xdplb/xdplb/lab/fleet"
	"github.com/xdplb/xdplb/lab/labtest"
	"github.com/xdplb/xdplb/lab/workload"
)

// A cluster is a fleet.Cluster whose methods end the test on an error.
type cluster struct {
	*fleet.Cluster
	t *testing.T
}

// newCluster returns one with no nodes yet. If the test fails, it prints their logs.
func newCluster(t *testing.T, config string) cluster {
	t.Helper()
	c := cluster{labtest.Must(fleet.New(labtest.New(t), binary, config))(t), t}
	t.Cleanup(func() {
		for _, node := range c.Nodes {
			if t.Failed() {
				t.Logf("log of %s:\n%s", node.Name(), node.Log())
			}
		}
	})
	return c
}

// startCluster returns three settled masters.
func startCluster(t *testing.T, config string) cluster {
	t.Helper()
	c := newCluster(t, config)
	for range 3 {
		labtest.Must(c.AddMaster())(t)
	}
	c.settle(c.Nodes...)
	return c
}

func (c cluster) settle(nodes ...*fleet.Node) {
	c.t.Helper()
	labtest.Eventually(c.t, func() error { return fleet.Settled(c.t.Context(), nodes...) })
}

// holder waits until exactly one of the nodes holds the VIP.
func (c cluster) holder(vip netip.Addr, nodes ...*fleet.Node) (holder *fleet.Node) {
	c.t.Helper()
	labtest.Eventually(c.t, func() (err error) {
		holder, err = fleet.Holder(c.t.Context(), vip, nodes...)
		return err
	})
	return holder
}

// openPort lets a TCP port that the config's services do not name through the nodes' firewalls.
func (c cluster) openPort(port uint16, nodes ...*fleet.Node) {
	c.t.Helper()
	for _, node := range nodes {
		labtest.Check(c.t, node.OpenPorts(lab.TCP, port))
	}
}

// load starts a stream of new connections from the client, beside 90 long-lived ones.
func (c cluster) load(target netip.AddrPort) *workload.Load {
	c.t.Helper()
	config := workload.Config{Target: target, Interval: 5 * time.Millisecond, Busy: 45, Idle: 45, PingInterval: 20 * time.Millisecond}
	load := labtest.Must(workload.Start(c.Client, config))(c.t)
	c.t.Cleanup(func() { _, _ = load.Stop() })
	return load
}
