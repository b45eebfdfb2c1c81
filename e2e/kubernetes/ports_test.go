//go:build kubernetes

package kubernetes

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/xdplb/xdplb/lab/labtest"
)

// A podPort is a service whose backends are pods behind the masters' DNAT rules. No socket on a master listens for it.
type podPort struct {
	name             string
	port, targetPort uint16
	// keepsClientIn lists the modes of kube-proxy in which the pod must see the client's address.
	keepsClientIn []proxyMode
}

// The target ports are those of testdata/web.yaml.
var podPorts = []podPort{
	{name: "host-port", port: 8080, targetPort: 8080, keepsClientIn: []proxyMode{iptablesMode, nftablesMode}},
	{name: "to-host-port", port: 80, targetPort: 8080},
	{name: "local-node-port", port: 30080, targetPort: 30080, keepsClientIn: []proxyMode{iptablesMode}},
	{name: "to-local-node-port", port: 81, targetPort: 30080},
	{name: "cluster-node-port", port: 30081, targetPort: 30081},
	{name: "to-cluster-node-port", port: 82, targetPort: 30081},
}

func (p podPort) address() netip.AddrPort { return netip.AddrPortFrom(vip, p.port) }

func (c *cluster) testPodPorts(t *testing.T) {
	first := c.masters[0]
	first.apply(t, render(t, "web.yaml", pauseImage))
	first.await(t, "kubectl rollout status --timeout=20s daemonset/web")
	c.awaitWeb(t)
	insiders := []place{first, startPod(t, first, first), c.worker, startPod(t, first, c.worker)}
	c.servePodPorts(t)

	for _, port := range podPorts {
		t.Run(port.name, func(t *testing.T) {
			c.requireBalanced(t, port)
			for _, from := range insiders {
				script := fmt.Sprintf(`curl -fsS --fail-early --max-time %.0f "http://%s/?[1-10]"`, dialTimeout.Seconds(), port.address())
				if _, err := from.try(script, ""); err != nil {
					t.Errorf("from %s: %v", from.Name(), err)
				}
			}
		})
	}
}

// awaitWeb waits until each master's rules lead to a pod, so that what fails at the VIP afterwards is xdplb's fault.
func (c *cluster) awaitWeb(t *testing.T) {
	t.Helper()
	for _, m := range c.masters {
		for _, port := range podPorts {
			await(t, func() error {
				_, err := c.client.askWeb(t.Context(), netip.AddrPortFrom(m.Addr(), port.targetPort))
				return err
			})
		}
	}
}

// servePodPorts adds podPorts to the masters' configs for the length of the test, and waits until all backends are Ready.
func (c *cluster) servePodPorts(t *testing.T) {
	const path = "/etc/xdplb/config.yaml"
	services := []string{fmt.Sprintf("{port: %d, targetPort: 6443, check: {type: https}}", c.Endpoint.Port())}
	for _, p := range podPorts {
		services = append(services, fmt.Sprintf("{name: %s, port: %d, targetPort: %d}", p.name, p.port, p.targetPort))
	}
	for _, m := range c.masters {
		before := m.run(t, "cat "+path)
		m.write(t, path, fmt.Sprintf("vips: [{address: %s, services: [%s]}]", vip, strings.Join(services, ", ")))
		t.Cleanup(func() {
			if !t.Failed() {
				m.write(t, path, before)
			}
		})
	}
	c.awaitReady(t, len(services))
}

// requireBalanced fails unless every master serves port to the outside client, and no request fails.
func (c *cluster) requireBalanced(t *testing.T, port podPort) {
	// Chance alone leaves one of three masters out once in 10^10 runs.
	const requests = 60
	served := map[string]int{}
	for range requests {
		answer := labtest.Must(c.client.askWeb(t.Context(), port.address()))(t)
		switch {
		case answer.source == c.client.Addr():
			served[answer.node]++
		case slices.Contains(port.keepsClientIn, c.ProxyMode):
			t.Fatalf("the pod on %s sees the client at %s", answer.node, answer.source)
		default: // A master that hides the client may choose a pod on any node.
			served[c.masterWith(t, answer.source).Name()]++
		}
	}
	if len(served) != len(c.masters) {
		t.Errorf("requests reached only %v", served)
	}
}

// masterWith returns the master that has address, on the network or on its pods' bridge.
func (c *cluster) masterWith(t *testing.T, address netip.Addr) *node {
	t.Helper()
	i := slices.IndexFunc(c.masters, func(m *node) bool { return m.Addr() == address || m.pods.Contains(address) })
	if i < 0 {
		t.Fatalf("%s is no master's address", address)
	}
	return c.masters[i]
}

// A webAnswer has the node of the pod that answered, and the source that it saw.
type webAnswer struct {
	node   string
	source netip.Addr
}

func (c *client) askWeb(ctx context.Context, address netip.AddrPort) (webAnswer, error) {
	web := http.Client{Timeout: dialTimeout, Transport: &http.Transport{
		DialContext:       func(ctx context.Context, _, _ string) (net.Conn, error) { return c.Dial(ctx, "tcp", address) },
		DisableKeepAlives: true,
	}}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+address.String(), nil)
	if err != nil {
		return webAnswer{}, err
	}
	response, err := web.Do(request)
	if err != nil {
		return webAnswer{}, err
	}
	defer response.Body.Close()
	var node, seen string
	if _, err := fmt.Fscanln(response.Body, &node, &seen); err != nil {
		return webAnswer{}, fmt.Errorf("read the answer from %s: %w", address, err)
	}
	source, err := netip.ParseAddr(seen)
	return webAnswer{node: node, source: source}, err
}
