package loader

import (
	"bytes"
	"compress/gzip"
	_ "embed" // for the object
	"io"

	"github.com/cilium/ebpf"
)

// packedObject takes the place of bpf2go's own copy, which the linker then drops. That one is five times the
// size, and would stay resident.
//
//go:embed bpf_bpfel.o.gz
var packedObject []byte

// loadSpec returns the dataplane's maps and programs as they were compiled.
func loadSpec() (*ebpf.CollectionSpec, error) {
	unpacked, err := gzip.NewReader(bytes.NewReader(packedObject))
	if err != nil {
		return nil, err
	}
	object, err := io.ReadAll(unpacked)
	if err != nil {
		return nil, err
	}
	return ebpf.LoadCollectionSpecFromReader(bytes.NewReader(object))
}
