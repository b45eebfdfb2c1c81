package cluster

import (
	"bytes"
	"errors"
	"io"
	"net"
	"net/netip"
	"os"
	"slices"
	"testing"
	"testing/iotest"
	"time"

	"github.com/hashicorp/memberlist"
)

var loopback = netip.MustParseAddrPort("127.0.0.1:0")

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func startTransport(t *testing.T) *transport {
	t.Helper()
	network, err := newTransport(t.Context(), loopback, nil)
	check(t, err)
	t.Cleanup(func() { _ = network.Shutdown() })
	return network
}

// A replayConn has a fixed stream to read, and keeps what is written.
type replayConn struct {
	net.Conn
	io.Reader
	written bytes.Buffer
}

func (c *replayConn) Read(buffer []byte) (int, error)  { return c.Reader.Read(buffer) }
func (c *replayConn) Write(buffer []byte) (int, error) { return c.written.Write(buffer) }
func (*replayConn) Close() error                       { return nil }

// A recorder keeps what memberlist would send.
type recorder struct {
	memberlist.Transport
	stream   replayConn
	datagram []byte
}

func (r *recorder) DialTimeout(string, time.Duration) (net.Conn, error) { return &r.stream, nil }

func (r *recorder) WriteTo(datagram []byte, _ string) (time.Time, error) {
	r.datagram = datagram
	return time.Now(), nil
}

// genuine returns a message as memberlist sends it, so that a change to its format shows here.
func genuine(t testing.TB) (datagram, stream []byte) {
	t.Helper()
	network, err := newTransport(t.Context(), loopback, nil)
	check(t, err)
	sent := &recorder{Transport: listTransport{transport: network, self: loopback}}
	settings := memberlist.DefaultLANConfig()
	settings.Transport, settings.SecretKey, settings.LogOutput = sent, make([]byte, 32), io.Discard
	list, err := memberlist.Create(settings)
	check(t, err)
	to, message := nodeAt(gossipPortOf(member4)), encodeReports(exampleReport())
	check(t, errors.Join(list.SendBestEffort(to, message), list.SendReliable(to, message), list.Shutdown(), network.Shutdown()))
	return sent.datagram, sent.stream.written.Bytes()
}

func withZeroAt(offset int, message []byte) []byte {
	altered := slices.Clone(message)
	altered[offset] = 0
	return altered
}

func TestDatagramsOfAnotherCipherVersionAreDropped(t *testing.T) {
	network := startTransport(t)
	peer, err := net.ListenUDP("udp", net.UDPAddrFromAddrPort(loopback))
	check(t, err)
	defer peer.Close()
	_, err = network.WriteTo([]byte("here"), peer.LocalAddr().String())
	check(t, err)
	_, address, err := peer.ReadFrom(make([]byte, 8))
	check(t, err)

	datagram, _ := genuine(t)
	for _, sent := range [][]byte{{}, withZeroAt(0, datagram), datagram} {
		_, err := peer.WriteTo(sent, address)
		check(t, err)
	}
	if got := (<-network.PacketCh()).Buf; !bytes.Equal(got, datagram) || cap(got) > 2*len(got) {
		t.Errorf("got %x in a buffer of %d bytes, want only %x", got, cap(got), datagram)
	}
}

// dialListener returns both ends of a stream that the transport opened.
func dialListener(t *testing.T, timeout time.Duration) (dialled, accepted net.Conn) {
	t.Helper()
	listener, err := net.Listen("tcp", loopback.String())
	check(t, err)
	defer listener.Close()
	dialled, err = startTransport(t).DialTimeout(listener.Addr().String(), timeout)
	check(t, err)
	accepted, err = listener.Accept()
	check(t, err)
	t.Cleanup(func() { _, _ = dialled.Close(), accepted.Close() })
	return dialled, accepted
}

func TestAnAnswerOfAnotherCipherVersionIsNotRead(t *testing.T) {
	dialled, accepted := dialListener(t, time.Minute)
	_, stream := genuine(t)
	_, err := accepted.Write(withZeroAt(streamVersionOffset, stream))
	check(t, errors.Join(err, accepted.Close()))
	if _, err := io.ReadAll(dialled); !errors.Is(err, errNotGossip) {
		t.Errorf("got %v, want %v", err, errNotGossip)
	}
}

func TestWritingToAFrozenMemberEnds(t *testing.T) {
	dialled, _ := dialListener(t, tcpTimeout)
	defer time.AfterFunc(10*tcpTimeout, func() { _ = dialled.Close() }).Stop()
	var err error
	for chunk := make([]byte, 1<<20); err == nil; {
		_, err = dialled.Write(chunk)
	}
	if !errors.Is(err, os.ErrDeadlineExceeded) {
		t.Errorf("got %v, want a timeout", err)
	}
}

func FuzzStreams(f *testing.F) {
	_, stream := genuine(f)
	if got, err := io.ReadAll(&checkedStream{Conn: &replayConn{Reader: bytes.NewReader(stream)}}); !bytes.Equal(got, stream) {
		f.Errorf("a member's stream is refused: %v", err)
	}
	for _, seed := range [][]byte{stream, stream[:3], withZeroAt(0, stream), withZeroAt(streamVersionOffset, stream)} {
		f.Add(seed)
	}

	f.Fuzz(func(t *testing.T, stream []byte) {
		fit := (len(stream) == 0 || stream[0] == streamEncrypted) && (len(stream) <= streamVersionOffset || stream[streamVersionOffset] == cipherVersion)
		for _, pieces := range []io.Reader{bytes.NewReader(stream), iotest.OneByteReader(bytes.NewReader(stream))} {
			got, err := io.ReadAll(&checkedStream{Conn: &replayConn{Reader: pieces}})
			if fit != (err == nil) || fit && !bytes.Equal(got, stream) || !fit && len(got) > streamVersionOffset {
				t.Errorf("%x was read as %x: %v", stream, got, err)
			}
		}
	})
}
