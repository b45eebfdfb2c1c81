package hook

import (
	"errors"
	"io"
	"os"

	"golang.org/x/sys/unix"
)

// RootVariable names the variable by which the static pod tells the agent its Host.Root.
const RootVariable = "XDPLB_HOST_ROOT"

// A Host is the machine whose programs and certificate authorities hooks use.
type Host struct {
	// Root is where an agent in a container finds the machine's files. It is empty if they are the agent's own.
	Root string
}

// open follows links as the host would: an absolute one starts at the host's root.
func (h Host) open(path string) (*os.File, error) {
	if h.Root == "" {
		return openOwn(path)
	}
	root, err := os.Open(h.Root)
	if err != nil {
		return nil, err
	}
	defer root.Close()
	how := unix.OpenHow{Flags: readFlags | unix.O_CLOEXEC, Resolve: unix.RESOLVE_IN_ROOT}
	fd, err := unix.Openat2(int(root.Fd()), path, &how)
	if err != nil {
		return nil, &os.PathError{Op: "open", Path: path, Err: err}
	}
	return os.NewFile(uintptr(fd), path), nil
}

// readFlags keep a pipe from blocking the opening for ever.
const readFlags = unix.O_RDONLY | unix.O_NONBLOCK

func openOwn(path string) (*os.File, error) { return os.OpenFile(path, readFlags, 0) }

func readFile(open func(string) (*os.File, error), path string) ([]byte, error) {
	const maxSize = 4 << 20
	file, err := open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	if info, err := file.Stat(); err != nil || !info.Mode().IsRegular() || info.Size() > maxSize {
		return nil, &os.PathError{Op: "read", Path: path, Err: errors.New("not a regular file of at most 4 MiB")}
	}
	return io.ReadAll(file)
}
