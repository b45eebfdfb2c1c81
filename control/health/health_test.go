package health

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xdplb/xdplb/control/config"
)

const patience = 20 * time.Second

var (
	healthy = Status{Healthy: true}
	refused = Status{Failure: Refused, Reason: "connection refused"}
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func quick(kind config.CheckType) config.Check {
	return config.Check{Type: kind, Path: "/readyz", Interval: 5 * time.Millisecond, Timeout: patience}
}

func addressOf(server *httptest.Server) netip.AddrPort {
	return netip.MustParseAddrPort(server.Listener.Addr().String())
}

func ok(http.ResponseWriter, *http.Request) {}

func serve(t *testing.T, handler http.HandlerFunc) *httptest.Server {
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	return server
}

// watcher runs a Checker until the test ends.
type watcher struct {
	t       *testing.T
	reports chan Status
	checks  atomic.Int64
}

func watch(t *testing.T, check config.Check, target netip.AddrPort) *watcher {
	w := &watcher{t: t, reports: make(chan Status, 100)}
	checker := New(check, target)
	checker.OnLatency = func(time.Duration) { w.checks.Add(1) }
	var running sync.WaitGroup
	running.Go(func() { checker.Run(t.Context(), func(status Status) { w.reports <- status }) })
	t.Cleanup(running.Wait)
	return w
}

func (w *watcher) next() Status {
	w.t.Helper()
	select {
	case status := <-w.reports:
		return status
	case <-time.After(patience):
		w.t.Fatal("no report came")
		return Status{}
	}
}

func (w *watcher) expect(want Status) {
	w.t.Helper()
	if got := w.next(); got != want {
		w.t.Fatalf("got %+v, want %+v", got, want)
	}
}

// await skips reports up to the first whose reason holds text, or the first healthy one if text is empty.
func (w *watcher) await(text string) {
	w.t.Helper()
	for {
		status := w.next()
		w.t.Logf("reported %+v", status)
		if status.Healthy == (text == "") && strings.Contains(status.Reason, text) {
			return
		}
	}
}

// expectSilence lets some checks run, none of which may be reported.
func (w *watcher) expectSilence() {
	w.t.Helper()
	enough, deadline := w.checks.Load()+10, time.Now().Add(patience)
	for w.checks.Load() < enough {
		if time.Now().After(deadline) {
			w.t.Fatal("the checks have stopped")
		}
		time.Sleep(time.Millisecond)
	}
	if len(w.reports) > 0 {
		w.t.Fatalf("unexpected report %+v", <-w.reports)
	}
}

func TestAnswers(t *testing.T) {
	const hint = "; if this lasts, give the check certFile and keyFile, or tokenFile"
	for _, test := range []struct {
		code int
		body string
		want Status
	}{
		{200, "ok", healthy},
		{204, "", healthy},
		{302, "", Status{Reason: "/readyz: 302"}},
		{401, "", Status{Reason: "/readyz: 401" + hint, Unauthorized: true}},
		{403, "", Status{Reason: "/readyz: 403" + hint, Unauthorized: true}},
		{500, "[+]ping ok\n[-]etcd failed: reason withheld\nreadyz check failed\n", Status{Reason: "/readyz: 500, etcd failed"}},
		{500, "[-]a failed\n[-]b failed\n[-]c failed\n", Status{Reason: "/readyz: 500, a, b and 1 more failed"}},
		{500, "[-]\x1b[2J\rx failed", Status{Reason: `/readyz: 500, \x1b[2J\rx failed`}},
		{500, "[-]" + strings.Repeat("x", 999), Status{Reason: "/readyz: 500, " + strings.Repeat("x", 111) + "..."}},
	} {
		t.Run(fmt.Sprint(test.code), func(t *testing.T) {
			server := serve(t, func(w http.ResponseWriter, r *http.Request) {
				if r.RequestURI == "/readyz?verbose" {
					w.Header().Set("Location", "/elsewhere")
					w.WriteHeader(test.code)
					_, _ = io.WriteString(w, test.body)
				}
			})
			check := quick(config.CheckHTTP)
			check.Path += "?verbose"
			w := watch(t, check, addressOf(server))
			w.expect(test.want)
			w.expectSilence()
		})
	}
}

func TestFailureAndRecovery(t *testing.T) {
	var code atomic.Int32
	code.Store(http.StatusOK)
	server := serve(t, func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(int(code.Load())) })
	w := watch(t, quick(config.CheckHTTP), addressOf(server))
	w.expect(healthy)
	code.Store(http.StatusServiceUnavailable)
	w.expect(Status{Reason: "/readyz: 503"})
	code.Store(http.StatusOK)
	w.expect(healthy)
}

