package control

import (
	"debug/elf"
	"runtime/debug"
	"time"

	"golang.org/x/sys/unix"
)

// startupTime covers what the parts do only once, such as loading further programs and joining.
const startupTime = 3 * time.Second

// shedStartup gives back the memory that only starting took.
func shedStartup() {
	debug.FreeOSMemory()

	// The kernel maps the neighbours of each page that is touched, so by now nearly all of the binary is resident.
	// What is needed again comes back from the page cache. A relocatable binary is not where its headers say.
	binary, err := elf.Open("/proc/self/exe")
	if err != nil {
		return
	}
	defer binary.Close()
	for _, segment := range binary.Progs {
		if binary.Type == elf.ET_EXEC && segment.Type == elf.PT_LOAD && segment.Flags&elf.PF_W == 0 {
			_, _, _ = unix.Syscall(unix.SYS_MADVISE, uintptr(segment.Vaddr), uintptr(segment.Memsz), unix.MADV_DONTNEED)
		}
	}
}
