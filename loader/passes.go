package loader

import (
	"fmt"
	"net/netip"

	"github.com/xdplb/xdplb/loader/table"
)

// SetPasses says how many more new connections are to pass over each backend of a TCP service that is Passing. It
// ignores a service or a backend that the table lacks.
func (d *Dataplane) SetPasses(service netip.AddrPort, passes map[table.MemberID]uint16) error {
	live := d.live.Load()
	index := live.services.index(table.TCP.At(service))
	if index < 0 {
		return nil
	}
	var raw bpfPasses
	for node, id := range live.nodes {
		raw.Left[node] = passes[id]
	}
	if err := d.maps.Passes.Put(uint32(index), &raw); err != nil {
		return fmt.Errorf("write the passes of %s: %w", service, err)
	}
	return nil
}

func (d *Dataplane) passesOf(live *liveTable, index int) (passes bpfPasses, err error) {
	if live.raw.Services[index].Passing {
		err = d.maps.Passes.Lookup(uint32(index), &passes)
	}
	return passes, err
}
