//go:build kubernetes

package kubernetes

import (
	"fmt"
	"strings"
	"testing"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/lab/labtest"
)

// ctrImages is how to reach kubelet's images.
const ctrImages = "ctr --namespace k8s.io images "

// container returns the identity of the agent's container, and how often kubelet has restarted it.
func container(t *testing.T, m *node) string {
	t.Helper()
	return m.await(t, "kubectl get -n kube-system -o 'jsonpath={range .status.containerStatuses[0]}{.containerID} {.restartCount}{end}' pod/xdplb-"+m.Name())
}

func (c *cluster) testMissingImage(t *testing.T) {
	m := c.masters[1]
	before := container(t, m)
	requireMentions(t, "the list of images", m.run(t, ctrImages+"list | grep localhost/xdplb:"), "pinned=pinned")
	requireMentions(t, "a refusal", m.run(t, "! xdplb install --image localhost/xdplb:absent 2>&1"), "containerd lacks the image")

	m.run(t, ctrImages+"remove $("+ctrImages+"list -q | grep localhost/xdplb:)")
	requireMentions(t, "doctor's report", m.run(t, "! xdplb doctor"), "kubelet can't start the pod")
	requireMentions(t, "the remedy's report", m.run(t, "xdplb install"), "import  localhost/xdplb:")
	m.run(t, "{ xdplb doctor || true; } | grep '^ok  *image'")
	if changes := m.run(t, "xdplb install --dry-run | grep -v '^keep ' | grep / || true"); changes != "" {
		t.Errorf("a further install would change:\n%s", changes)
	}
	if after := container(t, m); after != before {
		t.Errorf("the container went from %q to %q", before, after)
	}
}

// testRestartAndMetrics takes the steps of day two that must not disturb the container.
func (c *cluster) testRestartAndMetrics(t *testing.T) {
	m := c.client.holder(t, c.masters)
	c.awaitHealthy(t)
	before, process := container(t, m), m.run(t, "pidof xdplb")
	watches := c.client.openWatches(t, c.masters)

	result := c.client.connectDuring(t, func() {
		const scrape = "curl -fsS %s:%d/metrics | grep ^xdplb_"
		requireMentions(t, "a refusal", m.run(t, "! xdplb install --metrics-address 10.0.0.99:7462 2>&1"), "cannot assign requested address")
		requireMentions(t, "a refusal", m.run(t, "! xdplb install --metrics-address 0.0.0.0:10250 2>&1"), "address already in use")
		m.run(t, "xdplb install --metrics-address 0.0.0.0:7462")
		c.worker.await(t, fmt.Sprintf(scrape, m.Addr(), 7462))
		m.run(t, `old=$(<`+config.DefaultPath+`); echo "${old/:7462/:9100}" >`+config.DefaultPath)
		c.worker.await(t, fmt.Sprintf(scrape, m.Addr(), 9100))
		m.run(t, "xdplb restart")
		m.await(t, "curl -fsS 127.0.0.1:7462/{livez,readyz} --fail-early") // where kubelet still probes
		c.awaitHealthy(t)
	})
	labtest.Check(t, result.failures())
	requireUnbroken(t, m, watches)
	m.run(t, "grep 'agent restarts' /var/log/pods/*/xdplb/*.log")
	if after := container(t, m); after != before || m.run(t, "pidof xdplb") != process {
		t.Errorf("the agent is another process, and its container went from %q to %q", before, after)
	}
}

// testNewerProgram upgrades as docs/upgrading.md says, to another build that even has the same version.
func (c *cluster) testNewerProgram(t *testing.T) {
	upgrade := labtest.ExamplesUnder(t, upgradingPage, "Upgrade", "sh")[0]
	watches := c.client.openWatches(t, c.masters)
	result := c.client.connectDuring(t, func() {
		for _, m := range c.masters {
			m.run(t, "echo another build >>/root/xdplb")
			c.enter(t, m, upgrade)
			m.run(t, "cmp /root/xdplb $(command -v xdplb)")
			m.await(t, "cmp /root/xdplb /proc/$(pidof xdplb)/exe && xdplb status")
			// An earlier step has moved one master's metrics, which only a new pod can declare.
			m.await(t, "port=$(kubectl get -n kube-system -o jsonpath={.spec.containers[0].ports[0].containerPort} pod/xdplb-"+m.Name()+
				`); curl -fsS "localhost:$port/metrics"`)
		}
		c.awaitHealthy(t)
	})
	labtest.Check(t, result.failures())
	requireUnbroken(t, c.masters[0], watches)
}

// testSecretIsRotated gives the masters a new sa.key one at a time, and then follows docs/security.md.
// The apiservers read that file only as they start, so they notice nothing.
func (c *cluster) testSecretIsRotated(t *testing.T) {
	const fingerprints = `{ xdplb status -o json || true; } | grep -E -o '"(key|alsoKey)": *"[0-9a-f]+"'`
	first := c.masters[0]
	oldKey := first.run(t, "cat /etc/xdplb/key")
	secret := first.run(t, "cd $(mktemp -d); kubeadm init phase certs sa --cert-dir $PWD >/dev/null; cat sa.key")
	watches := c.client.openWatches(t, c.masters)

	result := c.client.connectDuring(t, func() {
		for _, m := range c.masters {
			m.write(t, config.KubeadmSecretFile, secret)
			if m == first {
				m.run(t, "xdplb restart")
			}
			m.await(t, "{ xdplb status -o json || true; } | grep 'a new master would get another'")
			c.awaitReady(t, 1)
		}
		for step := range strings.Lines(labtest.ExamplesUnder(t, securityPage, "The key from kubeadm", "sh")[0]) {
			for _, m := range c.masters {
				before := m.run(t, fingerprints)
				c.enter(t, m, step)
				m.await(t, "now=$("+fingerprints+"); [[ $now != '"+strings.TrimSpace(before)+"' ]]")
			}
		}
		for _, m := range c.masters {
			m.await(t, "xdplb status")
		}
	})
	labtest.Check(t, result.failures())
	requireUnbroken(t, first, watches)
	if first.run(t, "cat /etc/xdplb/key") == oldKey {
		t.Error("the key is still the old one")
	}
}
