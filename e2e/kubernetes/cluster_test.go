//go:build kubernetes

package kubernetes

import (
	"bytes"
	"context"
	"fmt"
	"net/netip"
	"os"
	"os/signal"
	"slices"
	"strings"
	"testing"

	"github.com/xdplb/xdplb/lab/labtest"
)

// A lab host's cgroup has no controllers, and its cores are the machine's.
const labPreflight = " --ignore-preflight-errors=SystemVerification,NumCPU"

// proxyMode is a mode of kube-proxy.
type proxyMode string

const (
	iptablesMode proxyMode = "iptables"
	nftablesMode proxyMode = "nftables"
)

// clusterConfig fills in testdata/kubeadm.yaml.
type clusterConfig struct {
	Endpoint          netip.AddrPort
	ProxyMode         proxyMode
	GoawayChance      float64
	KubernetesVersion string
}

// cluster is three masters, a client and, unless they are in racks, a worker.
type cluster struct {
	clusterConfig
	masters []*node
	worker  *node
	client  *client
	// The flags that kubeadm init printed for all who join, and for masters.
	admission, certificateKey string
}

// newCluster returns machines that are ready for the commands in docs/kubeadm.md.
func newCluster(t *testing.T, config clusterConfig) *cluster {
	s := newSite(t)
	c := &cluster{
		clusterConfig: config,
		masters:       []*node{s.addNode(t, "cp1", 11), s.addNode(t, "cp2", 12), s.addNode(t, "cp3", 13)},
		worker:        s.addNode(t, "worker", 21),
		client:        s.addClient(t, config.Endpoint),
	}
	c.prepare(t, s)
	return c
}

// prepare gives the nodes the images of Kubernetes, and starts their runtimes.
func (c *cluster) prepare(t *testing.T, s *site) {
	c.KubernetesVersion = kubernetesVersion(t, *fetchedDirectory)
	writeImages(t, *fetchedDirectory, s.share)
	if *holdOnFailure {
		t.Cleanup(func() { c.holdIfFailed(t) })
	}
	for _, n := range c.nodes() {
		c.connectPods(t, n)
		n.run(t, "systemctl enable --now containerd kubelet")
		c.importImages(t, n)
	}
}

func (c *cluster) importImages(t *testing.T, n *node) {
	n.run(t, ctrImages+"import /mnt/"+nodeImages)
	if n != c.worker {
		n.run(t, ctrImages+"import /mnt/"+masterImages)
	}
}

// unpackage leaves the masters with nothing of xdplb but the program, in root's home directory.
func (c *cluster) unpackage(t *testing.T) {
	for _, m := range c.masters {
		m.run(t, "cp /usr/bin/xdplb /root/ && dpkg --purge xdplb && ! command -v xdplb")
	}
}

// connectPods gives a node's pods a bridge, and the other nodes of its segment a route to it.
func (c *cluster) connectPods(t *testing.T, n *node) {
	n.write(t, "/etc/cni/net.d/lab.conflist", render(t, "cni.conflist", n.pods))
	for _, other := range c.nodes() {
		if other != n && other.NIC(0).Addrs()[0].Contains(n.Addr()) {
			labtest.Check(t, other.SetRoute(n.pods, n.Addr()))
		}
	}
}

func (c *cluster) holdIfFailed(t *testing.T) {
	if !t.Failed() {
		return
	}
	interrupted, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	for _, n := range c.nodes() {
		t.Logf("to enter %s: sudo %s", n.Name(), strings.Join(n.shell(), " "))
	}
	t.Logf("to go on, interrupt process %d", os.Getpid())
	<-interrupted.Done()
}

// A step is a test that finds the cluster healthy, and leaves it so.
type step struct {
	name string
	run  func(*testing.T)
}

// runSteps runs the steps as subtests, up to the first that fails.
func runSteps(t *testing.T, steps []step) {
	for _, step := range steps {
		if !t.Run(step.name, step.run) {
			return
		}
	}
}

func (c *cluster) nodes() []*node {
	return slices.DeleteFunc(append(slices.Clone(c.masters), c.worker), func(n *node) bool { return n == nil })
}

func (c *cluster) mastersBut(excluded *node) []*node {
	return slices.DeleteFunc(slices.Clone(c.masters), func(m *node) bool { return m == excluded })
}

