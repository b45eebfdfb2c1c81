package loader

import (
	"errors"
	"reflect"
	"testing"

	"github.com/cilium/ebpf"

	"github.com/xdplb/xdplb/lab/labtest"
)

// A loaded program comes with the dataplane whose maps it uses.
type loaded struct {
	owner   *Dataplane
	program *ebpf.Program
}

// unusedPrograms spare the tests the verifier, which takes seconds on an emulated machine.
var unusedPrograms = map[string][]loaded{}

// borrowProgram returns a program and a dataplane that is as good as new, for the length of the test.
func borrowProgram(t testing.TB, name string) (*Dataplane, *ebpf.Program) {
	t.Helper()
	labtest.RequireRoot(t)
	if len(unusedPrograms[name]) == 0 {
		owner, err := Create()
		check(t, err)
		program, err := owner.loadProgram(variant{name: name})
		check(t, err)
		unusedPrograms[name] = []loaded{{owner, program}}
	}
	lent := unusedPrograms[name][0]
	unusedPrograms[name] = unusedPrograms[name][1:]
	t.Cleanup(func() { unusedPrograms[name] = append(unusedPrograms[name], lent) })

	d := must(newDataplane())
	t.Cleanup(func() { _ = d.Close() })
	for mapName, field := range d.maps.byName() {
		*field = must((*lent.owner.maps.byName()[mapName]).Clone())
		check(t, wipe(*field))
	}
	check(t, d.initialise())
	return d, lent.program
}

func wipe(m *ebpf.Map) error {
	var errs []error
	if m.Type() == ebpf.Hash {
		for key := make([]byte, m.KeySize()); m.NextKey(nil, key) == nil; {
			if err := m.Delete(key); err != nil {
				return err
			}
		}
		return nil
	}
	if m.Type() == ebpf.Array {
		keys := make([]uint32, m.MaxEntries())
		for i := range keys {
			keys[i] = uint32(i)
		}
		value := reflect.ArrayOf(int(m.ValueSize()), reflect.TypeFor[byte]())
		_, err := m.BatchUpdate(keys, reflect.MakeSlice(reflect.SliceOf(value), len(keys), len(keys)).Interface(), nil)
		return err
	}
	// Socket storage has no entries to count, and goes with its sockets.
	for key := range m.MaxEntries() {
		var inner ebpf.MapID
		switch zero := make([]byte, m.ValueSize()); m.Type() {
		case ebpf.PerCPUArray:
			errs = append(errs, m.Put(key, [][]byte{zero})) // The other CPUs get zeros too.
		case ebpf.ArrayOfMaps:
			if m.Lookup(key, &inner) == nil {
				errs = append(errs, m.Delete(key))
			}
		default:
			return errors.New("a map of type " + m.Type().String() + " can't be wiped")
		}
	}
	return errors.Join(errs...)
}
