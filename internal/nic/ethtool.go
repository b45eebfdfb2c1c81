package nic

import (
	"errors"
	"fmt"
	"unsafe"

	"golang.org/x/sys/unix"
)

// ReadPort asks an interface's own driver. One that does not tell its name has the name "".
func ReadPort(name string) (Port, error) {
	socket, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return Port{}, fmt.Errorf("open socket: %w", err)
	}
	defer unix.Close(socket)

	info, err := unix.IoctlGetEthtoolDrvinfo(socket, name)
	if err != nil && !errors.Is(err, unix.EOPNOTSUPP) {
		return Port{}, fmt.Errorf("read the driver of %q: %w", name, err)
	}
	lro, err := hasLRO(socket, name)
	if err != nil {
		return Port{}, fmt.Errorf("read the offloads of %q: %w", name, err)
	}
	return Port{Name: name, Driver: LookupDriver(unix.ByteSliceToString(info.Driver[:])), LRO: lro}, nil
}

// hasLRO uses the old request for flags, since the newer ones first need every feature's name.
func hasLRO(socket int, name string) (bool, error) {
	const flagLRO = 1 << 15 // ETH_FLAG_LRO
	value := struct{ command, flags uint32 }{command: unix.ETHTOOL_GFLAGS}
	request := struct {
		name  [unix.IFNAMSIZ]byte
		value unsafe.Pointer
		_     [16]byte // the rest of struct ifreq
	}{value: unsafe.Pointer(&value)}
	copy(request.name[:unix.IFNAMSIZ-1], name)

	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(socket), unix.SIOCETHTOOL, uintptr(unsafe.Pointer(&request))); errno != 0 {
		return false, errno
	}
	return value.flags&flagLRO != 0, nil
}
