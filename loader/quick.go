package loader

import (
	"fmt"
	"runtime"
	"unsafe"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"
)

// A quickValue has the same bytes in Go as in its map.
type quickValue interface {
	bpfLease | bpfEchoReply | bpfRival | bpfRivalCounts | bpfRivalAcks | bpfSightingTable
}

// accessEntry looks up or updates one entry of a plain array with a raw system call. The agent makes
// these in every probe round, and package pulse says why they bypass the scheduler.
func accessEntry[Value quickValue](command uintptr, array *ebpf.Map, index uint32, value *Value) error {
	// The part of union bpf_attr that these commands use, on a 64-bit machine.
	request := struct {
		mapFD, _   uint32
		key, value unsafe.Pointer
		flags      uint64
	}{mapFD: uint32(array.FD()), key: unsafe.Pointer(&index), value: unsafe.Pointer(value)}

	if uintptr(array.ValueSize()) != unsafe.Sizeof(*value) {
		return fmt.Errorf("%s does not hold values of type %T", array, *value)
	}
	_, _, errno := unix.RawSyscall(unix.SYS_BPF, command, uintptr(unsafe.Pointer(&request)), unsafe.Sizeof(request))
	runtime.KeepAlive(array)
	if errno != 0 {
		return fmt.Errorf("entry %d of %s: %w", index, array, errno)
	}
	return nil
}
