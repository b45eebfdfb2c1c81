package loader

import (
	"errors"
	"fmt"
	"os"
	"time"
	"unsafe"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/ringbuf"

	"github.com/xdplb/xdplb/loader/table"
)

// A Heartbeat is what a member's latest says.
type Heartbeat uint32

// The kinds of heartbeat. One that is overdue counts as none.
const (
	NoHeartbeat      = Heartbeat(watchdogHeardHEARD_NOTHING)
	StirredHeartbeat = Heartbeat(watchdogHeardHEARD_STIRRED)
	CalmHeartbeat    = Heartbeat(watchdogHeardHEARD_CALM)
)

// A Watchdog follows a member's heartbeats with a timer in the kernel, so that no process has to wake for them.
// It attaches nothing, and ends with the process.
type Watchdog struct {
	objects watchdogObjects
	reader  *ringbuf.Reader
	alarms  chan struct{}
}

// NewWatchdog waits for the verifier. It fails on a kernel that has no timers for programs, as under PREEMPT_RT.
func (d *Dataplane) NewWatchdog() (*Watchdog, error) {
	spec, err := loadWatchdog()
	if err != nil {
		return nil, err
	}
	spec.Maps[watchdogMapAlarms].MaxEntries = uint32(os.Getpagesize())
	var objects watchdogObjects
	options := &ebpf.CollectionOptions{MapReplacements: map[string]*ebpf.Map{watchdogMapHeartbeat: d.maps.Heartbeat}}
	if err := spec.LoadAndAssign(&objects, options); err != nil {
		return nil, explainLoad("load program "+watchdogProgXdplbWatchdog, err)
	}
	reader, err := ringbuf.NewReader(objects.Alarms)
	if err != nil {
		return nil, errors.Join(fmt.Errorf("read the watchdog's alarms: %w", err), objects.Close())
	}
	w := &Watchdog{objects: objects, reader: reader, alarms: make(chan struct{}, 1)}
	go w.forward()
	return w, nil
}

// forward ends when the reader is closed.
func (w *Watchdog) forward() {
	for record := new(ringbuf.Record); w.reader.ReadInto(record) == nil; {
		select {
		case w.alarms <- struct{}{}:
		default:
		}
	}
}

// Watch returns an instance's latest heartbeat, of which the dataplane notes none before the first call for it.
// Unless there is none, Alarms signals when one is older than patience, and with untilStirred also soon after one
// that is not calm. Watch waits for nothing.
func (w *Watchdog) Watch(instance table.Instance, patience time.Duration, untilStirred bool) Heartbeat {
	order := watchdogOrder{Instance: uint64(instance), Patience: uint64(patience), UntilStirred: untilStirred}
	heard, err := w.objects.XdplbWatchdog.Run(&ebpf.RunOptions{Data: unsafe.Slice((*byte)(unsafe.Pointer(&order)), unsafe.Sizeof(order))})
	if err != nil {
		return NoHeartbeat // The caller then goes by its own echoes.
	}
	return Heartbeat(heard)
}

// Alarms signals as Watch says.
func (w *Watchdog) Alarms() <-chan struct{} { return w.alarms }

// Close stops the timer and unloads the program.
func (w *Watchdog) Close() error { return errors.Join(w.reader.Close(), w.objects.Close()) }
