package lab

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/vishvananda/netlink"
)

// ErrPoweredOff is returned for work on a host that is off, or on a pod that went with it.
var ErrPoweredOff = errors.New("powered off")

// Node is what a [Host] and a [Pod] share: a network stack, files and processes.
type Node struct {
	name    string
	running atomic.Pointer[instance] // nil while off
}

// instance is a node's kernel state from one boot.
type instance struct {
	net, mount, uts namespace
	cgroup          cgroup

	// reaping is read-locked for the life of each process.
	reaping sync.RWMutex
}

func (i *instance) enter() error {
	dir, dirErr := os.Getwd()
	if err := sequence(i.net.enter, i.uts.enter, i.mount.enter); err != nil {
		return err
	}
	if dirErr == nil {
		_ = os.Chdir(dir) // a directory that the host lacks leaves the thread in /
	}
	return nil
}

// destroy kills the instance's processes and waits until they are reaped.
func (i *instance) destroy() error {
	if err := i.cgroup.destroy(); err != nil {
		return err
	}
	i.reaping.Lock()
	defer i.reaping.Unlock()
	return nil
}

// Name returns the name that the node was added under.
func (n *Node) Name() string { return n.name }

func (n *Node) instance() (*instance, error) {
	if i := n.running.Load(); i != nil {
		return i, nil
	}
	return nil, fmt.Errorf("%s: %w", n.name, ErrPoweredOff)
}

// Do runs fn on a thread in the node's network, mount and UTS namespaces.
// Goroutines that fn starts are outside them, and cgroup hooks do not apply.
// Sockets that fn opens stay in the node, and may be used anywhere.
func (n *Node) Do(fn func() error) error {
	i, err := n.instance()
	if err != nil {
		return err
	}
	if err := onDisposableThread(func() error { return sequence(i.enter, fn) }); err != nil {
		return fmt.Errorf("%s: %w", n.name, err)
	}
	return nil
}

// ReadFile reads a file as the node sees it.
func (n *Node) ReadFile(path string) (data []byte, err error) {
	err = n.Do(func() error {
		data, err = os.ReadFile(path)
		return err
	})
	return data, err
}

// WriteFile replaces a file atomically, creating its directory if need be.
// /etc is the host's own and survives a power cut, /run is its own and does not,
// and other paths are the machine's.
func (n *Node) WriteFile(path string, data []byte, mode os.FileMode) error {
	return n.Do(func() error { return replaceFile(path, data, mode) })
}

// Netlink returns a handle on the node's network for this boot. The caller
// closes it, and must not use it afterwards: a closed handle acts on the machine.
func (n *Node) Netlink() (handle *netlink.Handle, err error) {
	err = n.Do(func() error {
		handle, err = netlink.NewHandle()
		return err
	})
	return handle, err
}

// Dial connects from the node. network is "tcp" or "udp".
func (n *Node) Dial(ctx context.Context, network string, to netip.AddrPort) (net.Conn, error) {
	return n.DialWith(ctx, net.Dialer{}, network, to)
}

// DialWith is Dial with the options of dialer, whose ControlContext must be unset.
func (n *Node) DialWith(ctx context.Context, dialer net.Dialer, network string, to netip.AddrPort) (net.Conn, error) {
	i, err := n.instance()
	if err != nil {
		return nil, err
	}
	// Only a specific, numeric address is sure to be dialled on the calling goroutine.
	if !to.IsValid() || to.Addr().IsUnspecified() {
		return nil, fmt.Errorf("%s: dial: no address given", n.name)
	}
	leave, err := i.net.visit()
	if err != nil {
		return nil, fmt.Errorf("%s: %w", n.name, err)
	}
	defer leave()

	// Leaving as soon as the socket exists keeps an outage from costing a thread
	// for each pending dial. But net redials with a new socket if it connected to
	// itself or found no port, and that one would be the machine's.
	control, opened := dialer.Control, false
	dialer.ControlContext = func(_ context.Context, network, address string, raw syscall.RawConn) error {
		leave()
		if opened {
			return syscall.EADDRNOTAVAIL
		}
		opened = true
		if control == nil {
			return nil
		}
		return control(network, address, raw)
	}
	dialer.SetMultipathTCP(false) // its fallback opens a second socket too
	return dialer.DialContext(ctx, network, to.String())
}

// Neighbor returns the MAC in the node's ARP or neighbour cache for addr, or nil if there is none.
func (n *Node) Neighbor(addr netip.Addr) (mac net.HardwareAddr, err error) {
	err = n.Do(func() error {
		entries, err := netlink.NeighList(0, netlink.FAMILY_ALL)
		for _, entry := range entries {
			if entry.IP.Equal(addr.AsSlice()) && len(entry.HardwareAddr) > 0 {
				mac = entry.HardwareAddr
			}
		}
		return err
	})
	return mac, err
}
