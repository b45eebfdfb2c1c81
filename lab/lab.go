// Package lab builds hosts, routers and switches out of Linux namespaces, and
// breaks them on request. The demo, the end-to-end tests and the benchmarks run
// on it. It needs root and no other program.
//
// A host is bare, or set up as a Kubernetes node: see [Profile].
//
// A lab has no link to the machine's network and names nothing on its disk, so
// any number of labs can use the same addresses at once. Its namespaces are held
// only by descriptors and by its own processes, and a janitor process removes
// those and their cgroups however the owner ends.
//
// A program that builds labs must call [Main] first.
package lab

import (
	"errors"
	"fmt"
	"os"
	"sync"
)

// ErrClosed is returned when something is added to a lab after Close.
var ErrClosed = errors.New("the lab is closed")

// Lab owns a set of switches and hosts. It is safe for concurrent use.
type Lab struct {
	cgroup  cgroup
	janitor *janitor
	nursery namespace

	// mu orders all changes to the topology, power and cables included.
	mu       sync.Mutex
	switches []*Switch
	hosts    []*Host
	serial   uint16
	nodes    int // how many hosts have a subnet for pods
	closed   bool
}

// New returns an empty lab. The caller must close it.
func New() (*Lab, error) {
	if os.Geteuid() != 0 {
		return nil, errors.New("the lab creates namespaces, which needs root: run it with sudo")
	}
	group, err := labCgroup()
	if err != nil {
		return nil, err
	}
	// The janitor comes first, so that the cgroup never exists without one.
	janitor, err := startJanitor(group)
	if err != nil {
		return nil, err
	}
	if err := group.create(); err != nil {
		return nil, errors.Join(err, janitor.finish())
	}
	nursery, err := newNursery()
	if err != nil {
		return nil, errors.Join(err, janitor.finish())
	}
	return &Lab{cgroup: group, janitor: janitor, nursery: nursery}, nil
}

// Close ends every process in the lab and releases all that it made.
func (l *Lab) Close() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.closed {
		return nil
	}
	l.closed = true

	var errs []error
	for _, h := range l.hosts {
		errs = append(errs, h.halt(), h.disk.close())
	}
	for _, s := range l.switches {
		errs = append(errs, s.net.close())
	}
	if err := errors.Join(append(errs, l.nursery.close(), l.janitor.finish())...); err != nil {
		return fmt.Errorf("close the lab: %w", err)
	}
	return nil
}

// change runs one change to the topology.
func (l *Lab) change(fn func() error) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.closed {
		return ErrClosed
	}
	return fn()
}

// nextSerial numbers ports, filters and cgroups. The caller holds l.mu.
func (l *Lab) nextSerial() uint16 {
	l.serial++
	return l.serial
}