func TestEndlessBodyIsCutShort(t *testing.T) {
	server := serve(t, func(w http.ResponseWriter, r *http.Request) {
		_, _ = w.Write(make([]byte, 4*maxBodySize))
		<-r.Context().Done()
	})
	watch(t, quick(config.CheckHTTP), addressOf(server)).expect(healthy)
}

func TestSwitchOfProtocolsDoesNotHangTheCheck(t *testing.T) {
	server := serve(t, func(w http.ResponseWriter, _ *http.Request) {
		conn, _, _ := http.NewResponseController(w).Hijack()
		defer conn.Close()
		_, _ = io.WriteString(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: upgrade\r\nUpgrade: other\r\n\r\n")
		<-t.Context().Done()
	})
	check := quick(config.CheckHTTP)
	check.Interval = time.Hour
	watch(t, check, addressOf(server)).expect(Status{Reason: "/readyz: 101"})
}

func TestRequestsShareAConnectionButALostListenerIsNoticed(t *testing.T) {
	var clients sync.Map
	var connections atomic.Int32
	server := serve(t, func(_ http.ResponseWriter, r *http.Request) {
		if _, seen := clients.LoadOrStore(r.RemoteAddr, true); !seen {
			connections.Add(1)
		}
	})
	w := watch(t, quick(config.CheckHTTP), addressOf(server))
	w.expect(healthy)
	w.expectSilence()
	if n := connections.Load(); n != 1 {
		t.Errorf("the requests used %d connections, want 1", n)
	}
	must(t, server.Listener.Close())
	w.await(refused.Reason)
}

func TestCrashIsNoticedBetweenChecks(t *testing.T) {
	server := httptest.NewTLSServer(http.HandlerFunc(ok))
	check := quick(config.CheckHTTPS)
	check.Interval = time.Hour
	w := watch(t, check, addressOf(server))
	w.expect(healthy)
	server.Close()
	w.expect(refused)
}

// listen returns a loopback listener that nobody accepts from, with room for one connection.
func listen(t *testing.T) (fd int, address netip.AddrPort) {
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	must(t, err)
	t.Cleanup(func() { listener.Close() })
	raw, err := listener.SyscallConn()
	must(t, err)
	must(t, raw.Control(func(descriptor uintptr) { fd = int(descriptor) }))
	must(t, unix.Listen(fd, 0))
	return fd, netip.MustParseAddrPort(listener.Addr().String())
}

func TestTCPCheck(t *testing.T) {
	server := serve(t, ok)
	w := watch(t, quick(config.CheckTCP), addressOf(server))
	w.expect(healthy)
	server.Close()
	w.await(refused.Reason)
}

func TestKnockIsNeverAccepted(t *testing.T) {
	// A knock that is stalled for longer than the kernel delays an ACK does get through, so one clean try is enough.
	for range 10 {
		fd, address := listen(t)
		if seen := newProber(quick(config.CheckTCP), address).knock(t.Context()); seen != pass() {
			t.Fatalf("got %+v, want a pass", seen)
		}
		if ready, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 50); err == nil && ready == 0 {
			return
		}
	}
	t.Error("every knock left a connection for the server to accept")
}

func TestUnansweredHandshakeIsUnreachable(t *testing.T) {
	_, address := listen(t)
	filler, err := net.DialTCP("tcp", nil, net.TCPAddrFromAddrPort(address)) // a full queue drops SYNs
	must(t, err)
	defer filler.Close()
	check := quick(config.CheckTCP)
	check.Timeout = 20 * time.Millisecond
	watch(t, check, address).expect(Status{Failure: Silent, Reason: "connect timed out", Unreachable: true})
}

func TestUnansweredRequestIsNotUnreachable(t *testing.T) {
	server := serve(t, func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() })
	check := quick(config.CheckHTTP)
	check.Timeout = 200 * time.Millisecond
	watch(t, check, addressOf(server)).await("/readyz: timed out")
}

func TestNoneIsAlwaysHealthy(t *testing.T) {
	watch(t, config.Check{Type: config.CheckNone}, netip.AddrPort{}).expect(healthy)
}

func TestStoppingIsNoVerdict(t *testing.T) {
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	server := serve(t, func(_ http.ResponseWriter, r *http.Request) {
		stop()
		<-r.Context().Done()
	})
	New(quick(config.CheckHTTP), addressOf(server)).Run(ctx, func(status Status) { t.Errorf("reported %+v", status) })
}

// BenchmarkHTTPSCheck includes the server's share of the work.
func BenchmarkHTTPSCheck(b *testing.B) {
	server := httptest.NewTLSServer(http.HandlerFunc(ok))
	defer server.Close()
	prober := newProber(quick(config.CheckHTTPS), addressOf(server))
	defer prober.close()
	b.ReportAllocs()
	for b.Loop() {
		if seen := prober.probe(b.Context()); seen != pass() {
			b.Fatal(seen)
		}
	}
}
