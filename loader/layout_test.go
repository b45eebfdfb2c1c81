package loader

import (
	"bytes"
	"encoding/json"
	"errors"
	"flag"
	"os"
	"reflect"
	"regexp"
	"testing"

	"github.com/cilium/ebpf"

	"github.com/xdplb/xdplb/internal/lastrelease"
)

var recordRelease = flag.Bool("record", false, "rewrite schema_released.json from the last release")

func currentSchema() schema { return must(schemaOf(must(loadSpec()), currentLayout)) }

func TestReleasedSchemaIsTheReleasesOwn(t *testing.T) {
	spec := must(ebpf.LoadCollectionSpec(lastrelease.Path(t, "loader/bpf_bpfel.o")))
	released := must(schemaOf(spec, uint32(must(enumerators(spec, "limit"))["LAYOUT_VERSION"])))
	if *recordRelease {
		oneLine := func(object []byte) []byte { return bytes.Join(bytes.Fields(object), []byte(" ")) }
		text := regexp.MustCompile(`\{\s*"offset"[^}]*\}`).ReplaceAllFunc(must(json.MarshalIndent(released, "", " ")), oneLine)
		check(t, os.WriteFile("schema_released.json", append(text, '\n'), 0o644))
		return
	}
	equal(t, "schema_released.json", releasedSchema(), released)
}

// Between two releases the layout may change any number of times under one new version.
func TestLayoutCanBeMigratedFromTheRelease(t *testing.T) {
	released, current := releasedSchema(), currentSchema()
	if !reflect.DeepEqual(current.Maps, released.Maps) && current.Version != released.Version+1 {
		t.Errorf("the pinned maps differ from the release's, so LAYOUT_VERSION must be %d", released.Version+1)
	}
	for name, value := range released.Constants {
		if now, exists := current.Constants[name]; exists && now != value {
			t.Errorf("%s was released as %d and is now %d: add new values at the end", name, value, now)
		}
	}

	up := conversion{from: released, to: current}
	for name, why := range map[string]string{
		bpfMapIdentity:  "its version says which layout is pinned",
		bpfMapSteerings: "socket storage can't be copied",
	} {
		if !up.shares(name) {
			t.Errorf("the map %s must stay as it was released, because %s: add another", name, why)
		}
	}
	for name, from := range released.Maps {
		if to, exists := current.Maps[name]; exists {
			if _, err := convertRecord(make([]byte, from.Value.Size), from.Value, to.Value); err != nil {
				t.Errorf("the map %s: %v", name, err)
			}
		}
	}
}

func TestFieldsFollowTheirNamesToAnotherLayout(t *testing.T) {
	// struct { u8 flag; u8 dropped; struct { u16 port; u8 tags[2]; } items[2]; }
	before := record{Size: 10, Fields: map[string]field{
		"flag":       {Offset: 0, Size: 1},
		"dropped":    {Offset: 1, Size: 1},
		"items.port": {Offset: 2, Size: 2, Lengths: []uint32{2}, Strides: []uint32{4}},
		"items.tags": {Offset: 4, Size: 1, Lengths: []uint32{2, 2}, Strides: []uint32{4, 1}},
	}}
	// struct { struct { u8 tags[3]; u8 added; u16 port; } items[3]; u8 flag; }
	after := record{Size: 19, Fields: map[string]field{
		"items.tags":  {Offset: 0, Size: 1, Lengths: []uint32{3, 3}, Strides: []uint32{6, 1}},
		"items.added": {Offset: 3, Size: 1, Lengths: []uint32{3}, Strides: []uint32{6}},
		"items.port":  {Offset: 4, Size: 2, Lengths: []uint32{3}, Strides: []uint32{6}},
		"flag":        {Offset: 18, Size: 1},
	}}

	converted := must(convertRecord([]byte("FdPpabQqce"), before, after))
	equal(t, "converted", string(converted), "ab\x00\x00Pp"+"ce\x00\x00Qq"+"\x00\x00\x00\x00\x00\x00"+"F")
	equal(t, "converted back", string(must(convertRecord(converted, after, before))), "F\x00PpabQqce")

	for what, offset := range map[string]int{"a third tag": 2, "a third item's tag": 13, "a third item's port": 17} {
		full := bytes.Clone(converted)
		full[offset] = 1
		if _, err := convertRecord(full, after, before); !errors.Is(err, errNoRoom) {
			t.Errorf("with %s, got %v", what, err)
		}
	}

	after.Fields["flag"] = field{Offset: 17, Size: 2}
	_, err := convertRecord(make([]byte, before.Size), before, after)
	expectError(t, err, `"flag" changes its type`)
}
