package port

import (
	"errors"
	"net"
	"net/netip"
)

// A TCP is a listener. While its port is Taken, Accept waits for it.
type TCP struct {
	*binding[*net.TCPListener]
	address *net.TCPAddr
	budget  *Budget
}

// ListenTCP listens on all addresses unless one is given. Its connections draw on the budget.
func ListenTCP(at netip.AddrPort, budget *Budget) (*TCP, error) {
	address := net.TCPAddrFromAddrPort(at)
	binding, err := newBinding(tcp, at.Port(), func() (*net.TCPListener, error) { return net.ListenTCP("tcp", address) })
	if err != nil {
		return nil, err
	}
	return &TCP{binding, address, budget}, nil
}

// Accept returns the next connection.
func (t *TCP) Accept() (net.Conn, error) {
	listener, err := t.await()
	if err != nil {
		return nil, err
	}
	conn, err := listener.Accept()
	if err != nil {
		return nil, err
	}
	return t.budget.Admit(conn), nil
}

// Addr returns where it listens, or means to.
func (t *TCP) Addr() net.Addr {
	if listener, bound := t.current(); bound {
		return listener.Addr()
	}
	return t.address
}

// A UDP is a socket for datagrams. While its port is Taken, it can only send.
type UDP struct{ *binding[*net.UDPConn] }

// ListenUDP listens on all addresses unless one is given. The kernel queues up to queueSize bytes for
// it, as far as net.core.rmem_max allows, and drops the rest.
func ListenUDP(at netip.AddrPort, queueSize int) (*UDP, error) {
	binding, err := newBinding(udp, at.Port(), func() (*net.UDPConn, error) {
		conn, err := net.ListenUDP("udp", net.UDPAddrFromAddrPort(at))
		if err != nil {
			return nil, err
		}
		if err := errors.Join(conn.SetReadBuffer(queueSize), askForDestinations(conn)); err != nil {
			return nil, errors.Join(err, conn.Close())
		}
		return conn, nil
	})
	if err != nil {
		return nil, err
	}
	return &UDP{binding}, nil
}

// Receive waits for a datagram, and returns as much of it as fits the buffer.
func (u *UDP) Receive(buffer []byte) (datagram []byte, from netip.AddrPort, err error) {
	received, err := u.ReceiveDatagram(buffer)
	return received.Payload, received.From, err
}

// Send sends a datagram from the port, or else from any.
func (u *UDP) Send(datagram []byte, to netip.AddrPort) error {
	if conn, bound := u.current(); bound {
		_, err := conn.WriteToUDPAddrPort(datagram, to)
		return err
	}
	conn, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(to))
	if err != nil {
		return err
	}
	_, err = conn.Write(datagram)
	return errors.Join(err, conn.Close())
}
