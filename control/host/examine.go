package host

import (
	"fmt"
	"net"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/xdplb/xdplb/internal/nic"
)

// ExamineBPFFS reports whether the BPF filesystem is mounted, or else why it could not be used.
func ExamineBPFFS() (mounted bool, err error) {
	var stat unix.Statfs_t
	if err := unix.Statfs(bpffsPath, &stat); err != nil {
		return false, fmt.Errorf("%s: %w", bpffsPath, err)
	}
	if stat.Type == unix.BPF_FS_MAGIC {
		if stat.Flags&unix.ST_RDONLY != 0 {
			return true, fmt.Errorf("%s is read-only", bpffsPath)
		}
		return true, nil
	}
	known, err := os.ReadFile("/proc/filesystems")
	if err == nil && !strings.Contains(string(known), "\tbpf\n") {
		err = fmt.Errorf("this kernel has no BPF filesystem to mount at %s", bpffsPath)
	}
	return false, err
}

// Driver returns the name of the interface's driver, or "" if it does not tell.
func (i Interface) Driver() string {
	port, _ := nic.ReadPort(i.Name)
	return port.Driver.Name
}

// ReadMTU returns the interface's MTU, or 0 if it is gone.
func (i Interface) ReadMTU() int {
	device, err := net.InterfaceByIndex(int(i.Index))
	if err != nil {
		return 0
	}
	return device.MTU
}
