package cluster

import (
	"encoding/binary"
	"errors"

	"github.com/xdplb/xdplb/loader/table"
)

// A list with Positions, or one whose owner is Gone, travels as a kind of its own, which release 309003c ignores.
// It is a byte of flags, the number of positions as 4 bytes, the positions as twice 4 each, and then the plain list.
const (
	positionsHeaderSize = 5
	positionSize        = 8
	flagOwnerGone       = 1 << 0
)

// message returns the list in the oldest kind that can carry it.
func (l *ConnectionList) message() []byte {
	if len(l.Positions) == 0 && !l.OwnerGone {
		return l.encode()
	}
	var flags byte
	if l.OwnerGone {
		flags = flagOwnerGone
	}
	message := binary.BigEndian.AppendUint32(append(kindPositions.header(), flags), uint32(len(l.Positions)))
	for _, position := range l.Positions {
		message = binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint32(message, position.Client), position.Backend)
	}
	return l.appendBody(message)
}

func decodePositions(body []byte) (*ConnectionList, error) {
	malformed := errors.New("a member sent a list of connections with malformed positions")
	if len(body) < positionsHeaderSize {
		return nil, malformed
	}
	flags, count, rest := body[0], int(binary.BigEndian.Uint32(body[1:])), body[positionsHeaderSize:]
	if count > len(rest)/positionSize {
		return nil, malformed
	}
	list, err := decodeConnections(rest[count*positionSize:])
	if err != nil {
		return nil, err
	}
	if count != 0 && count != list.Len() {
		return nil, malformed
	}

	list.OwnerGone, list.Positions = flags&flagOwnerGone != 0, make([]table.Position, count)
	for i := range list.Positions {
		raw := rest[i*positionSize:]
		list.Positions[i] = table.Position{Client: binary.BigEndian.Uint32(raw), Backend: binary.BigEndian.Uint32(raw[4:])}
	}
	return list, nil
}
