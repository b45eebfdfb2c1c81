// Package handshake finds out whether a TCP port answers, without troubling the server behind it.
package handshake

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"syscall"

	"golang.org/x/sys/unix"
)

// ErrReset is part of Try's error if a reset refused the connection. An ICMP error gives the same ECONNREFUSED,
// and may come from any firewall on the way.
var ErrReset = errors.New("reset by the target")

// Try starts a handshake, and abandons it once the target has answered. It returns the address that it came from.
func Try(ctx context.Context, target netip.AddrPort) (source netip.Addr, err error) {
	// The dialer closes a socket that fails, so a duplicate keeps it to be examined.
	duplicate := -1
	closeDuplicate := func() {
		if duplicate >= 0 {
			_ = unix.Close(duplicate)
		}
	}
	defer closeDuplicate()

	dialer := net.Dialer{KeepAlive: -1, Control: func(_, _ string, conn syscall.RawConn) error {
		closeDuplicate() // The dialer starts again with another socket if the first connects to itself.
		var setupErr error
		err := conn.Control(func(fd uintptr) {
			duplicate, setupErr = unix.FcntlInt(fd, unix.F_DUPFD_CLOEXEC, 0)
			setupErr = errors.Join(setupErr, prepareToAbandon(int(fd)))
		})
		return errors.Join(err, setupErr)
	}}
	conn, err := dialer.DialTCP(ctx, "tcp", netip.AddrPort{}, target)
	if errors.Is(err, unix.ECONNREFUSED) && receivedSegment(duplicate) {
		return source, errors.Join(err, ErrReset)
	}
	if err != nil {
		return source, err
	}
	if local, ok := conn.LocalAddr().(*net.TCPAddr); ok {
		source = local.AddrPort().Addr().Unmap()
	}
	return source, conn.Close()
}

// prepareToAbandon delays the handshake's last ACK and makes close send a reset. The server's kernel then drops the
// connection before it is accepted: the server logs no failed TLS handshake, and nothing stays in TIME_WAIT.
func prepareToAbandon(socket int) error {
	return errors.Join(
		unix.SetsockoptInt(socket, unix.IPPROTO_TCP, unix.TCP_QUICKACK, 0),
		unix.SetsockoptLinger(socket, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1}),
	)
}

func receivedSegment(socket int) bool {
	info, err := unix.GetsockoptTCPInfo(socket, unix.IPPROTO_TCP, unix.TCP_INFO)
	return err == nil && info.Segs_in > 0
}
