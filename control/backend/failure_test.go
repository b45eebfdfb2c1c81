package backend

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/control/sockets"
	"github.com/xdplb/xdplb/internal/netfilter"
	"github.com/xdplb/xdplb/lab/labtest"
	"github.com/xdplb/xdplb/loader"
)

var service = netip.MustParseAddrPort("10.0.0.10:6443")

// A fakeKernel has one listener and some connections. Its broken call fails, with part of its answer.
type fakeKernel struct {
	port        uint16
	connections atomic.Int32
	broken      atomic.Value // the name of a method
}

func (k *fakeKernel) outcome(method string) error {
	if k.broken.Load() == method {
		return unix.ENOBUFS
	}
	return nil
}

func (k *fakeKernel) Listeners() (sockets.Listeners, error) {
	if err := k.outcome("Listeners"); err != nil {
		return sockets.Listeners{}, err
	}
	return sockets.Listeners{k.port: {netip.IPv4Unspecified()}}, nil
}

func (*fakeKernel) UDPListeners() (sockets.Listeners, error) { return sockets.Listeners{}, nil }

func (k *fakeKernel) UDPFlows() (map[netip.AddrPort]loader.UDPFlows, error) {
	return nil, k.outcome("UDPFlows")
}

func (k *fakeKernel) VisitConnections(_ []netip.Addr, visit func(sockets.Connection)) error {
	for i := range k.connections.Load() {
		visit(sockets.Connection{Local: service, Remote: netip.AddrPortFrom(netip.MustParseAddr("10.0.0.100"), uint16(i)), Open: true})
		if err := k.outcome("VisitConnections"); err != nil {
			return err
		}
	}
	return k.outcome("VisitConnections")
}

func (k *fakeKernel) VisitTranslations([]netip.Addr, func(netfilter.Translation)) error {
	return k.outcome("VisitTranslations")
}
func (k *fakeKernel) SweepFlows(func(loader.Flow) bool) error { return k.outcome("SweepFlows") }
func (k *fakeKernel) Accepted() (uint64, error)               { return uint64(loader.Now()), nil }
func (k *fakeKernel) Translated() (uint64, error)             { return 1, k.outcome("Translated") }
func (k *fakeKernel) Close()                                  {}

// A rig is a monitor whose checks go to a real listener on loopback.
type rig struct {
	t        *testing.T
	listener net.Listener
	port     uint16
	monitor  *Monitor
}

func newRig(t *testing.T) *rig {
	t.Parallel()
	listener := labtest.Must(net.Listen("tcp", "127.0.0.1:0"))(t)
	t.Cleanup(func() { listener.Close() })
	return &rig{t: t, listener: listener, port: netip.MustParseAddrPort(listener.Addr().String()).Port()}
}

func (r *rig) start(monitor *Monitor, run func(context.Context) error) {
	r.monitor = monitor
	check := config.Check{Type: config.CheckTCP, Port: r.port, Interval: 10 * time.Millisecond, Timeout: time.Minute}
	monitor.Targets.Put(Targets{
		VIPs:      []config.VIP{{Address: service.Addr(), Services: []config.Service{{Port: service.Port(), TargetPort: r.port, Check: check}}}},
		Addresses: map[netip.Addr]netip.Addr{service.Addr(): netip.MustParseAddr("127.0.0.1")},
	})
	var running sync.WaitGroup
	r.t.Cleanup(running.Wait)
	running.Go(func() {
		if err := run(r.t.Context()); err != nil {
			r.t.Errorf("the monitor ended: %v", err)
		}
	})
}

func (r *rig) startFake(connections int32, broken string) *fakeKernel {
	kernel := &fakeKernel{port: r.port}
	kernel.connections.Store(connections)
	kernel.broken.Store(broken)
	monitor := newMonitor(kernel, nil)
	r.start(monitor, monitor.Run)
	return kernel
}

