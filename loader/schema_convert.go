package loader

import (
	"encoding/binary"
	"errors"
	"fmt"
	"reflect"
	"slices"

	"github.com/cilium/ebpf"
)

// A mapSet is one dataplane's maps, of any layout, by name.
type mapSet map[string]*ebpf.Map

func (set mapSet) close() {
	for _, m := range set {
		_ = m.Close()
	}
}

// A conversion carries a dataplane's maps from one layout to another. A map that is the same in both
// stays the same kernel object, so programs of both layouts go on sharing it. Any other is copied, and
// each field goes to the one of the same name. A field or map that only one layout has starts as zero.
type conversion struct {
	from, to schema
	// specs are the definitions of the maps that it leads to.
	specs map[string]*ebpf.MapSpec
}

// shares reports whether both layouts use the same kernel object for a map.
func (c conversion) shares(name string) bool {
	// With one index for two copies of the tables, a switch in one would put the other on its stale spare.
	if name == bpfMapActiveTable && !c.shares(bpfMapTables) {
		return false
	}
	return reflect.DeepEqual(c.from.Maps[name], c.to.Maps[name])
}

// run leaves the source as it is. It starts again if an agent switches tables meanwhile, since the copy
// of the index could then name a table that was copied before it was written.
func (c conversion) run(source mapSet) (mapSet, error) {
	for {
		var before, after uint32
		errBefore := source[bpfMapActiveTable].Lookup(firstEntry, &before)
		converted, err := c.convertAll(source)
		err = errors.Join(errBefore, err, source[bpfMapActiveTable].Lookup(firstEntry, &after))
		if err == nil && before == after {
			return converted, nil
		}
		converted.close()
		if err != nil {
			return nil, err
		}
	}
}

// convertAll returns what it has made, also with an error.
func (c conversion) convertAll(source mapSet) (mapSet, error) {
	converted := mapSet{}
	for name, spec := range c.specs {
		var err error
		switch {
		case c.shares(name):
			converted[name], err = source[name].Clone()
		case source[name] == nil:
			converted[name], err = ebpf.NewMap(spec)
		default:
			converted[name], err = mapConversion{c.from.Maps[name], c.to.Maps[name], spec}.copyOf(source[name])
		}
		if err != nil {
			return converted, fmt.Errorf("convert the map %s from layout %d to %d: %w", name, c.from.Version, c.to.Version, err)
		}
	}
	return converted, nil
}

type mapConversion struct {
	from, to mapSchema
	spec     *ebpf.MapSpec
}

func (c mapConversion) copyOf(source *ebpf.Map) (*ebpf.Map, error) {
	if c.from.Type != c.to.Type {
		return nil, fmt.Errorf("it changes from a %s to a %s", c.from.Type, c.to.Type)
	}
	target, err := ebpf.NewMap(c.spec)
	if err != nil {
		return nil, err
	}
	switch c.to.Type {
	case ebpf.Array, ebpf.Hash:
		err = copyEntries(source, func(key, value []byte) error { return c.putValues(target, key, value) })
	case ebpf.PerCPUArray:
		err = copyEntries(source, func(key []byte, values [][]byte) error { return c.putValues(target, key, values...) })
	case ebpf.ArrayOfMaps:
		err = copyEntries(source, func(key []byte, inner *ebpf.Map) error { return c.putInner(target, key, inner) })
	default:
		err = fmt.Errorf("a %s can't be copied", c.to.Type)
	}
	if err != nil {
		return nil, errors.Join(err, target.Close())
	}
	return target, nil
}

func copyEntries[Value []byte | [][]byte | *ebpf.Map](source *ebpf.Map, put func(key []byte, value Value) error) error {
	var key []byte
	var value Value
	entries := source.Iterate()
	for entries.Next(&key, &value) {
		if err := put(key, value); err != nil {
			return err
		}
	}
	return entries.Err()
}

// putValues writes one entry, which in a per-CPU map has a value for each CPU.
func (c mapConversion) putValues(target *ebpf.Map, key []byte, values ...[]byte) error {
	if c.to.Type != ebpf.Hash && binary.NativeEndian.Uint32(key) >= c.to.MaxEntries {
		if slices.ContainsFunc(values, hasData) {
			return errNoRoom
		}
		return nil
	}

	key, err := convertRecord(key, c.from.Key, c.to.Key)
	if err != nil {
		return err
	}
	converted := make([][]byte, len(values))
	for i, value := range values {
		if converted[i], err = convertRecord(value, c.from.Value, c.to.Value); err != nil {
			return err
		}
	}
	if c.to.Type == ebpf.PerCPUArray {
		return target.Put(key, converted)
	}
	return target.Put(key, converted[0])
}

// putInner closes inner.
func (c mapConversion) putInner(target *ebpf.Map, key []byte, inner *ebpf.Map) error {
	defer inner.Close()
	spec := c.spec.InnerMap.Copy()
	if spec.Type == ebpf.Hash {
		spec.MaxEntries = inner.MaxEntries() // The definition's is only a placeholder.
	}
	converted, err := mapConversion{*c.from.Inner, *c.to.Inner, spec}.copyOf(inner)
	if err != nil {
		return err
	}
	defer converted.Close()
	return target.Put(key, converted)
}

var errNoRoom = errors.New("it has more entries in use than the other layout has room for: take VIPs, services or members out first")

func hasData(data []byte) bool {
	return slices.ContainsFunc(data, func(b byte) bool { return b != 0 })
}

func convertRecord(data []byte, from, to record) ([]byte, error) {
	converted := make([]byte, to.Size)
	for name, target := range to.Fields {
		source, inBoth := from.Fields[name]
		if !inBoth {
			continue
		}
		// Nothing here knows a field's byte order, which a change of size would need.
		if source.Size != target.Size || len(source.Lengths) != len(target.Lengths) {
			return nil, fmt.Errorf("the field %q changes its type, so it needs a new name", name)
		}
		if !copyField(converted, target, data, source) {
			return nil, fmt.Errorf("%s: %w", name, errNoRoom)
		}
	}
	return converted, nil
}

// copyField reports false if an array became too short for what it holds.
func copyField(to []byte, target field, from []byte, source field) (fits bool) {
	if len(source.Lengths) == 0 {
		copy(to[target.Offset:], from[source.Offset:][:source.Size])
		return true
	}
	for i := range source.Lengths[0] {
		if i < target.Lengths[0] {
			fits = copyField(to, target.element(i), from, source.element(i))
		} else {
			fits = source.element(i).isZeroIn(from)
		}
		if !fits {
			return false
		}
	}
	return true
}

// element narrows a field to one element of its outermost array.
func (f field) element(index uint32) field {
	return field{Offset: f.Offset + index*f.Strides[0], Size: f.Size, Lengths: f.Lengths[1:], Strides: f.Strides[1:]}
}

func (f field) isZeroIn(data []byte) bool {
	if len(f.Lengths) == 0 {
		return !hasData(data[f.Offset:][:f.Size])
	}
	for i := range f.Lengths[0] {
		if !f.element(i).isZeroIn(data) {
			return false
		}
	}
	return true
}
