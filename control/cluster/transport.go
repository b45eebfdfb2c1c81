package cluster

import (
	"bytes"
	"context"
	"errors"
	"net"
	"net/netip"
	"time"

	"github.com/hashicorp/memberlist"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/control/port"
)

// What memberlist sends before the ciphertext. A datagram starts with the cipher's version, and a
// stream with a type, four bytes of length and then that version.
//
// The version is not authenticated. Changed to 0, it makes memberlist take the last byte of a genuine
// message for the length of its padding, and cut the message short or panic.
const (
	cipherVersion       = 1
	streamEncrypted     = 10
	streamVersionOffset = 5
)

const (
	// gossipQueueSize has room for several reports from each member of a full cluster.
	gossipQueueSize = 2 << 20
	// errorPause follows a failure to receive, such as a lack of descriptors.
	errorPause = 100 * time.Millisecond
)

var errNotGossip = errors.New("not a member's stream")

// A transport is memberlist's access to the network. Its own would give every stranger's stream a
// goroutine and up to 20 MiB, and every datagram 64 KiB, before looking for the key.
type transport struct {
	ctx    context.Context // ends with Shutdown
	stop   context.CancelFunc
	budget port.Budget

	udp     *port.UDP
	tcp     *port.TCP // nil until listen
	packets chan *memberlist.Packet
	streams chan net.Conn
}

// newTransport returns one that receives datagrams, and accepts no stream yet.
func newTransport(ctx context.Context, at netip.AddrPort) (*transport, error) {
	udp, err := port.ListenUDP(at, gossipQueueSize)
	if err != nil {
		return nil, err
	}
	t := &transport{udp: udp, packets: make(chan *memberlist.Packet), streams: make(chan net.Conn)}
	t.ctx, t.stop = context.WithCancel(ctx)
	go t.receive()
	return t, nil
}

func (t *transport) listen(at netip.AddrPort) (err error) {
	if t.tcp, err = port.ListenTCP(at, &t.budget); err == nil {
		go t.accept()
	}
	return err
}

func (t *transport) receive() {
	buffer := make([]byte, 2*maxDatagram)
	for t.ctx.Err() == nil {
		datagram, from, err := t.udp.Receive(buffer)
		if err != nil {
			time.Sleep(errorPause)
		}
		if len(datagram) == 0 || datagram[0] != cipherVersion {
			continue
		}
		select {
		case t.packets <- &memberlist.Packet{Buf: bytes.Clone(datagram), From: net.UDPAddrFromAddrPort(from), Timestamp: time.Now()}:
		case <-t.ctx.Done():
		}
	}
}

func (t *transport) accept() {
	for t.ctx.Err() == nil {
		conn, err := t.tcp.Accept()
		if err != nil {
			time.Sleep(errorPause)
			continue
		}
		select {
		case t.streams <- &screenedStream{Conn: conn}:
		case <-t.ctx.Done():
			_ = conn.Close()
		}
	}
}

// DialTimeout trusts the other end no more than accept does: a beacon may have named it.
func (t *transport) DialTimeout(address string, timeout time.Duration) (net.Conn, error) {
	conn, err := (&net.Dialer{Timeout: timeout}).DialContext(t.ctx, "tcp", address)
	if err != nil {
		return nil, err
	}
	// SendReliable sets none, and would wait for a frozen member for ever.
	if err := conn.SetDeadline(time.Now().Add(timeout)); err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	return &screenedStream{Conn: t.budget.Admit(conn)}, nil
}

func (t *transport) WriteTo(datagram []byte, address string) (time.Time, error) {
	to, err := netip.ParseAddrPort(address)
	if err == nil {
		err = t.udp.Send(datagram, to)
	}
	return time.Now(), err
}

func (t *transport) PacketCh() <-chan *memberlist.Packet { return t.packets }
func (t *transport) StreamCh() <-chan net.Conn           { return t.streams }

func (t *transport) Shutdown() error {
	t.stop()
	if t.tcp == nil {
		return t.udp.Close()
	}
	return errors.Join(t.udp.Close(), t.tcp.Close())
}

// A namedTransport is a transport under one of this node's addresses. The sockets outlast it.
type namedTransport struct {
	*transport
	address netip.Addr
}

func (t namedTransport) FinalAdvertiseAddr(string, int) (net.IP, int, error) {
	return t.address.AsSlice(), int(config.GossipPort), nil
}

func (namedTransport) Shutdown() error { return nil }

// A screenedStream can't be read unless it starts as a member's does.
type screenedStream struct {
	net.Conn
	offset int
	err    error
}

func (s *screenedStream) Read(buffer []byte) (int, error) {
	size, err := s.Conn.Read(buffer)
	differs := func(offset int, want byte) bool {
		i := offset - s.offset
		return i >= 0 && i < size && buffer[i] != want
	}
	if differs(0, streamEncrypted) || differs(streamVersionOffset, cipherVersion) {
		s.err = errNotGossip
	}
	if s.err != nil {
		return 0, s.err
	}
	s.offset += size
	return size, err
}
