package loader

import (
	_ "embed"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/btf"
)

// A schema describes the pinned maps of one layout version, down to where each field lies.
type schema struct {
	Version uint32               `json:"version"`
	Maps    map[string]mapSchema `json:"maps"`
	// Constants are the enumerators whose values the maps hold or are indexed by.
	Constants map[string]uint64 `json:"constants"`
}

type mapSchema struct {
	Type       ebpf.MapType `json:"type"`
	MaxEntries uint32       `json:"maxEntries"`
	Flags      uint32       `json:"flags"`
	Key        record       `json:"key"`
	Value      record       `json:"value"`
	Inner      *mapSchema   `json:"inner,omitempty"`
}

// A record is a key or a value. Its fields are named by their path, such as "vips.stations.address.word".
// Members named "reserved" are left out.
type record struct {
	Size   uint32           `json:"size"`
	Fields map[string]field `json:"fields"`
}

// A field is a scalar, which is repeated by each array that it lies in.
type field struct {
	Offset uint32 `json:"offset"`
	Size   uint32 `json:"size"`
	// Lengths and Strides have one entry for each of those arrays, outermost first.
	Lengths []uint32 `json:"lengths,omitempty"`
	Strides []uint32 `json:"strides,omitempty"`
}

const currentLayout = uint32(bpfLimitLAYOUT_VERSION)

// releasedSchemaJSON is the schema of the last release. TestReleasedSchemaIsTheReleasesOwn records it.
//
//go:embed schema_released.json
var releasedSchemaJSON []byte

var releasedSchema = sync.OnceValue(func() (released schema) {
	if err := json.Unmarshal(releasedSchemaJSON, &released); err != nil {
		panic(err) // The file is part of the build.
	}
	return released
})

// innerTypes names the key and value of inner maps, whose definitions give only their sizes.
var innerTypes = map[string]struct{ key, value string }{bpfMapFlows: {"flow_key", "flow_entry"}}

// pinnedSpecs leaves out the maps that hold a program's own variables.
func pinnedSpecs(spec *ebpf.CollectionSpec) map[string]*ebpf.MapSpec {
	pinned := map[string]*ebpf.MapSpec{}
	for name, definition := range spec.Maps {
		if !strings.HasPrefix(name, ".") {
			pinned[name] = definition
		}
	}
	return pinned
}

// schemaOf reads a compiled dataplane's schema from its type information.
func schemaOf(spec *ebpf.CollectionSpec, version uint32) (schema, error) {
	s := schema{Version: version, Maps: map[string]mapSchema{}}
	for name, definition := range pinnedSpecs(spec) {
		if names, ok := innerTypes[name]; ok {
			definition = definition.Copy()
			var key, value *btf.Struct
			if err := errors.Join(spec.Types.TypeByName(names.key, &key), spec.Types.TypeByName(names.value, &value)); err != nil {
				return schema{}, err
			}
			definition.InnerMap.Key, definition.InnerMap.Value = key, value
		}
		described, err := describeMap(definition)
		if err != nil {
			return schema{}, fmt.Errorf("describe the map %s: %w", name, err)
		}
		s.Maps[name] = *described
	}

	var err error
	s.Constants, err = enumerators(spec, "reason", "role")
	return s, err
}

func enumerators(spec *ebpf.CollectionSpec, enums ...string) (map[string]uint64, error) {
	values := map[string]uint64{}
	for _, name := range enums {
		var enum *btf.Enum
		if err := spec.Types.TypeByName(name, &enum); err != nil {
			return nil, err
		}
		for _, constant := range enum.Values {
			values[constant.Name] = constant.Value
		}
	}
	return values, nil
}

func describeMap(spec *ebpf.MapSpec) (*mapSchema, error) {
	described := &mapSchema{Type: spec.Type, MaxEntries: spec.MaxEntries, Flags: spec.Flags}
	var errs [3]error
	described.Key, errs[0] = describeRecord(spec.Key, spec.KeySize)
	described.Value, errs[1] = describeRecord(spec.Value, spec.ValueSize)
	if spec.InnerMap != nil {
		described.Inner, errs[2] = describeMap(spec.InnerMap)
	}
	return described, errors.Join(errs[:]...)
}

// describeRecord takes a record without a type for one field.
func describeRecord(typ btf.Type, size uint32) (record, error) {
	r := record{Size: size, Fields: map[string]field{}}
	if typ == nil {
		r.Fields[""] = field{Size: size}
		return r, nil
	}
	return r, r.addFields("", typ, field{})
}

// addFields adds the scalars in a type that lies at the given place.
func (r record) addFields(path string, typ btf.Type, place field) error {
	switch typ := btf.UnderlyingType(typ).(type) {
	case *btf.Struct:
		for _, member := range typ.Members {
			if member.Name == "reserved" {
				continue
			}
			memberPath := strings.TrimPrefix(path+"."+member.Name, ".")
			if member.BitfieldSize > 0 {
				return fmt.Errorf("%s is a bit field, which can't be moved to another layout", memberPath)
			}
			inside := place
			inside.Offset += member.Offset.Bytes()
			if err := r.addFields(memberPath, member.Type, inside); err != nil {
				return err
			}
		}
		return nil
	case *btf.Array:
		stride, err := btf.Sizeof(typ.Type)
		if err != nil {
			return err
		}
		place.Lengths = append(slices.Clip(place.Lengths), typ.Nelems)
		place.Strides = append(slices.Clip(place.Strides), uint32(stride))
		return r.addFields(path, typ.Type, place)
	default:
		size, err := btf.Sizeof(typ)
		place.Size = uint32(size)
		r.Fields[path] = place
		return err
	}
}

// specs returns the maps' definitions, without type information.
func (s schema) specs() map[string]*ebpf.MapSpec {
	specs := map[string]*ebpf.MapSpec{}
	for name, described := range s.Maps {
		specs[name] = described.spec(name)
	}
	return specs
}

func (m *mapSchema) spec(name string) *ebpf.MapSpec {
	if m == nil {
		return nil
	}
	return &ebpf.MapSpec{
		Name: name, Type: m.Type, MaxEntries: m.MaxEntries, Flags: m.Flags,
		KeySize: m.Key.Size, ValueSize: m.Value.Size, InnerMap: m.Inner.spec(name + "_inner"),
	}
}
