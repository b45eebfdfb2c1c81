package loader

import (
	"errors"
	"fmt"
	"slices"

	"github.com/cilium/ebpf"

	"github.com/xdplb/xdplb/loader/table"
)

// A rowSet is struct row_set in bpf/tables.h.
type rowSet [table.Slots][table.RowLength]uint8

// A rowRecipe determines a row set.
type rowRecipe struct {
	// backends are by node index. Those that are zero stay out of the rows.
	backends [bpfLimitMAX_NODES]table.Weighted
	length   int
}

// rowRecipe leaves the last position of rows that overflow to the tail of bpf/steps.h. The others then go to
// backends that take new connections, since the tail does not spread them.
func (l layout) rowRecipe(service *bpfService) rowRecipe {
	recipe, wanted := rowRecipe{length: table.RowLength}, ^table.Roles(0)
	if service.Overflows {
		recipe.length, wanted = table.RowLength-1, table.Fallback
		if slices.ContainsFunc(service.Roles[:], func(roles uint8) bool { return table.Roles(roles)&table.Ready != 0 }) {
			wanted = table.Ready
		}
	}
	for node, roles := range service.Roles {
		if table.Roles(roles)&wanted != 0 {
			recipe.backends[node] = table.Weighted{Member: l.nodes[node], Weight: table.Weight(service.Weights[node])}
		}
	}
	return recipe
}

func (r *rowRecipe) rows() *rowSet {
	var nodes []uint8
	var backends []table.Weighted
	for node, backend := range r.backends {
		if backend.Member.IsValid() {
			nodes, backends = append(nodes, uint8(node)), append(backends, backend)
		}
	}
	set := new(rowSet)
	table.WeightedRows(backends, func(slot int, row table.Row) {
		for position, backend := range row[:min(len(row), r.length)] {
			set[slot][position] = nodes[backend]
		}
	})
	return set
}

// assignRowSets gives each service of the next table a row set. It reuses those of the live table
// where they fit, and writes only sets that the live table does not use.
func (c *committer) assignRowSets(next *bpfTable, nextLayout layout) error {
	sets := map[rowRecipe]uint32{}
	var taken [bpfLimitMAX_ROW_SETS]bool
	live := c.live.Load()
	for i := range live.raw.Services {
		if service := &live.raw.Services[i]; service.Key != 0 {
			sets[live.rowRecipe(service)], taken[service.RowSet] = service.RowSet, true
		}
	}

	for i := range next.Services {
		service := &next.Services[i]
		if service.Key == 0 {
			continue
		}
		recipe := nextLayout.rowRecipe(service)
		set, exists := sets[recipe]
		if !exists {
			set = uint32(slices.Index(taken[:], false))
			if err := c.writeRowSet(set, recipe.rows()); err != nil {
				return fmt.Errorf("write rows: %w", err)
			}
			sets[recipe], taken[set] = set, true
		}
		service.RowSet = set
	}
	return nil
}

func (c *committer) writeRowSet(index uint32, rows *rowSet) error {
	set, err := c.rowSetMap(index)
	if err != nil {
		return err
	}
	return set.Put(firstEntry, rows)
}

// readRowSet is for use outside a commit.
func (c *committer) readRowSet(index uint32) (*rowSet, error) {
	c.mutex.Lock()
	defer c.mutex.Unlock()

	set, err := c.openRowSet(index)
	if err != nil {
		return nil, err
	}
	rows := new(rowSet)
	return rows, set.Lookup(firstEntry, rows)
}

// openRowSet returns a row set's map, which stays open until Close. Before Linux 6.8 even a lookup in
// a map of maps waits for running programs, and a failover has no time for that.
func (c *committer) openRowSet(index uint32) (*ebpf.Map, error) {
	if c.rowSets[index] == nil {
		var set *ebpf.Map
		if err := c.maps.RowSets.Lookup(index, &set); err != nil {
			return nil, err
		}
		c.rowSets[index] = set
	}
	return c.rowSets[index], nil
}

// rowSetMap is openRowSet, but makes the map if this is its first use.
func (c *committer) rowSetMap(index uint32) (*ebpf.Map, error) {
	set, err := c.openRowSet(index)
	if !errors.Is(err, ebpf.ErrKeyNotExist) {
		return set, err
	}

	set, err = ebpf.NewMap(c.spec.Maps[bpfMapRowSets].InnerMap)
	if err != nil {
		return nil, err
	}
	if err := c.maps.RowSets.Put(index, set); err != nil {
		return nil, errors.Join(err, set.Close())
	}
	c.rowSets[index] = set
	return set, nil
}
