package cluster

import (
	"encoding/binary"
	"errors"
	"net/netip"

	"github.com/xdplb/xdplb/loader/table"
)

// MaxListedConnections bounds the memory that one member's list takes on another.
const MaxListedConnections = 200_000

// A ConnectionList names the connections that a member has on one VIP, for others to reset if it dies.
//
// On the wire it is the instance and the sequence as 8 bytes each, the VIP as 16, and then the
// entries: the service's port, the client's port, and the client's address as 4 or 16 bytes.
type ConnectionList struct {
	Instance table.Instance
	Sequence uint64 // orders the lists of one instance
	VIP      netip.Addr
	// Positions is empty, or has one for each connection.
	Positions []table.Position
	// OwnerGone says that another member passes the list on, because it takes the owner for Gone.
	OwnerGone bool
	entries   []byte
}

const listHeaderSize = 32

func (l *ConnectionList) entrySize() int { return 4 + l.VIP.BitLen()/8 }

// Len returns the number of connections.
func (l *ConnectionList) Len() int { return len(l.entries) / l.entrySize() }

// Add lists a connection, unless the list is full.
func (l *ConnectionList) Add(port uint16, client netip.AddrPort) {
	if l.Len() < MaxListedConnections && client.Addr().BitLen() == l.VIP.BitLen() {
		l.entries = binary.BigEndian.AppendUint16(binary.BigEndian.AppendUint16(l.entries, port), client.Port())
		l.entries, _ = client.Addr().AppendBinary(l.entries)
	}
}

// At returns the two ends of a connection.
func (l *ConnectionList) At(i int) (service, client netip.AddrPort) {
	entry := l.entries[i*l.entrySize():][:l.entrySize()]
	address, _ := netip.AddrFromSlice(entry[4:])
	return netip.AddrPortFrom(l.VIP, binary.BigEndian.Uint16(entry)), netip.AddrPortFrom(address, binary.BigEndian.Uint16(entry[2:]))
}

// SameConnections reports whether both list the same ones in the same order.
func (l *ConnectionList) SameConnections(other *ConnectionList) bool {
	return l.VIP == other.VIP && string(l.entries) == string(other.entries)
}

func (l *ConnectionList) encode() []byte { return l.appendBody(kindConnections.header()) }

func (l *ConnectionList) appendBody(message []byte) []byte {
	vip := l.VIP.As16()
	message = binary.BigEndian.AppendUint64(message, uint64(l.Instance))
	message = binary.BigEndian.AppendUint64(message, l.Sequence)
	return append(append(message, vip[:]...), l.entries...)
}

func decodeConnections(body []byte) (*ConnectionList, error) {
	malformed := errors.New("a member sent a malformed list of connections")
	if len(body) < listHeaderSize {
		return nil, malformed
	}
	list := &ConnectionList{
		Instance: table.Instance(binary.BigEndian.Uint64(body)),
		Sequence: binary.BigEndian.Uint64(body[8:]),
		VIP:      netip.AddrFrom16([16]byte(body[16:])).Unmap(),
		entries:  append([]byte(nil), body[listHeaderSize:]...),
	}
	if !isHostAddress(list.VIP) || len(list.entries)%list.entrySize() != 0 || list.Len() > MaxListedConnections {
		return nil, malformed
	}
	return list, nil
}

func isHostAddress(address netip.Addr) bool {
	return address.Zone() == "" && !address.Is4In6() && (address.IsGlobalUnicast() || address.Is4() && address.IsLinkLocalUnicast())
}
