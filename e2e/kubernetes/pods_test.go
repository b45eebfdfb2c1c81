//go:build kubernetes

package kubernetes

import (
	"crypto/rand"
	"fmt"
	"net/netip"
	"strings"
	"testing"
)

// A place is where scripts run: a node, or a pod on one.
type place interface {
	Name() string
	try(script, input string) (string, error)
}

// pod is a running pod with a network of its own.
type pod struct {
	node      *node
	container string
}

// startPod starts a pod that lasts as long as the test.
func startPod(t *testing.T, from, n *node) *pod {
	t.Helper()
	name := "probe-" + strings.ToLower(rand.Text())
	from.apply(t, fmt.Sprintf(`{"apiVersion": "v1", "kind": "Pod", "metadata": {"name": %q},
		"spec": {"nodeName": %q, "terminationGracePeriodSeconds": 0, "containers": [{"name": "probe", "image": %q}]}}`,
		name, n.Name(), pauseImage))
	from.await(t, "kubectl wait --timeout=20s --for=condition=Ready pod/"+name)
	id := from.await(t, "kubectl get pod -o jsonpath={.status.containerStatuses[0].containerID} "+name)
	return &pod{node: n, container: strings.TrimPrefix(id, "containerd://")}
}

func (p *pod) Name() string { return "a pod on " + p.node.Name() }

// try runs a shell script in the pod, without the help of the API.
func (p *pod) try(script, input string) (string, error) {
	quoted := "'" + strings.ReplaceAll(script, "'", `'\''`) + "'"
	return p.node.try("ctr --namespace k8s.io tasks exec --exec-id probe "+p.container+" busybox sh -euc "+quoted, input)
}

// The Services that lead to the API. The second is in testdata/api-service.yaml.
var (
	serviceToMasters = netip.MustParseAddrPort("10.96.0.1:443")
	serviceToVIP     = netip.MustParseAddrPort("10.96.0.2:443")
)

// askAPI asks for the version over ten connections to address, and fails unless an apiserver answers each.
func askAPI(from place, address netip.AddrPort) error {
	_, err := from.try(fmt.Sprintf(`ca=/etc/kubernetes/pki/ca.crt
		[ -e $ca ] || ca=/var/run/secrets/kubernetes.io/serviceaccount/ca.crt
		curl -fsS --fail-early --max-time %.0f --cacert $ca --http1.1 -H "Connection: close" \
			--connect-to kubernetes:443:%s "https://kubernetes/version?[1-10]" >/dev/null`, dialTimeout.Seconds(), address), "")
	if err != nil {
		return fmt.Errorf("%s does not reach the API at %s: %w", from.Name(), address, err)
	}
	return nil
}

func (c *cluster) testAPIServersRestart(t *testing.T) {
	c.masters[0].apply(t, render(t, "api-service.yaml", c.Endpoint))
	c.awaitAPI(t, c.worker, startPod(t, c.masters[0], c.worker))
	for _, m := range c.masters {
		c.restartAPIServer(t, m)
	}
	c.awaitHealthy(t)
}

// awaitAPI waits until places reach the API in every way. kube-proxy takes a moment to follow a change.
func (c *cluster) awaitAPI(t *testing.T, places ...place) {
	t.Helper()
	for _, from := range places {
		for _, address := range []netip.AddrPort{c.Endpoint, serviceToMasters, serviceToVIP} {
			await(t, func() error { return askAPI(from, address) })
		}
	}
}

func (c *cluster) restartAPIServer(t *testing.T, m *node) {
	const manifest = "/etc/kubernetes/manifests/kube-apiserver.yaml"
	places := []place{m, startPod(t, c.masters[0], m)}
	c.awaitAPI(t, places...)
	// To close a pod's sockets, the agent must see namespaces that are younger than itself.
	m.run(t, "stat -f -c %T /proc/$(pidof xdplb)/root/run/netns/* | grep nsfs")

	result := c.client.connectDuring(t, func() {
		m.run(t, "mv "+manifest+" /root/")
		m.await(t, "! pidof kube-apiserver")
		// The master and its pods get to the others meanwhile.
		for _, from := range places {
			for _, address := range []netip.AddrPort{c.Endpoint, serviceToVIP} {
				if err := askAPI(from, address); err != nil {
					t.Errorf("while its own apiserver is down, %v", err)
				}
			}
		}
		m.run(t, "mv /root/kube-apiserver.yaml "+manifest)
		c.client.awaitMasters(t, m)
	})
	// A listener that closes takes with it the connection that it has yet to accept.
	if len(result.refused) > 0 || len(result.dropped) > 1 {
		t.Errorf("while %s restarted:\n%v", m.Name(), result.failures())
	}
}
