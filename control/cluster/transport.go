package cluster

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"net"
	"net/netip"
	"time"

	"github.com/hashicorp/memberlist"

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
	streamLengthOffset  = 1
	streamVersionOffset = 5
	// cipherOverhead is the version, the nonce and the tag, which the length includes.
	cipherOverhead = 1 + 12 + 16
)

const (
	// gossipQueueSize has room for several reports from each member of a full cluster.
	gossipQueueSize = 2 << 20
	// errorPause follows a failure to receive, such as a lack of descriptors.
	errorPause = 100 * time.Millisecond
)

var errNotGossip = errors.New("not a member's stream")

// A transport is memberlist's access to the network. Its own would give every unauthenticated stream a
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
func newTransport(ctx context.Context, at netip.AddrPort, answer func([]byte) []byte) (*transport, error) {
	udp, err := port.ListenUDP(at, gossipQueueSize)
	if err != nil {
		return nil, err
	}
	t := &transport{udp: udp, packets: make(chan *memberlist.Packet), streams: make(chan net.Conn)}
	t.ctx, t.stop = context.WithCancel(ctx)
	go t.receive(answer)
	return t, nil
}

func (t *transport) listen(at netip.AddrPort) (err error) {
	t.tcp, err = port.ListenTCP(at, &t.budget)
	if err == nil {
		go t.accept()
	}
	return err
}

func (t *transport) receive(answer func([]byte) []byte) {
	buffer := make([]byte, 2*maxDatagram)
	for t.ctx.Err() == nil {
		datagram, err := t.udp.ReceiveDatagram(buffer)
		switch {
		case err != nil:
			time.Sleep(errorPause)
		case len(datagram.Payload) > 0 && datagram.Payload[0] == cipherVersion:
			t.deliver(datagram)
		case answer != nil:
			if reply := answer(datagram.Payload); reply != nil {
				_ = t.udp.Reply(datagram, reply) // Whoever wants it asks again.
			}
		}
	}
}

func (t *transport) deliver(datagram port.Datagram) {
	select {
	case t.packets <- &memberlist.Packet{Buf: bytes.Clone(datagram.Payload), From: net.UDPAddrFromAddrPort(datagram.From), Timestamp: time.Now()}:
	case <-t.ctx.Done():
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
		case t.streams <- &checkedStream{Conn: conn}:
		case <-t.ctx.Done():
			_ = conn.Close()
		}
	}
}

func (t *transport) DialTimeout(address string, timeout time.Duration) (net.Conn, error) {
	stream, err := t.dial(address, timeout)
	if err != nil {
		return nil, err
	}
	return stream, nil
}

// dial trusts the other end no more than accept does: a beacon may have named it.
func (t *transport) dial(address string, timeout time.Duration) (*checkedStream, error) {
	conn, err := (&net.Dialer{Timeout: timeout}).DialContext(t.ctx, "tcp", address)
	if err != nil {
		return nil, err
	}
	// SendReliable sets none, and would wait for a frozen member for ever.
	if err := conn.SetDeadline(time.Now().Add(timeout)); err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	return &checkedStream{Conn: t.budget.Admit(conn)}, nil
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

// A checkedStream can't be read unless it starts as a member's does.
type checkedStream struct {
	net.Conn
	header   [streamVersionOffset + 1]byte
	received int
}

func (s *checkedStream) Read(buffer []byte) (int, error) {
	size, err := s.Conn.Read(buffer)
	if s.received < len(s.header) {
		copy(s.header[s.received:], buffer[:size])
	}
	s.received += size
	if s.isForeign() {
		return 0, errNotGossip
	}
	return size, err
}

func (s *checkedStream) isForeign() bool {
	wrongType := s.received > 0 && s.header[0] != streamEncrypted
	wrongVersion := s.received > streamVersionOffset && s.header[streamVersionOffset] != cipherVersion
	return wrongType || wrongVersion
}

// hasReadMessage reports whether a whole encrypted message has been read, under whatever key.
func (s *checkedStream) hasReadMessage() bool {
	length := int64(binary.BigEndian.Uint32(s.header[streamLengthOffset:]))
	complete := int64(s.received) >= streamVersionOffset+length
	return !s.isForeign() && length > cipherOverhead && complete
}
