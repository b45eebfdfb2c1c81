package health

import (
	"errors"
	"net"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/lab/labtest"
)

// servePlainTCP is serve without Multipath TCP, whose listeners take no filter.
func servePlainTCP(t *testing.T, handler http.HandlerFunc) *httptest.Server {
	var plain net.ListenConfig
	plain.SetMultipathTCP(false)
	listener, err := plain.Listen(t.Context(), "tcp", "127.0.0.1:0")
	must(t, err)
	server := &httptest.Server{Listener: listener, Config: &http.Server{Handler: handler}}
	server.Start()
	t.Cleanup(server.Close)
	return server
}

// dropSYNs makes a listener deaf until the function that it returns is called. Its connections go on.
func dropSYNs(t *testing.T, listener net.Listener) (restore func()) {
	raw, err := listener.(*net.TCPListener).SyscallConn()
	must(t, err)
	dropAll := unix.SockFprog{Len: 1, Filter: &unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K}}
	must(t, raw.Control(func(fd uintptr) {
		must(t, unix.SetsockoptSockFprog(int(fd), unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, &dropAll))
	}))
	return func() {
		must(t, raw.Control(func(fd uintptr) { must(t, unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_DETACH_FILTER, 0)) }))
	}
}

// watchInPool returns a way to wait until the subject's verdict, and whether it is unanswered, are as wanted.
func watchInPool(t *testing.T, subject Subject) (await func(outcome Outcome, unanswered bool)) {
	pool := NewPool(nil)
	t.Cleanup(pool.Close)
	pool.Watch(map[Subject]struct{}{subject: {}})
	return func(outcome Outcome, unanswered bool) {
		t.Helper()
		for deadline := time.After(patience); ; {
			status, checked := pool.Verdicts()[subject]
			if checked && status.Outcome() == outcome && pool.Unanswered(subject) == unanswered {
				return
			}
			select {
			case <-pool.Changed():
			case <-deadline:
				t.Fatalf("the verdict is %+v, and unanswered is %t", status, pool.Unanswered(subject))
			}
		}
	}
}

func TestAnOverdueHandshakeIsToldBeforeTheVerdictChanges(t *testing.T) {
	server := servePlainTCP(t, ok)
	check := quick(config.CheckTCP)
	check.Timeout = time.Hour
	await := watchInPool(t, Subject{check, addressOf(server)})
	await(Passed, false)
	restore := dropSYNs(t, server.Listener)
	await(Passed, true)
	restore()
	await(Passed, false)

	dropSYNs(t, server.Listener)
	await(Passed, true)
	server.Close()
	await(Refused, false)
}

func TestTheKeptConnectionIsUsedWhileHandshakesTimeOut(t *testing.T) {
	var requests atomic.Int64
	server := servePlainTCP(t, func(http.ResponseWriter, *http.Request) { requests.Add(1) })
	check := quick(config.CheckHTTP)
	check.Timeout = 500 * time.Millisecond
	await := watchInPool(t, Subject{check, addressOf(server)})
	await(Passed, false)
	restore := dropSYNs(t, server.Listener)
	await(Silent, true)

	enough := requests.Load() + 3
	labtest.Eventually(t, func() error {
		if requests.Load() < enough {
			return errors.New("the requests have stopped")
		}
		return nil
	})
	await(Silent, true)
	restore()
	await(Passed, false)
}

func TestPatienceFollowsTheRoundTripAndNotALostSYN(t *testing.T) {
	var near, far prober
	near.endSilence(time.Second)
	for range 3 {
		far.endSilence(300 * time.Millisecond)
	}
	if near.patience() > 2*minPatience || far.patience() != 600*time.Millisecond {
		t.Errorf("it is %v after one repeated SYN, and %v with a round trip of 300ms", near.patience(), far.patience())
	}
}
