package loader

import (
	"fmt"
	"net/netip"
	"unsafe"

	"github.com/cilium/ebpf"

	"github.com/xdplb/xdplb/loader/table"
)

// Connections is a list of them, each given by its two ends.
type Connections interface {
	Len() int
	At(i int) (service, client netip.AddrPort)
}

// A PositionReader asks the kernel how far this node's connections have come. It is safe for concurrent use.
type PositionReader struct {
	programs positionsPrograms
}

// NewPositionReader loads a small program, and attaches nothing.
func NewPositionReader() (*PositionReader, error) {
	reader := new(PositionReader)
	if err := loadPositionsObjects(&reader.programs, nil); err != nil {
		return nil, explainLoad("load program "+positionsProgXdplbPositions, err)
	}
	return reader, nil
}

// Read returns a position for each connection. It is zero for one that has no socket under those addresses in the
// calling thread's network namespace.
func (r *PositionReader) Read(connections Connections) ([]table.Position, error) {
	const batchSize = int(positionsBatchBATCH_SIZE)
	positions := make([]table.Position, 0, connections.Len())
	queries := make([]positionsQuery, 0, batchSize)
	for first := 0; first < connections.Len(); first += batchSize {
		queries = queries[:0]
		for i := first; i < min(first+batchSize, connections.Len()); i++ {
			service, client := connections.At(i)
			queries = append(queries, positionsQuery{Client: queryEndpoint(client), Service: queryEndpoint(service)})
		}
		if err := r.answer(queries); err != nil {
			return nil, fmt.Errorf("read the connections' sequence numbers: %w", err)
		}
		for _, query := range queries {
			positions = append(positions, table.Position{Client: query.ClientSequence, Backend: query.BackendSequence})
		}
	}
	return positions, nil
}

func queryEndpoint(endpoint netip.AddrPort) positionsEndpoint {
	raw := encodeEndpoint(endpoint)
	return positionsEndpoint{Address: positionsAddress(raw.Address), Port: raw.Port}
}

func (r *PositionReader) answer(queries []positionsQuery) error {
	// encoding/binary would take many times as long as the kernel does.
	memory := unsafe.Slice((*byte)(unsafe.Pointer(&queries[0])), len(queries)*int(unsafe.Sizeof(queries[0])))
	frame := append(make([]byte, positionsBatchBATCH_OFFSET), memory...)
	_, err := r.programs.XdplbPositions.Run(&ebpf.RunOptions{Data: frame, DataOut: frame})
	copy(memory, frame[positionsBatchBATCH_OFFSET:])
	return err
}

// Close unloads the program.
func (r *PositionReader) Close() error { return r.programs.Close() }