func (r *rig) await(what string, wanted func(Snapshot) bool) Snapshot {
	r.t.Helper()
	deadline := time.After(20 * time.Second)
	for {
		select {
		case snapshot := <-r.monitor.Snapshots:
			if wanted(snapshot) {
				return snapshot
			}
		case <-deadline:
			r.t.Fatalf("no snapshot has %s", what)
		}
	}
}

func healthy(s Snapshot) bool    { return s.Backends[service].Healthy }
func unhealthy(s Snapshot) bool  { return s.Backends[service].Checked && !healthy(s) }
func hasProblem(s Snapshot) bool { return s.Problem != nil }

func TestWhileTheKernelFailsTheMonitorKeepsWhatItKnewAndFollowsTheChecks(t *testing.T) {
	for _, method := range []string{"Listeners", "VisitConnections", "VisitTranslations", "Translated", "SweepFlows"} {
		t.Run(method, func(t *testing.T) {
			r := newRig(t)
			kernel := r.startFake(3, "")
			r.await("a healthy backend", healthy)

			kernel.broken.Store(method)
			r.await("a problem", hasProblem)
			r.listener.Close()
			got := r.await("a failed check", unhealthy)
			if !errors.Is(got.Problem, unix.ENOBUFS) {
				t.Errorf("the problem is %v", got.Problem)
			}
			if !got.Backends[service].Listener.IsValid() || got.Census.TotalOpen() != 3 || got.Census.Lists[service.Addr()].Len() != 3 {
				t.Errorf("it has forgotten the listener or some of three connections: %+v", got)
			}

			kernel.connections.Store(0)
			kernel.broken.Store("")
			r.await("no problem and no connection", func(s Snapshot) bool { return !hasProblem(s) && s.Census.TotalOpen() == 0 })
		})
	}
}

func TestAZeroDoesNotOutlastTheAbilityToCount(t *testing.T) {
	r := newRig(t)
	kernel := r.startFake(0, "")
	before := r.await("a healthy backend", healthy)
	kernel.broken.Store("VisitConnections")
	if got := r.await("a problem", hasProblem).Census; got.Open[service] == 0 || got.Sockets[service] == 0 {
		t.Errorf("it still claims to have no connection: %+v", got)
	}
	if before.Census.TotalOpen() != 0 {
		t.Errorf("a published census was modified: %+v", before.Census)
	}
}

func TestAMonitorThatIsDeniedNetlinkFromTheStartGoesOn(t *testing.T) {
	labtest.RequireRoot(t)
	r := newRig(t)
	dataplane := labtest.Must(loader.Create())(t)
	t.Cleanup(func() { dataplane.Close() })
	monitor := NewMonitor(dataplane, nil)
	r.start(monitor, func(ctx context.Context) error {
		if err := denySockets(); err != nil {
			return err
		}
		return monitor.Run(ctx)
	})

	r.await("a backend that takes connections", func(s Snapshot) bool { return healthy(s) && s.Backends[service].Redirected })
	for range 12 {
		got := r.await("anything", func(Snapshot) bool { return true })
		if !errors.Is(got.Problem, unix.EPERM) || got.Census.Open[service] == 0 || got.Census.Sockets[service] == 0 {
			t.Fatalf("got %+v, want the problem and no count of zero", got)
		}
		if len(got.Census.Lists) > 0 {
			t.Fatal("it has lists, which would replace those that an earlier agent left with the stores")
		}
	}
	r.listener.Close()
	r.await("a failed check", unhealthy)
}

// denySockets has the kernel refuse the calling goroutine any new socket. Its thread ends with it.
func denySockets() error {
	runtime.LockOSThread()
	filter := []unix.SockFilter{
		{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS}, // the number of the system call
		{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: unix.SYS_SOCKET, Jf: 1},
		{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ERRNO | uint32(unix.EPERM)},
		{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ALLOW},
	}
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	if _, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, 0, uintptr(unsafe.Pointer(&program))); errno != 0 {
		return errno
	}
	return nil
}
