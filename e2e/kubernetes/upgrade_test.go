//go:build kubernetes

package kubernetes

import (
	"flag"
	"os"
	"path/filepath"
	"testing"

	"github.com/xdplb/xdplb/lab/labtest"
)

var nextDirectory = flag.String("upgrade-to", "", "full path of the `directory` that fetch.sh filled with the next minor version")

// TestUpgrade makes a cluster as docs/kubeadm.md says, and takes it to the next minor version with kubeadm.
func TestUpgrade(t *testing.T) {
	if *nextDirectory == "" {
		t.Skip("it needs a second version of Kubernetes; run `make test-kubeadm-upgrade`")
	}
	c := newCluster(t, clusterConfig{Endpoint: defaultEndpoint, ProxyMode: nftablesMode})
	c.unpackage(t)
	c.follow(t, recipeIn(t, kubeadmPage, "Make the cluster"))
	c.awaitHealthy(t)

	first, next := c.masters[0], kubernetesVersion(t, *nextDirectory)
	writeImages(t, *nextDirectory, first.site.share)
	const readFiles = "cat /etc/xdplb/key /etc/kubernetes/manifests/xdplb.yaml"
	files := map[*node]string{}
	for _, n := range c.nodes() {
		c.importImages(t, n)
		n.replaceProgram(t, "kubeadm")
	}
	for _, m := range c.masters {
		files[m] = m.run(t, readFiles)
	}

	// The lab has one version of etcd, no CoreDNS, and a pause image that can't run kubeadm's trial Job.
	const labFlags = " --etcd-upgrade=false --skip-phases addon/coredns" + labPreflight + ",CoreDNSUnsupportedPlugins,CoreDNSMigration,CreateJob"
	for _, n := range c.nodes() {
		command := "kubeadm upgrade node"
		if n == first {
			command = "kubeadm upgrade apply --yes " + next
		}
		t.Logf("%s: %s", n.Name(), command)
		var others []*watch
		for _, w := range c.client.openWatches(t, c.masters) {
			if w.master != n.Name() {
				others = append(others, w)
			}
		}
		result := c.client.connectDuring(t, func() {
			const findAgent = "pidof xdplb || true" // The worker has none.
			agent := n.run(t, findAgent)
			labtest.Must(n.tryFor(3*patience, command+labFlags, ""))(t) // It restarts three pods in turn.
			if n.run(t, findAgent) != agent {
				t.Errorf("kubeadm has restarted the agent of %s", n.Name())
			}
			// The next kubelet may replace every static pod.
			n.replaceProgram(t, "kubelet")
			n.run(t, "systemctl restart kubelet")
			first.await(t, "kubectl get -o jsonpath={.status.nodeInfo.kubeletVersion} node/"+n.Name()+" | grep -F "+next)
			c.awaitHealthy(t)
		})
		if len(result.refused) > 0 {
			t.Errorf("connections were refused: %v", result.refused)
		}
		requireUnbroken(t, first, others)
	}

	for _, m := range c.masters {
		m.run(t, "kubectl get --server https://"+m.Addr().String()+":6443 --raw /version | grep -F "+next)
		m.await(t, "xdplb status")
		if m.run(t, readFiles) != files[m] {
			t.Errorf("%s has another key or manifest than before", m.Name())
		}
	}
}

// replaceProgram does what the next version's package would.
func (n *node) replaceProgram(t *testing.T, program string) {
	t.Helper()
	content := labtest.Must(os.ReadFile(filepath.Join(*nextDirectory, "node/usr/bin", program)))(t)
	labtest.Must(n.try("install /dev/stdin /usr/bin/"+program, string(content)))(t)
}
