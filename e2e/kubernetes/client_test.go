//go:build kubernetes

package kubernetes

import (
	"bufio"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/xdplb/xdplb/lab"
	"github.com/xdplb/xdplb/lab/labtest"
)

var (
	vip = netip.MustParseAddr("10.0.0.10")
	// defaultEndpoint is what xdplb serves when it is given only the VIP.
	defaultEndpoint = netip.AddrPortFrom(vip, 6443)
)

const dialTimeout = 10 * time.Second

// client is the administrator, on a host outside the cluster. Each request has a connection of its own.
type client struct {
	*lab.Host
	endpoint  netip.AddrPort
	tls       *tls.Config
	userAgent string
}

func (s *site) addClient(t *testing.T, endpoint netip.AddrPort) *client {
	return &client{Host: labtest.Must(s.lan.AddHost("client", "10.0.0.50/24"))(t), endpoint: endpoint, userAgent: "client"}
}

// trust gives c the credentials in a master's admin.conf.
func (c *client) trust(t *testing.T, master *node) {
	field := func(path string) []byte {
		return []byte(master.run(t, "kubectl config view --raw -o 'jsonpath={"+path+"}' | base64 -d"))
	}
	identity := labtest.Must(tls.X509KeyPair(field(".users[0].user.client-certificate-data"), field(".users[0].user.client-key-data")))(t)
	c.tls = &tls.Config{ServerName: c.endpoint.Addr().String(), RootCAs: x509.NewCertPool(), Certificates: []tls.Certificate{identity}}
	c.tls.RootCAs.AppendCertsFromPEM(field(".clusters[0].cluster.certificate-authority-data"))
}

// dial connects without keepalives, so that a dead peer is noticed only if the network says so.
func (c *client) dial(ctx context.Context) (net.Conn, error) {
	return c.DialWith(ctx, net.Dialer{KeepAlive: -1, Timeout: dialTimeout}, "tcp", c.endpoint)
}

// open starts a request, and returns the name of the master that serves it.
func (c *client) open(ctx context.Context, path string) (body io.ReadCloser, master string, err error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "https://"+c.endpoint.String()+path, nil)
	if err != nil {
		return nil, "", err
	}
	request.Header.Set("User-Agent", c.userAgent)
	transport := &http.Transport{
		DialContext:           func(ctx context.Context, _, _ string) (net.Conn, error) { return c.dial(ctx) },
		TLSClientConfig:       c.tls,
		TLSHandshakeTimeout:   dialTimeout,
		ResponseHeaderTimeout: dialTimeout,
		DisableKeepAlives:     true,
	}
	response, err := transport.RoundTrip(request)
	if err != nil {
		return nil, "", err
	}
	if response.StatusCode != http.StatusOK {
		return nil, "", errors.Join(fmt.Errorf("GET %s: %s", path, response.Status), response.Body.Close())
	}
	return response.Body, masterOf(response), nil
}

// masterOf relies on kubeadm, which puts the node's name in its apiserver's certificate.
func masterOf(response *http.Response) string {
	names := slices.DeleteFunc(slices.Clone(response.TLS.PeerCertificates[0].DNSNames), func(name string) bool {
		return strings.HasPrefix(name, "kubernetes")
	})
	return strings.Join(names, ",")
}

// awaitMasters waits until one round of requests all succeed, and reach each of masters.
func (c *client) awaitMasters(t *testing.T, masters ...*node) {
	t.Helper()
	await(t, func() error {
		served := map[string]int{}
		for range 20 {
			body, master, err := c.open(t.Context(), "/version")
			if err != nil {
				return err
			}
			body.Close()
			served[master]++
		}
		if slices.ContainsFunc(masters, func(m *node) bool { return served[m.Name()] == 0 }) {
			return fmt.Errorf("requests reached only %v", served)
		}
		return nil
	})
}

// watch follows the ConfigMap named beacon, and is idle unless that changes.
type watch struct {
	master string
	latest atomic.Pointer[string]
	ended  chan struct{}
	// Set once ended is closed.
	endedAt time.Time
	err     error
}

