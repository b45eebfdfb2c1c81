package lab

import (
	"runtime"

	"golang.org/x/sys/unix"
)

// StayOnOneCPU ties the calling goroutine to a thread, and that to one CPU. The thread ends with the goroutine.
func StayOnOneCPU() error {
	runtime.LockOSThread()
	var allowed, one unix.CPUSet
	if err := unix.SchedGetaffinity(0, &allowed); err != nil {
		return err
	}
	for cpu := 0; one.Count() == 0; cpu++ {
		if allowed.IsSet(cpu) {
			one.Set(cpu)
		}
	}
	return unix.SchedSetaffinity(0, &one)
}
