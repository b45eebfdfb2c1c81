// Package tunnel wraps packets as the dataplane does, for the agent's probes, and derives the keys that tag them.
// docs/development/wire.md has the format.
package tunnel

import (
	"encoding/binary"
	"math/rand/v2"
	"net/netip"
	"time"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/control/frame"
	"github.com/xdplb/xdplb/loader/table"
)

// The kinds of wrapped packet.
const (
	// Step is a try or a miss.
	Step frame.Kind = 6
	// Reply is a segment from a VIP, which the receiver sends on by its routes.
	Reply frame.Kind = 7
)

const (
	// probePort is the source port of all that the agent wraps.
	probePort = 0xc000
	// epochBits makes epochs of about a second from nanoseconds.
	epochBits = 30

	headerSize = 24
	// Offsets in the header.
	kindOffset, serialOffset, senderOffset, epochOffset, tagOffset = 4, 6, 8, 12, 16
)

// An Envelope is all that goes around a packet.
type Envelope struct {
	Kind     frame.Kind
	From, To netip.Addr
	// Sender is this node's instance. The agent goes by its complement, since it has another clock than the dataplane.
	Sender table.Instance
	// SentAt is by the sender's CLOCK_MONOTONIC.
	SentAt time.Duration
}

// Wrap returns an IP packet with the envelope around a TCP segment that package frame has made.
func (e Envelope) Wrap(key table.TunnelKey, inner []byte) []byte {
	header := make([]byte, headerSize, headerSize+len(inner))
	copy(header, e.Kind.Header())
	binary.LittleEndian.PutUint16(header[serialOffset:], uint16(rand.Uint32()))
	binary.LittleEndian.PutUint32(header[senderOffset:], ^uint32(e.Sender))
	binary.LittleEndian.PutUint32(header[epochOffset:], uint32(e.SentAt>>epochBits))
	binary.LittleEndian.PutUint64(header[tagOffset:], e.tag(key, header, inner))
	packet := frame.UDP(netip.AddrPortFrom(e.From, probePort), netip.AddrPortFrom(e.To, config.EchoPort), append(header, inner...))

	// A probe must fare as the dataplane's packets do, which have no checksum. That also keeps GRO from merging two.
	const checksumSize = 2
	clear(packet[len(packet)-len(inner)-headerSize-checksumSize:][:checksumSize])
	return packet
}