// openWatches returns watches that last as long as the test, at least three for each of masters.
func (c *client) openWatches(t *testing.T, masters []*node) []*watch {
	t.Helper()
	var watches []*watch
	count := map[string]int{}
	for slices.ContainsFunc(masters, func(m *node) bool { return count[m.Name()] < 3 }) {
		if len(watches) == 200 {
			t.Fatalf("the watches went to %v", count)
		}
		w := c.openWatch(t)
		watches = append(watches, w)
		count[w.master]++
	}
	return watches
}

func (c *client) openWatch(t *testing.T) *watch {
	t.Helper()
	body, master, err := c.open(t.Context(), "/api/v1/namespaces/default/configmaps?watch=1&resourceVersion=0&fieldSelector=metadata.name=beacon")
	labtest.Check(t, err)
	w := &watch{master: master, ended: make(chan struct{})}
	go w.read(body)
	return w
}

func (w *watch) read(body io.ReadCloser) {
	defer close(w.ended)
	defer body.Close()
	events := bufio.NewScanner(body)
	for events.Scan() {
		w.latest.Store(new(events.Text()))
	}
	w.endedAt, w.err = time.Now(), events.Err()
}

func (w *watch) hasEnded() bool {
	select {
	case <-w.ended:
		return true
	default:
		return false
	}
}

// awaitWatches changes the beacon from a master, and waits for each watch to deliver that or to end.
// It returns those that ended.
func awaitWatches(t *testing.T, from *node, watches []*watch) (ended []*watch) {
	t.Helper()
	mark := fmt.Sprint("mark-", time.Now().UnixNano())
	from.await(t, "kubectl annotate --overwrite configmap beacon mark="+mark)
	for _, w := range watches {
		await(t, func() error {
			if w.hasEnded() {
				ended = append(ended, w)
				return nil
			}
			if latest := w.latest.Load(); latest == nil || !strings.Contains(*latest, mark) {
				return fmt.Errorf("a watch on %s misses the change", w.master)
			}
			return nil
		})
	}
	return ended
}

// requireUnbroken fails unless each watch delivers a change.
func requireUnbroken(t *testing.T, from *node, watches []*watch) {
	t.Helper()
	if ended := awaitWatches(t, from, watches); len(ended) > 0 {
		first := ended[0]
		t.Fatalf("%d of %d watches broke, one on %s at %s: %v",
			len(ended), len(watches), first.master, first.endedAt.Format(time.StampMilli), first.err)
	}
}

// connections is how a stream of new connections fared.
type connections struct {
	opened int
	// refused were never established; dropped were, but ended within the TLS handshake.
	refused, dropped []error
	// longestGap is the longest time between two that succeeded.
	longestGap  time.Duration
	lastSuccess time.Time
}

// failures returns nil if none failed.
func (c connections) failures() error { return errors.Join(slices.Concat(c.refused, c.dropped)...) }

// connectDuring opens connections, one after another, for as long as disturb runs.
func (c *client) connectDuring(t *testing.T, disturb func()) connections {
	stop, done := make(chan struct{}), make(chan connections, 1)
	go func() {
		result := connections{lastSuccess: time.Now()}
		for {
			select {
			case <-stop:
				done <- result
				return
			case <-time.After(20 * time.Millisecond):
				c.connectOnce(t.Context(), &result)
			}
		}
	}()
	func() {
		defer close(stop) // also if disturb ends the test
		disturb()
	}()
	result := <-done
	t.Logf("%d new connections: %d refused, %d dropped, at most %s without a success",
		result.opened, len(result.refused), len(result.dropped), result.longestGap.Round(time.Millisecond))
	return result
}

func (c *client) connectOnce(ctx context.Context, result *connections) {
	stamped := func(err error) error { return fmt.Errorf("%s: %w", time.Now().Format(time.StampMilli), err) }
	result.opened++
	conn, err := c.dial(ctx)
	if err != nil {
		result.refused = append(result.refused, stamped(err))
		return
	}
	defer conn.Close()
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	if err := tls.Client(conn, c.tls).HandshakeContext(ctx); err != nil {
		result.dropped = append(result.dropped, stamped(err))
		return
	}
	result.longestGap = max(result.longestGap, time.Since(result.lastSuccess))
	result.lastSuccess = time.Now()
}
