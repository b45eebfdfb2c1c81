package port

import (
	"net"
	"net/netip"

	"golang.org/x/net/ipv4"
	"golang.org/x/net/ipv6"
	"golang.org/x/sys/unix"
)

// controlSize has room for the destination in either family.
const controlSize = 64

// A Datagram is one that has been received, and can be replied to.
type Datagram struct {
	Payload []byte
	From    netip.AddrPort
	// control is the kernel's note of its destination.
	control []byte
}

// isIPv4Only is false for a socket on all addresses, which takes IPv4 in mapped form, unless the kernel has no IPv6.
func isIPv4Only(conn *net.UDPConn) bool {
	local, _ := conn.LocalAddr().(*net.UDPAddr)
	return local.IP.To4() != nil
}

func askForDestinations(conn *net.UDPConn) error {
	if isIPv4Only(conn) {
		return ipv4.NewPacketConn(conn).SetControlMessage(ipv4.FlagDst, true)
	}
	return ipv6.NewPacketConn(conn).SetControlMessage(ipv6.FlagDst, true)
}

// ReceiveDatagram waits for one, and returns as much of it as fits the buffer.
func (u *UDP) ReceiveDatagram(buffer []byte) (Datagram, error) {
	conn, err := u.await()
	if err != nil {
		return Datagram{}, err
	}
	control := make([]byte, controlSize)
	size, controlled, _, from, err := conn.ReadMsgUDPAddrPort(buffer, control)
	if err != nil {
		return Datagram{}, err
	}
	return Datagram{buffer[:size], netip.AddrPortFrom(from.Addr().Unmap(), from.Port()), control[:controlled]}, nil
}

// Reply sends from the address that was asked, or the asker's firewall would drop the reply of a node that has
// several. The kernel refuses that for a broadcast, so one datagram never draws a reply from every node.
func (u *UDP) Reply(to Datagram, payload []byte) error {
	conn, err := u.await()
	if err != nil {
		return err
	}
	source, err := to.asSource(conn)
	if err == nil {
		_, _, err = conn.WriteMsgUDPAddrPort(payload, source, to.From)
	}
	return err
}

// asSource returns the control message that makes the datagram's destination another's source.
func (d Datagram) asSource(conn *net.UDPConn) ([]byte, error) {
	if isIPv4Only(conn) {
		var received ipv4.ControlMessage
		err := received.Parse(d.control)
		return (&ipv4.ControlMessage{Src: received.Dst}).Marshal(), err
	}
	var received ipv6.ControlMessage
	err := received.Parse(d.control)
	// Package ipv6 would leave a mapped address out.
	var source unix.Inet6Pktinfo
	copy(source.Addr[:], received.Dst)
	return unix.PktInfo6(&source), err
}
