package loader

import (
	"encoding/binary"
	"time"

	"github.com/xdplb/xdplb/loader/table"
)

func (c modelConnection) position() table.Position {
	return table.Position{Client: binary.BigEndian.Uint32(c.frame[c.body+4:]), Backend: binary.BigEndian.Uint32(c.frame[c.body+8:])}
}

func (m *model) isCondemned(c modelConnection) bool {
	const window = 1 << 16
	listed, found := m.condemned[c.ends]
	if !found || !c.isSegment() || !c.has(flagACK) {
		return false
	}
	sent, acknowledged := int32(c.position().Client-listed.Client), int32(c.position().Backend-listed.Backend)
	return -window <= sent && sent < window && 0 <= acknowledged && acknowledged < window
}

// mayCondemn sometimes condemns a frame's connection, or another with its ports, in place of any earlier one.
func (tr trial) mayCondemn(d dice, frame []byte) {
	ip, isIP := readFrame(frame)
	if !isIP {
		return
	}
	c, found := ip.readConnection()
	if !found || !c.isSegment() || !pick(d, "condemned", false, true) {
		return
	}
	listed := c.position()
	listed.Client += uint32(pick[int32](d, "client's lead", 0, 1, -1, 1<<16, -1<<16))
	listed.Backend += uint32(pick[int32](d, "backend's lead", 0, -1, 1, -1<<16))
	tr.model.condemned = map[ends]table.Position{c.ends: listed}
	check(d, tr.rig.SetCondemned([]Condemnation{{c.remote, c.local, listed, time.Hour}}))
}
