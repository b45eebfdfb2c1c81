//go:build kubernetes

package kubernetes

import (
	"encoding/json"
	"errors"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/xdplb/xdplb/lab/labtest"
)

// TestKubeadm makes a cluster as the README and docs/kubeadm.md say, and takes it through its life.
func TestKubeadm(t *testing.T) {
	commands := recipeIn(t, readme, "With kubeadm")
	if other := recipeIn(t, kubeadmPage, "Make the cluster"); other != commands {
		t.Fatalf("the README has %q, and docs/kubeadm.md has %q", commands, other)
	}
	c := newCluster(t, clusterConfig{Endpoint: defaultEndpoint, ProxyMode: nftablesMode})
	c.unpackage(t)
	c.follow(t, commands)
	c.awaitHealthy(t)

	runSteps(t, []step{
		{"every apiserver sees the client's address", c.testAudit},
		{"no node takes the VIP for its own", c.testNodeAddresses},
		{"commands work in the pod and on the host", c.testCommands},
		{"a missing image is found and put back", c.testMissingImage},
		{"monitoring is set up", c.testMonitoring},
		{"the metrics move and the agent restarts within its container", c.testRestartAndMetrics},
		{"the holder loses power", c.testHolderLosesPower},
		{"hosts and pods reach the API while the apiservers restart, and the watches are evened out", c.testRollingRestart},
		{"hostPorts and NodePorts are balanced", c.testPodPorts},
		{"a newer program replaces the xdplb pods", c.testNewerProgram},
		{"the whole cluster boots cold", c.testColdBoot},
		{"a master is reset and rejoins", c.testResetAndRejoin},
		{"the secret that gave the key is rotated", c.testSecretIsRotated},
		{"a client is installed and uninstalled", c.testClientRole},
		{"a master is uninstalled", c.testUninstall},
	})
}

func (c *cluster) testAudit(t *testing.T) {
	// The logs also hold earlier requests, which may have come through a proxy.
	const agent = "audited"
	audited := *c.client
	audited.userAgent = agent
	audited.awaitMasters(t, c.masters...)
	for _, m := range c.masters {
		requests := m.await(t, `grep '"userAgent":"`+agent+`"' /var/log/audit/audit.log`)
		for line := range strings.Lines(requests) {
			var event struct{ SourceIPs []string }
			labtest.Check(t, json.Unmarshal([]byte(line), &event))
			if !slices.Equal(event.SourceIPs, []string{c.client.Addr().String()}) {
				t.Fatalf("%s logged the client at %v", m.Name(), event.SourceIPs)
			}
		}
	}
}

func (c *cluster) testNodeAddresses(t *testing.T) {
	for _, n := range c.nodes() {
		got := c.masters[0].await(t, `kubectl get node -o 'jsonpath={.status.addresses[?(@.type=="InternalIP")].address}' `+n.Name())
		if got != n.Addr().String() {
			t.Errorf("%s has the InternalIP %q, not %s", n.Name(), got, n.Addr())
		}
	}
}

func (c *cluster) testCommands(t *testing.T) {
	m := c.masters[1]
	for _, place := range []string{"", "kubectl exec -n kube-system xdplb-" + m.Name() + " -- "} {
		for _, command := range []string{"xdplb status", "xdplb maps dump"} {
			requireMentions(t, place+command, m.run(t, place+command), "10.0.0.10", "10.0.0.11", "10.0.0.12", "10.0.0.13")
		}
	}
	c.enter(t, m, labtest.ExamplesUnder(t, kubeadmPage, "Look at it", "sh")[0])
	key := strings.TrimSpace(m.run(t, "cat /etc/xdplb/key"))
	if strings.Contains(m.run(t, "kubectl get pod -o yaml -n kube-system xdplb-"+m.Name()), key) {
		t.Error("the mirror pod holds the key")
	}
}

func (c *cluster) testHolderLosesPower(t *testing.T) {
	c.client.awaitMasters(t, c.masters...)
	holder := c.client.holder(t, c.masters)
	survivor := c.mastersBut(holder)[0]
	readyBefore := readyCondition(t, survivor, c.worker)
	others := c.cutPower(t, holder)
	awaitHeartbeat(t, survivor, c.worker)

	holder.powerOn(t)
	c.awaitHealthy(t)
	requireUnbroken(t, survivor, others)
	if ready := readyCondition(t, survivor, c.worker); ready != readyBefore {
		t.Errorf("the worker's Ready condition went from %q to %q", readyBefore, ready)
	}
}

