package loader

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/cilium/ebpf"

	"github.com/xdplb/xdplb/loader/table"
)

// A committer is the side of a Dataplane that writes its tables. It makes only map system calls.
type committer struct {
	spec        *ebpf.CollectionSpec
	maps        *bpfMaps
	live        *atomic.Pointer[liveTable]
	claimLog    *claimLog
	netnsCookie uint64
	maxFlows    int // Tests lower it to fill the NAT table.

	mutex   sync.Mutex           // guards the rest, and makes commits take turns
	rowSets map[uint32]*ebpf.Map // those opened so far
	writer  bool                 // see becomeWriter
	settled <-chan error         // nil unless the spare table may still have readers
}

// Commit switches the dataplane to a new table. Each packet sees either all of the old table or all
// of the new one, and after an error the old one is still in use. Concurrent commits take turns.
func (c *committer) Commit(t table.Table) error {
	c.mutex.Lock()
	defer c.mutex.Unlock()

	live := c.live.Load()
	nextLayout, err := live.next(t)
	if err != nil {
		return err
	}
	// Generic XDP and tc each read the flag for one packet, and would both pass it if it fell in between.
	next := &bpfTable{NetnsCookie: c.netnsCookie, Tunnelling: live.raw.Tunnelling || t.Tunnels()}
	if err := nextLayout.encode(t, next); err != nil {
		return err
	}

	if err := c.becomeWriter(); err != nil {
		return err
	}
	// A packet from before the last switch may still be reading what is about to be overwritten.
	if err := c.settle(); err != nil {
		return err
	}
	if err := c.assignRowSets(next, nextLayout); err != nil {
		return err
	}
	if err := nextLayout.encodeLanes(next); err != nil {
		return err
	}
	if err := c.prepareNAT(t, next); err != nil {
		return err
	}
	if err := c.clearReassigned(live.layout, nextLayout); err != nil {
		return err
	}
	spare := 1 - live.index
	if err := c.maps.Tables.Put(spare, next); err != nil {
		return fmt.Errorf("write table: %w", err)
	}
	if err := c.maps.ActiveTable.Put(firstEntry, spare); err != nil {
		return fmt.Errorf("switch table: %w", err)
	}

	c.live.Store(&liveTable{layout: nextLayout, raw: next, index: spare})
	c.startSettling()
	return nil
}

// prepareToCommit does ahead of need what the first commit would otherwise wait for.
func (c *committer) prepareToCommit() error {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	return c.becomeWriter()
}

// becomeWriter does, once, the slow work that must precede a commit.
func (c *committer) becomeWriter() error {
	if c.writer {
		return nil
	}
	// One service alternates between two row sets as its backends change.
	for index := range uint32(2) {
		if _, err := c.rowSetMap(index); err != nil {
			return explainLoad("create rows", err)
		}
	}
	c.writer = true
	c.startSettling() // An earlier agent may have died just after a switch.
	return nil
}

// startSettling waits for the old table's readers in the background. The wait takes milliseconds,
// which a new holder needs for its announcement.
func (c *committer) startSettling() {
	done, outer, inner := make(chan error, 1), c.maps.RowSets, c.rowSets[0]
	c.settled = done
	// An update to a map of maps returns once every running program has finished. This one changes nothing.
	go func() { done <- outer.Put(firstEntry, inner) }()
}

func (c *committer) settle() error {
	if c.settled == nil {
		return nil
	}
	if err := <-c.settled; err != nil {
		c.startSettling()
		return fmt.Errorf("wait for readers of the old table: %w", err)
	}
	c.settled = nil
	return nil
}

// clearReassigned keeps a new member or VIP from inheriting what the dataplane recorded about the
// last one in its place.
func (c *committer) clearReassigned(previous, next layout) error {
	var errs []error
	for i, id := range next.nodes {
		if id.IsValid() && id != previous.nodes[i] {
			errs = append(errs, c.maps.Backends.Put(uint32(i), []bpfBackendCounters{}))
		}
	}
	for i, vip := range next.vips {
		if vip.IsValid() && vip != previous.vips[i] {
			errs = append(errs, c.claimLog.acknowledgeAll(uint32(i)))
		}
	}
	return errors.Join(errs...)
}

func (c *committer) close() (err error) {
	if c.settled != nil {
		err = <-c.settled
		c.settled = nil
	}
	for _, set := range c.rowSets {
		_ = set.Close()
	}
	return err
}
