package admin

import (
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"net/netip"
	"path/filepath"
	"strings"
	"testing"

	"github.com/xdplb/xdplb/control/plan"
)

// startServer runs one on a socket and a loopback port of its own.
func startServer(t *testing.T, agent *stillAgent, pprof bool) *Server {
	t.Helper()
	server := &Server{
		Pprof:      pprof,
		socket:     must(net.Listen("unix", filepath.Join(t.TempDir(), "s")))(t),
		monitoring: monitoring{ports: must(openMonitoringPorts(netip.MustParseAddrPort("127.0.0.1:0"), netip.AddrPort{}))(t)},
	}
	stopped := make(chan error)
	go func() { stopped <- server.Run(t.Context(), agent, agent.metrics()) }()
	t.Cleanup(func() {
		if err := <-stopped; err != nil {
			t.Error(err)
		}
	})
	return server
}

func (s *Server) metrics() net.Listener { return s.monitoring.current().metrics }

func expectCode(t *testing.T, listener net.Listener, path string, want int) {
	t.Helper()
	dial := func(ctx context.Context, _, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, listener.Addr().Network(), listener.Addr().String())
	}
	client := http.Client{Transport: &http.Transport{DisableKeepAlives: true, DialContext: dial}}
	response, err := client.Get("http://xdplb" + path)
	if err != nil {
		t.Fatal(err)
	}
	defer response.Body.Close()
	if response.StatusCode != want {
		t.Errorf("%s over %s: %s, want %d", path, listener.Addr().Network(), response.Status, want)
	}
}

func TestProfilesAreOptInAndOnlyOnTheSocket(t *testing.T) {
	for pprof, want := range map[bool]int{false: http.StatusNotFound, true: http.StatusOK} {
		server := startServer(t, exampleAgent(), pprof)
		expectCode(t, server.socket, "/debug/pprof/goroutine", want)
		expectCode(t, server.socket, "/status", http.StatusOK)
		expectCode(t, server.metrics(), "/debug/pprof/goroutine", http.StatusNotFound)
		expectCode(t, server.metrics(), "/status", http.StatusNotFound)
		expectCode(t, server.metrics(), "/metrics", http.StatusOK)
	}
}

func TestAnAgentWithNoStatusFailsScrapesAndProbes(t *testing.T) {
	server := startServer(t, &stillAgent{err: errors.New("stuck")}, true)
	expectCode(t, server.metrics(), "/metrics", http.StatusInternalServerError)
	expectCode(t, server.metrics(), "/livez", http.StatusServiceUnavailable)
	expectCode(t, server.socket, "/debug/pprof/goroutine", http.StatusOK)
}

func TestAConnectionGetsOneAnswer(t *testing.T) {
	conn := must(net.Dial("tcp", startServer(t, exampleAgent(), false).metrics().Addr().String()))(t)
	defer conn.Close()
	must(io.WriteString(conn, strings.Repeat("GET /livez HTTP/1.1\r\nHost: xdplb\r\n\r\n", 3)))(t)
	if answers, err := io.ReadAll(conn); strings.Count(string(answers), "200 OK") != 1 {
		t.Errorf("got %q, %v", answers, err)
	}
}

func TestOnlyAStartingAgentIsNotReady(t *testing.T) {
	for passive, want := range map[string]int{plan.PassiveStarting: http.StatusServiceUnavailable, plan.PassiveStranger: http.StatusOK} {
		agent := exampleAgent()
		agent.status.VIPs[0].Passive = passive
		server := startServer(t, agent, false)
		expectCode(t, server.metrics(), "/readyz", want)
		expectCode(t, server.metrics(), "/livez", http.StatusOK)
	}
}

func TestPollersLearnWhetherToSendAVIPHere(t *testing.T) {
	announcing, withdrawn, unannounced := exampleAgent(), exampleAgent(), exampleAgent()
	withdrawn.status.VIPs[0].Announcing = false
	unannounced.status.VIPs[0].AnnounceBy = ""
	for agent, want := range map[*stillAgent]int{announcing: http.StatusOK, withdrawn: http.StatusServiceUnavailable, unannounced: http.StatusNotFound} {
		server := startServer(t, agent, false)
		expectCode(t, server.metrics(), "/announcing/10.0.0.10", want)
		expectCode(t, server.metrics(), "/announcing/10.0.0.11", http.StatusNotFound)
		expectCode(t, server.metrics(), "/announcing/api", http.StatusNotFound)
	}
}
