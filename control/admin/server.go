// Package admin is how people and monitoring reach a running agent: a socket that only root can open
// for status and drain, and an HTTP listener for metrics and probes.
package admin

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log"
	"net"
	"net/http"
	"net/http/pprof"
	"net/netip"
	"os"
	"slices"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"golang.org/x/sync/errgroup"

	"github.com/xdplb/xdplb/control/host"
	"github.com/xdplb/xdplb/control/mailbox"
	"github.com/xdplb/xdplb/control/plan"
)

// SocketPath is where the agent answers the command line.
const SocketPath = host.RunDirectory + "/admin.sock"

const requestTimeout = 5 * time.Second

// An Agent is what the servers ask. Its methods fail if the agent's loop does not get to them in time.
type Agent interface {
	Status(context.Context) (Status, error)
	SetDrained(ctx context.Context, drained bool) error
}

// A Server holds the listeners.
type Server struct {
	// Pprof adds Go's profiles to the socket. They stay off the metrics listener, which anybody may reach.
	Pprof bool
	// Balancer is nil on a client.
	Balancer Balancer
	Upkeeper Upkeeper

	socket     net.Listener
	monitoring monitoring
}

// Listen opens the listeners. The caller must hold the host's lock.
func Listen(metricsAddress netip.AddrPort) (*Server, error) {
	probeAddress, _ := netip.ParseAddrPort(os.Getenv(ProbeVariable)) // Outside a pod there is none.
	ports, err := openMonitoringPorts(metricsAddress, probeAddress)
	if err != nil {
		return nil, err
	}
	if err := RemoveSocket(); err != nil {
		return nil, errors.Join(err, ports.close())
	}
	socket, err := net.Listen("unix", SocketPath)
	if err != nil {
		return nil, errors.Join(err, ports.close())
	}
	server := &Server{socket: socket, monitoring: monitoring{moved: mailbox.New[struct{}](), ports: ports}}
	if err := os.Chmod(SocketPath, 0o600); err != nil {
		return nil, errors.Join(err, server.Close())
	}
	return server, nil
}

// MetricsTaken reports whether another process has the metrics address. The server takes it once it is free.
func (s *Server) MetricsTaken() bool { return s.monitoring.current().metrics.Taken() }

// MoveMetrics serves metrics and probes at another address, or leaves them where they are and says why.
func (s *Server) MoveMetrics(address netip.AddrPort) error { return s.monitoring.move(address) }

// RemoveSocket removes what a killed agent left. The caller must hold the host's lock.
func RemoveSocket() error {
	if err := os.Remove(SocketPath); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// Close closes the listeners.
func (s *Server) Close() error {
	return errors.Join(ignoreClosed(s.socket.Close()), ignoreClosed(s.monitoring.current().close()))
}

func ignoreClosed(err error) error {
	if errors.Is(err, net.ErrClosed) || errors.Is(err, http.ErrServerClosed) {
		return nil
	}
	return err
}

// Run serves until ctx ends.
func (s *Server) Run(ctx context.Context, agent Agent, metrics prometheus.Gatherer) error {
	commands := withTimeout(withUpkeeper(withBalancer(commandRoutes(agent), s.Balancer), s.Upkeeper))
	if s.Pprof {
		commands = withProfiles(commands)
	}
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return serve(ctx, s.socket, commands) })
	group.Go(func() error {
		return s.monitoring.run(ctx, withTimeout(monitoringRoutes(agent, metrics)), withTimeout(probeRoutes(agent)))
	})
	return group.Wait()
}

func serve(ctx context.Context, listener net.Listener, routes http.Handler) error {
	server := &http.Server{
		Handler:        routes,
		ReadTimeout:    requestTimeout,
		WriteTimeout:   2 * requestTimeout,
		MaxHeaderBytes: 16 << 10,
		ErrorLog:       log.New(io.Discard, "", 0), // Any local user could fill the log.
	}
	// The agent has one thread, and a queue of requests on each connection would keep it from the loop for seconds.
	server.SetKeepAlivesEnabled(false)
	defer context.AfterFunc(ctx, func() { _ = server.Close() })()
	return ignoreClosed(server.Serve(listener))
}

func withTimeout(routes http.Handler) http.Handler {
	return http.TimeoutHandler(routes, requestTimeout, "the agent's loop is not responding\n")
}

// withProfiles adds routes that take as long as they are asked to, and work while the loop is stuck.
func withProfiles(others http.Handler) http.Handler {
	routes := http.NewServeMux()
	routes.Handle("/", others)
	routes.HandleFunc("GET /debug/pprof/", pprof.Index)
	routes.HandleFunc("GET /debug/pprof/profile", pprof.Profile)
	routes.HandleFunc("GET /debug/pprof/trace", pprof.Trace)
	return routes
}

func commandRoutes(agent Agent) http.Handler {
	routes := http.NewServeMux()
	routes.Handle("GET /status", withStatus(agent, func(w http.ResponseWriter, status Status) {
		_ = json.NewEncoder(w).Encode(status)
	}))
	for path, drained := range map[string]bool{"/drain": true, "/undrain": false} {
		routes.HandleFunc("POST "+path, func(w http.ResponseWriter, r *http.Request) {
			if err := agent.SetDrained(r.Context(), drained); err != nil {
				http.Error(w, err.Error(), http.StatusInternalServerError)
			}
		})
	}
	return routes
}

// Neither probe depends on a backend, a peer or a stranger: a restart would help with none of them.
func probeRoutes(agent Agent) *http.ServeMux {
	routes := http.NewServeMux()
	routes.Handle("GET /livez", withStatus(agent, func(w http.ResponseWriter, _ Status) { fmt.Fprintln(w, "ok") }))
	routes.Handle("GET /readyz", withStatus(agent, func(w http.ResponseWriter, status Status) {
		for _, vip := range status.VIPs {
			if vip.Passive == plan.PassiveStarting {
				http.Error(w, "starting", http.StatusServiceUnavailable)
				return
			}
		}
		fmt.Fprintln(w, "ok")
	}))
	return routes
}

func monitoringRoutes(agent Agent, metrics prometheus.Gatherer) http.Handler {
	routes := probeRoutes(agent)
	routes.Handle("GET /metrics", promhttp.HandlerFor(metrics, promhttp.HandlerOpts{DisableCompression: true, MaxRequestsInFlight: 4}))
	routes.HandleFunc("GET /announcing/{vip}", func(w http.ResponseWriter, r *http.Request) {
		withStatus(agent, func(w http.ResponseWriter, status Status) { answerAnnouncing(w, status, r.PathValue("vip")) }).ServeHTTP(w, r)
	})
	return routes
}

// answerAnnouncing tells a router or an outside balancer whether to send a VIP's traffic here.
func answerAnnouncing(w http.ResponseWriter, status Status, asked string) {
	address, _ := netip.ParseAddr(asked) // The zero address is no VIP.
	switch i := slices.IndexFunc(status.VIPs, func(vip VIP) bool { return vip.Address == address }); {
	case i < 0:
		http.Error(w, "that is no VIP of this node", http.StatusNotFound)
	case status.VIPs[i].AnnounceBy == "":
		http.Error(w, "this node never announces that VIP: on a member, set `announceBy: route` in place of `announce: false`", http.StatusNotFound)
	case !status.VIPs[i].Announcing:
		http.Error(w, "withdrawn", http.StatusServiceUnavailable)
	default:
		fmt.Fprintln(w, "ok")
	}
}

func withStatus(agent Agent, answer func(http.ResponseWriter, Status)) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		status, err := agent.Status(r.Context())
		if err != nil {
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
			return
		}
		answer(w, status)
	})
}
