package lab

import (
	"errors"
	"net"
	"net/netip"

	"golang.org/x/sys/unix"
)

// Listen opens a TCP listener in the node. Without an address in at, it listens on all.
// Its port is free as soon as Close returns.
func (n *Node) Listen(at netip.AddrPort) (listener net.Listener, err error) {
	err = n.Do(func() error {
		opened, err := net.Listen("tcp", net.TCPAddrFromAddrPort(at).String())
		if err == nil {
			listener = promptListener{opened.(*net.TCPListener)}
		}
		return err
	})
	return listener, err
}

// A promptListener stops listening when it is closed. A plain one goes on while any process that the lab is
// starting has a copy of its descriptor, which each has from its fork until its exec.
type promptListener struct{ *net.TCPListener }

func (l promptListener) Close() error {
	// The shutdown comes second, by way of a copy, so that a waiting Accept returns net.ErrClosed.
	kept, err := l.File()
	if err != nil {
		return errors.Join(err, l.TCPListener.Close())
	}
	defer kept.Close()
	return errors.Join(l.TCPListener.Close(), unix.Shutdown(int(kept.Fd()), unix.SHUT_RD))
}