// bootstrap makes the cluster with kubeadm. It calls prepare for each master, just before that one's turn.
func (c *cluster) bootstrap(t *testing.T, prepare func(master *node)) {
	first := c.masters[0]
	prepare(first)
	c.init(t, first, fmt.Sprintf("kubeadm init --control-plane-endpoint %s --upload-certs", c.Endpoint))
	for _, m := range c.masters[1:] {
		prepare(m)
		c.joinMaster(t, m, fmt.Sprintf("kubeadm join %s --control-plane ...", c.Endpoint))
	}
	c.complete(t)
}

// complete joins the worker to the masters, and waits for all.
func (c *cluster) complete(t *testing.T) {
	if c.worker != nil {
		c.worker.run(t, fmt.Sprintf("kubeadm join %s %s", c.Endpoint, c.admission))
	}
	c.masters[0].await(t, "kubectl create configmap beacon")
	c.awaitKubernetes(t)

	// kube-proxy knows the API only by the VIP, and is healthy once it has written its rules.
	for _, n := range c.nodes() {
		n.await(t, "curl -fsS localhost:10256/healthz")
		n.await(t, "curl -fsS localhost:10249/proxyMode | grep -x "+string(c.ProxyMode))
	}
}

// install runs xdplb install on a master, with the key of the first.
func (c *cluster) install(t *testing.T, master *node, flags string) {
	t.Helper()
	if first := c.masters[0]; master != first {
		master.write(t, "/root/key", first.run(t, "cat /etc/xdplb/key"))
		flags += " --key-file /root/key"
	}
	master.run(t, "xdplb install "+flags)
}

// awaitKubernetes waits until every apiserver gets requests, and every node is ready.
func (c *cluster) awaitKubernetes(t *testing.T) {
	t.Helper()
	c.client.awaitMasters(t, c.masters...)
	for _, n := range c.nodes() {
		c.masters[0].await(t, "kubectl wait --timeout=20s --for=condition=Ready node/"+n.Name())
	}
}

// awaitHealthy waits for Kubernetes, and until every xdplb pod is ready.
func (c *cluster) awaitHealthy(t *testing.T) {
	t.Helper()
	c.awaitKubernetes(t)
	for _, m := range c.masters {
		m.await(t, "kubectl wait --timeout=20s --for=condition=Ready -n kube-system pod/xdplb-"+m.Name())
	}
}

// awaitHeartbeat waits until a node's kubelet gets through to the API again.
func awaitHeartbeat(t *testing.T, from, n *node) {
	t.Helper()
	renewal := "kubectl get lease -n kube-node-lease -o jsonpath={.spec.renewTime} " + n.Name()
	before := from.await(t, renewal)
	from.await(t, fmt.Sprintf("now=$(%s); [[ $now > %s ]]", renewal, before))
}

// readyCondition returns a node's Ready condition, with the time at which it last changed.
func readyCondition(t *testing.T, from, n *node) string {
	t.Helper()
	return from.await(t, `kubectl get node -o 'jsonpath={range .status.conditions[?(@.type=="Ready")]}{.status} {.lastTransitionTime}{end}' `+n.Name())
}

// holder returns the one of candidates that the client sends the VIP's packets to.
func (c *client) holder(t *testing.T, candidates []*node) *node {
	t.Helper()
	mac := labtest.Must(c.Neighbor(vip))(t)
	i := slices.IndexFunc(candidates, func(n *node) bool { return bytes.Equal(n.MAC(), mac) })
	if i < 0 {
		t.Fatalf("the client has the VIP at %q, which is none of the nodes that may hold it", mac)
	}
	return candidates[i]
}

func requireMentions(t *testing.T, what, text string, words ...string) {
	t.Helper()
	for _, word := range words {
		if !strings.Contains(text, word) {
			t.Fatalf("%s lacks %s:\n%s", what, word, text)
		}
	}
}

// requireCleanKernel fails if a node has pins, a route for the VIP, a program on its interface or a table of xdplb's.
func requireCleanKernel(t *testing.T, n *node) {
	t.Helper()
	n.run(t, "test ! -e /sys/fs/bpf/xdplb")
	state := n.run(t, "ip route show table all; ip link show eth0; tc filter show dev eth0 ingress; nft list tables")
	if strings.Contains(state, vip.String()) || strings.Contains(state, "xdp") {
		t.Fatalf("%s is not clean:\n%s", n.Name(), state)
	}
}
