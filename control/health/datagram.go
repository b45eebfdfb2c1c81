package health

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/control/host"
	"github.com/xdplb/xdplb/loader"
)

const (
	checkLocalUDP config.CheckType = "local udp"
	// refusalInterval is longer than the second to which Linux limits a machine's ICMP errors.
	refusalInterval = 1100 * time.Millisecond
	refusalPatience = 100 * time.Millisecond
)

// LocalUDPPort returns a subject that passes while an empty datagram to a port of one of this node's addresses is not
// refused. Without a listener that means that the host's netfilter leads it to one.
func LocalUDPPort(target netip.AddrPort) Subject {
	return Subject{config.Check{Type: checkLocalUDP, Port: target.Port(), Interval: refusalInterval, Timeout: refusalPatience, Rise: 1}, target}
}

func offerDatagram(ctx context.Context, target netip.AddrPort) attempt {
	if !host.IsLocal(target.Addr()) {
		return connectFailure(unix.ECONNREFUSED) // The datagram would go to the VIP's holder.
	}
	dialer := net.Dialer{Control: func(_, _ string, conn syscall.RawConn) (err error) {
		controlErr := conn.Control(func(fd uintptr) {
			err = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_PRIORITY, int(loader.UnsteeredPriority))
		})
		return errors.Join(controlErr, err)
	}}
	conn, err := dialer.DialUDP(ctx, "udp", netip.AddrPort{}, target)
	if err != nil {
		return failure(cause(err))
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.SetReadDeadline(time.Now()) })()

	if _, err = conn.Write(nil); err == nil {
		_, err = conn.Read(make([]byte, 1))
	}
	if err == nil || isTimeout(err) {
		return pass()
	}
	return failure(cause(err))
}
