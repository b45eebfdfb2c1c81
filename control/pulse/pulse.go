// Package pulse is a ticker that wakes only one thread.
//
// Each of Go's own timers also wakes the runtime's monitor thread, and so does the first ordinary
// system call after a sleep. For a loop that does little fifty times a second, that is a third of
// its cost. So the round is timed by a timerfd, and its system calls, none of which blocks, are raw.
package pulse

import (
	"fmt"
	"os"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/xdplb/xdplb/control/mailbox"
)

// A Ticker signals on C at intervals. Ticks that nobody waits for are merged.
type Ticker struct {
	C     mailbox.Mailbox[struct{}]
	timer *os.File
	raw   syscall.RawConn
}

// NewTicker returns a ticker that starts with the first Reset.
func NewTicker() (*Ticker, error) {
	descriptor, err := unix.TimerfdCreate(unix.CLOCK_MONOTONIC, unix.TFD_NONBLOCK|unix.TFD_CLOEXEC)
	if err != nil {
		return nil, fmt.Errorf("make a timer: %w", err)
	}
	t := &Ticker{C: mailbox.New[struct{}](), timer: os.NewFile(uintptr(descriptor), "timerfd")}
	if t.raw, err = t.timer.SyscallConn(); err != nil {
		t.Stop()
		return nil, err
	}
	go t.run()
	return t, nil
}

// run ends when the timer is closed.
func (t *Ticker) run() {
	var expirations uint64
	_ = t.raw.Read(func(descriptor uintptr) (done bool) {
		if _, _, errno := unix.RawSyscall(unix.SYS_READ, descriptor, uintptr(unsafe.Pointer(&expirations)), unsafe.Sizeof(expirations)); errno == 0 {
			t.C.Put(struct{}{})
		}
		return false
	})
}

// Reset sets the interval, counting from now. It drops a tick that has not been taken.
func (t *Ticker) Reset(interval time.Duration) (err error) {
	select {
	case <-t.C:
	default:
	}
	period := unix.NsecToTimespec(interval.Nanoseconds())
	if controlErr := t.raw.Control(func(descriptor uintptr) {
		err = unix.TimerfdSettime(int(descriptor), 0, &unix.ItimerSpec{Interval: period, Value: period}, nil)
	}); controlErr != nil {
		return controlErr
	}
	return err
}

// Stop ends the ticks.
func (t *Ticker) Stop() { _ = t.timer.Close() }
