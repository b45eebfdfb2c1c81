package loader

import (
	"fmt"
	"os"
	"sync"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// KernelTime is a reading of CLOCK_MONOTONIC, the clock that the dataplane has.
type KernelTime time.Duration

// Now reads the dataplane's clock.
func Now() KernelTime {
	var now unix.Timespec
	// Raw for the same reason as accessEntry. It fails only for an unknown clock.
	_, _, _ = unix.RawSyscall(unix.SYS_CLOCK_GETTIME, unix.CLOCK_MONOTONIC, uintptr(unsafe.Pointer(&now)), 0)
	return KernelTime(now.Nano()) - namespaceOffset()
}

// namespaceOffset is how far this process's time namespace sets CLOCK_MONOTONIC ahead of the kernel's
// own, which programs read. It can't change while a process is in the namespace.
var namespaceOffset = sync.OnceValue(func() KernelTime {
	// The file is missing where the kernel has no time namespaces. Its first line is this clock's.
	offsets, _ := os.ReadFile("/proc/self/timens_offsets")
	var clock string
	var seconds, nanoseconds int64
	if _, err := fmt.Sscan(string(offsets), &clock, &seconds, &nanoseconds); err != nil {
		return 0
	}
	return KernelTime(time.Duration(seconds)*time.Second + time.Duration(nanoseconds))
})

// A Lease tells the dataplane that an agent is present, which it repeats in its echo replies.
type Lease struct {
	ExpiresAt KernelTime
	Revision  uint64 // of the agent's latest report
	EchoToken uint64 // only echo replies that bear it are recorded
	// Connections is how many this node has open, which other members show.
	Connections uint32
}

// SetLease replaces the lease.
func (d *Dataplane) SetLease(lease Lease) error {
	raw := bpfLease{ExpiresAt: uint64(lease.ExpiresAt), Revision: lease.Revision, EchoToken: lease.EchoToken, Connections: lease.Connections}
	return accessEntry(unix.BPF_MAP_UPDATE_ELEM, d.maps.Lease, firstEntry, &raw)
}

// Lease returns the lease that an agent last set.
func (d *Dataplane) Lease() (Lease, error) {
	var raw bpfLease
	err := d.maps.Lease.Lookup(firstEntry, &raw)
	return Lease{ExpiresAt: KernelTime(raw.ExpiresAt), Revision: raw.Revision, EchoToken: raw.EchoToken, Connections: raw.Connections}, err
}