// cutPower expects the victim's watches to end promptly, and returns those on the other masters, which go on.
func (c *cluster) cutPower(t *testing.T, victim *node) (others []*watch) {
	const limit = 3 * time.Second
	watches, survivors := c.client.openWatches(t, c.masters), c.mastersBut(victim)
	requireUnbroken(t, victim, watches)
	time.Sleep(2 * time.Second) // the masters tell each other of their connections only now and then

	cut := time.Now()
	labtest.Check(t, victim.PowerOff())
	for _, w := range watches {
		if w.master != victim.Name() {
			others = append(others, w)
			continue
		}
		select {
		case <-w.ended:
		case <-time.After(10 * limit):
			t.Fatalf("a watch on the dead %s hangs", w.master)
		}
		took := w.endedAt.Sub(cut)
		t.Logf("a watch on the dead %s ended after %s: %v", w.master, took.Round(time.Millisecond), w.err)
		if took > limit {
			t.Errorf("that is more than %s", limit)
		}
	}
	c.client.awaitMasters(t, survivors...)
	requireUnbroken(t, survivors[0], others)
	return others
}

func (c *cluster) testColdBoot(t *testing.T) {
	// The client's ARP cache points to the master that boots last.
	holder := c.client.holder(t, c.masters)
	order := append(c.mastersBut(holder), holder)
	for _, n := range c.nodes() {
		labtest.Check(t, n.PowerOff())
	}

	order[0].powerOn(t)
	await(t, func() error {
		conn, err := c.client.dial(t.Context())
		if err == nil {
			return conn.Close()
		}
		if errors.Is(err, syscall.ECONNREFUSED) { // without a quorum, the apiserver may not listen
			return nil
		}
		return err
	})
	c.client.holder(t, order[:1])

	order[1].powerOn(t)
	c.client.awaitMasters(t, order[:2]...)
	order[0].await(t, "kubectl annotate configmap beacon --overwrite quorum=back")

	order[2].powerOn(t)
	c.worker.powerOn(t)
	c.awaitHealthy(t)
	awaitHeartbeat(t, order[0], c.worker)
}

func (c *cluster) testResetAndRejoin(t *testing.T) {
	// The holder is the hardest case, as the dataplane that it leaves behind has been answering for the VIP.
	m := c.client.holder(t, c.masters)
	others := c.mastersBut(m)
	m.run(t, "kubeadm reset --force")
	m.await(t, "! pidof xdplb")
	// The node booted without bpffs, so this shows that the pod's mount and pins outlive it.
	requireMentions(t, "the dataplane that is left", m.run(t, "xdplb maps dump"), "10.0.0.10")
	c.client.awaitMasters(t, others...)
	others[0].await(t, "kubectl delete node --ignore-not-found "+m.Name())

	// The hardest key to be left with is another cluster's.
	m.run(t, "xdplb keygen >/etc/xdplb/key")
	c.enter(t, m, recipeIn(t, kubeadmPage, "Make the cluster").further)
	c.awaitHealthy(t)
	c.awaitReady(t, 1)
}

func (c *cluster) testClientRole(t *testing.T) {
	c.worker.run(t, "xdplb install --vip 10.0.0.10 --role client --peers 10.0.0.11,10.0.0.12,10.0.0.13")
	c.masters[0].await(t, "kubectl wait --timeout=20s --for=condition=Ready -n kube-system pod/xdplb-worker")
	c.worker.run(t, "kubectl --kubeconfig /etc/kubernetes/kubelet.conf get --raw /version")
	c.worker.run(t, "xdplb uninstall")
	requireCleanKernel(t, c.worker)
}

func (c *cluster) testUninstall(t *testing.T) {
	m := c.client.holder(t, c.masters)
	m.run(t, "xdplb uninstall --purge")
	m.run(t, "! pidof xdplb && rmdir /etc/xdplb")
	requireCleanKernel(t, m)
	c.client.awaitMasters(t, c.mastersBut(m)...)
	m.await(t, "kubectl get --raw /version") // now as any other host on the network
}
