package loader

import (
	"errors"
	"fmt"
	"sync"

	"github.com/xdplb/xdplb/loader/table"
)

// An attacher is the side of a Dataplane that puts programs on hooks. It holds its lock while it waits
// for netlink and the verifier, so it has no way to reach the committer: it only reads the live table's links.
type attacher struct {
	programLoader
	links      func() placement[table.Ifindex]
	withoutTCX bool // Tests set it to attach as on an older kernel.

	mutex      sync.Mutex // guards the rest, and the hooks in it
	linkPins   Pins       // empty until the dataplane is pinned
	interfaces map[table.Ifindex]*attachment

	connectHooks, datagramHooks cgroupHooks
}

// entryOf returns an interface's entry among the live table's links.
func (at *attacher) entryOf(ifindex table.Ifindex) (int, error) {
	entry := at.links().index(ifindex)
	if entry < 0 {
		return 0, fmt.Errorf("interface %d is not in the table", ifindex)
	}
	return entry, nil
}

// pinLinks pins the attachments, present and future.
func (at *attacher) pinLinks(pins Pins) error {
	at.mutex.Lock()
	defer at.mutex.Unlock()

	at.linkPins = pins
	var errs []error
	for _, attached := range at.interfaces {
		errs = append(errs, repinAll(attached.running), repinAll(attached.egress.running))
	}
	errs = append(errs, repinAll(at.connectHooks.running), repinAll(at.datagramHooks.running))
	return errors.Join(errs...)
}

func (at *attacher) close() {
	for _, attached := range at.interfaces {
		attached.close()
	}
	at.connectHooks.close()
	at.datagramHooks.close()
	at.cache.close()
}
