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

// rowMembers says which member each node index in a row set stands for, and so determines the set.
type rowMembers [bpfLimitMAX_NODES]table.MemberID

func (l layout) rowMembers(service *bpfService) (members rowMembers) {
	for node, roles := range service.Roles {
		if roles != 0 {
			members[node] = l.nodes[node]
		}
	}
	return members
}

func (members *rowMembers) rows() *rowSet {
	var nodes []uint8
	var ids []table.MemberID
	for node, id := range members {
		if id.IsValid() {
			nodes, ids = append(nodes, uint8(node)), append(ids, id)
		}
	}
	set := new(rowSet)
	table.Rows(ids, func(slot int, row table.Row) {
		for position, backend := range row {
			set[slot][position] = nodes[backend]
		}
	})
	return set
}

// assignRowSets gives each service of the next table a row set. It reuses those of the live table
// where they fit, and writes only sets that the live table does not use.
func (c *committer) assignRowSets(next *bpfTable, nextLayout layout) error {
	sets := map[rowMembers]uint32{}
	var taken [bpfLimitMAX_ROW_SETS]bool
	live := c.live.Load()
	for i := range live.raw.Services {
		if service := &live.raw.Services[i]; service.Key != 0 {
			sets[live.rowMembers(service)], taken[service.RowSet] = service.RowSet, true
		}
	}

	for i := range next.Services {
		service := &next.Services[i]
		if service.Key == 0 {
			continue
		}
		members := nextLayout.rowMembers(service)
		set, exists := sets[members]
		if !exists {
			set = uint32(slices.Index(taken[:], false))
			if err := c.writeRowSet(set, members.rows()); err != nil {
				return fmt.Errorf("write rows: %w", err)
			}
			sets[members], taken[set] = set, true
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
