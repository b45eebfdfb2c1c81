//go:build kubernetes

package kubernetes

import (
	"fmt"
	"net/netip"
	"testing"

	"github.com/xdplb/xdplb/control/admin"
	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/lab/labtest"
)

// haproxyEndpoint agrees with testdata/node/etc/haproxy and keepalived.
var haproxyEndpoint = netip.AddrPortFrom(vip, 8443)

// TestMigration makes a cluster behind keepalived and HAProxy, and follows docs/migrating.md there and back.
func TestMigration(t *testing.T) {
	c := newCluster(t, clusterConfig{Endpoint: haproxyEndpoint, ProxyMode: iptablesMode})
	c.bootstrap(t, func(m *node) { m.run(t, "systemctl enable --now haproxy keepalived") })
	c.migrate(t)

	runSteps(t, []step{
		{"every apiserver sees the client's address", c.testAudit},
		{"hosts and pods reach the API while the apiservers restart", c.testAPIServersRestart},
		{"hostPorts and NodePorts are balanced", c.testPodPorts},
		{"keepalived and HAProxy take over again", c.testGoingBack},
	})
}

func (c *cluster) migrate(t *testing.T) {
	first := c.masters[0]
	readyBefore := readyCondition(t, first, c.worker)
	proxied := c.client.openWatches(t, c.masters)
	oldHolder := c.client.holder(t, c.masters)

	t.Log("xdplb is installed, and keepalived stops where it does not have the VIP")
	result := c.client.connectDuring(t, func() {
		c.installBesideKeepalived(t)
		for _, m := range c.mastersBut(oldHolder) {
			m.run(t, "systemctl disable --now keepalived")
		}
		c.awaitPassive(t)
		requireUnbroken(t, first, proxied)
	})
	labtest.Check(t, result.failures())

	t.Log("the last keepalived stops")
	c.client.connectDuring(t, func() { // the one time that connections may fail
		oldHolder.run(t, "systemctl disable --now keepalived")
		c.awaitReady(t, 1)
		c.client.awaitMasters(t, c.masters...)
	})
	t.Logf("%d of %d watches through HAProxy ended", len(awaitWatches(t, first, proxied)), len(proxied))

	t.Log("HAProxy stops")
	direct := c.client.openWatches(t, c.masters)
	result = c.client.connectDuring(t, func() {
		for _, m := range c.masters {
			m.run(t, "systemctl disable --now haproxy")
			m.run(t, "kubectl get nodes")
		}
		if ended := awaitWatches(t, first, proxied); len(ended) != len(proxied) {
			t.Fatalf("only %d of %d watches ended with HAProxy, so not all went through it", len(ended), len(proxied))
		}
		requireUnbroken(t, first, direct)
	})
	labtest.Check(t, result.failures())

	c.awaitHealthy(t)
	awaitHeartbeat(t, first, c.worker)
	if ready := readyCondition(t, first, c.worker); ready != readyBefore {
		t.Errorf("the worker's Ready condition went from %q to %q", readyBefore, ready)
	}
}

// installBesideKeepalived installs xdplb with the config that the page shows.
func (c *cluster) installBesideKeepalived(t *testing.T) {
	config := labtest.Example(t, migratingPage, "yaml")
	for _, m := range c.masters {
		m.write(t, "/root/config.yaml", config)
		c.enter(t, m, labtest.Example(t, migratingPage, "sh"))
	}
	c.awaitPassive(t)
}

// awaitPassive waits until each agent lists all masters, and leaves the VIP to keepalived.
func (c *cluster) awaitPassive(t *testing.T) {
	t.Helper()
	c.awaitStatus(t, func(view admin.VIP) error {
		waitsForKeepalived := view.Passive == plan.PassiveStranger || view.Passive == plan.PassiveAddress
		if !waitsForKeepalived || len(view.Members) != len(c.masters) {
			return fmt.Errorf("it lists %d members, and its reason to be passive is %q", len(view.Members), view.Passive)
		}
		return nil
	})
}

func (c *cluster) testGoingBack(t *testing.T) {
	for _, m := range c.masters {
		m.run(t, "systemctl enable --now haproxy")
	}
	c.client.connectDuring(t, func() {
		for _, m := range c.masters {
			m.run(t, "xdplb uninstall")
			requireCleanKernel(t, m)
		}
		for _, m := range c.masters {
			m.run(t, "systemctl enable --now keepalived")
		}
		c.awaitKubernetes(t)
	})
	awaitHeartbeat(t, c.masters[0], c.worker)
}
