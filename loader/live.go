package loader

import (
	"errors"
	"fmt"

	"github.com/xdplb/xdplb/loader/table"
)

// A liveTable is a copy of the table that the dataplane is using. It never changes, so it needs no lock.
type liveTable struct {
	layout
	raw   *bpfTable
	index uint32 // among the kernel's two tables
}

func (l *liveTable) table() table.Table { return l.decode(l.raw) }

// Table returns the table that the dataplane is using.
func (d *Dataplane) Table() table.Table { return d.live.Load().table() }

// TunnelKey returns the one with which the dataplane tags what it wraps.
func (d *Dataplane) TunnelKey() table.TunnelKey { return d.live.Load().raw.TunnelKeys[0].decode() }

// readLive reads the table that is in use, which an agent in another process may be replacing.
func (d *Dataplane) readLive() error {
	raw := new(bpfTable)
	for {
		var before, after uint32
		err := errors.Join(
			d.maps.ActiveTable.Lookup(firstEntry, &before),
			d.maps.Tables.Lookup(&before, raw),
			d.maps.ActiveTable.Lookup(firstEntry, &after),
		)
		if err != nil {
			return fmt.Errorf("read table: %w", err)
		}
		if before == after {
			d.live.Store(&liveTable{layout: layoutOf(raw), raw: raw, index: before})
			return nil
		}
	}
}
