package cluster

import (
	"bytes"
	"errors"
	"fmt"
	"log"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/memberlist"
	"go.uber.org/zap"

	"github.com/xdplb/xdplb/control/printable"
)

const (
	// maxDatagram leaves room for encryption and headers in the least MTU that IPv6 allows.
	maxDatagram = 1150
	tcpTimeout  = 2 * time.Second
)

// An endpoint speaks memberlist's protocol on a transport. It is all that the package uses of that library.
type endpoint struct {
	network  *transport
	keyring  *memberlist.Keyring
	delegate *delegate
	list     atomic.Pointer[memberlist.Memberlist] // nil until it starts

	// dialled has the streams that exchange has opened and memberlist has yet to ask for, by name.
	dialled sync.Map
}

// newEndpoint takes the transport over, also if it fails.
func newEndpoint(network *transport, keys [][]byte, delegate *delegate) (*endpoint, error) {
	keyring, err := memberlist.NewKeyring(keys, keys[0])
	if err != nil {
		return nil, errors.Join(err, network.Shutdown())
	}
	return &endpoint{network: network, keyring: keyring, delegate: delegate}, nil
}

// startAsMember starts the endpoint, or starts it anew under another address.
func (e *endpoint) startAsMember(self netip.AddrPort) error {
	return e.start(e.settings(self))
}

// startAsCaller starts an endpoint that no member learns of.
func (e *endpoint) startAsCaller() error {
	// With no port of its own, a ping is answered to where it came from.
	settings := e.settings(netip.MustParseAddrPort("127.0.0.1:0"))
	settings.Alive = admitNobody{}
	return e.start(settings)
}

func (e *endpoint) settings(self netip.AddrPort) *memberlist.Config {
	settings := memberlist.DefaultLANConfig()
	// With its address for a name, a member can't conflict with another, or with its own dead self.
	settings.Name = self.Addr().String()
	settings.Transport = listTransport{e.network, self, &e.dialled}
	settings.Keyring = e.keyring
	settings.Delegate = e.delegate
	settings.Logger = log.New(debugWriter{e.delegate.options.Log}, "", 0)
	settings.TCPTimeout = tcpTimeout
	settings.UDPBufferSize = maxDatagram + 64
	settings.EnableCompression = false

	// Its probes and gossip only maintain its list of nodes. From that it picks one to sync with every
	// half minute, and members of the last release pick those to which they relay reports. So these
	// intervals are the same as that release's.
	settings.GossipInterval = 400 * time.Millisecond
	settings.ProbeInterval = 5 * time.Second
	settings.DisableTcpPings = true
	return settings
}

func (e *endpoint) start(settings *memberlist.Config) error {
	list, err := memberlist.Create(settings)
	if err != nil {
		return err
	}
	previous := e.list.Swap(list)
	if previous == nil {
		return nil
	}
	return previous.Shutdown()
}

func (e *endpoint) close() error {
	var err error
	if list := e.list.Load(); list != nil {
		err = list.Shutdown()
	}
	return errors.Join(err, e.network.Shutdown())
}

func (e *endpoint) setKeys(keys [][]byte) error {
	var errs []error
	for _, key := range keys {
		errs = append(errs, e.keyring.AddKey(key))
	}
	errs = append(errs, e.keyring.UseKey(keys[0]))
	for _, old := range slices.Clone(e.keyring.GetKeys()) {
		if !slices.ContainsFunc(keys, func(key []byte) bool { return bytes.Equal(key, old) }) {
			errs = append(errs, e.keyring.RemoveKey(old))
		}
	}
	return errors.Join(errs...)
}

// exchange swaps all known reports with an agent. If it can't connect, the error is the dialer's. After
// that it is ErrOtherKey or ErrUnreachable.
//
// memberlist reduces every failure to text. So exchange opens the stream itself, and judges by what
// came back on it: an agent that can't read a request still answers with a whole encrypted message.
func (e *endpoint) exchange(with netip.AddrPort) error {
	stream, err := e.network.dial(with.String(), tcpTimeout)
	if err != nil {
		return err
	}
	defer func() { _ = stream.Close() }()

	// Join passes what precedes the slash to DialAddressTimeout. No node has such a name.
	name := fmt.Sprintf("stream-%p", stream)
	e.dialled.Store(name, stream)
	defer e.dialled.Delete(name)

	_, err = e.list.Load().Join([]string{name + "/" + with.String()})
	switch {
	case err == nil:
		return nil
	case stream.hasReadMessage():
		return ErrOtherKey
	default:
		return ErrUnreachable
	}
}

func fitsDatagram(message []byte) bool { return len(message) <= maxDatagram }

// send sends a message as a datagram if it fits in one, and otherwise as a stream.
func (e *endpoint) send(to netip.AddrPort, message []byte) error {
	if fitsDatagram(message) {
		return e.list.Load().SendBestEffort(nodeAt(to), message)
	}
	return e.sendStream(to, message)
}

func (e *endpoint) sendStream(to netip.AddrPort, message []byte) error {
	return e.list.Load().SendReliable(nodeAt(to), message)
}

// ping reports whether an agent answers a datagram.
func (e *endpoint) ping(to netip.AddrPort) bool {
	_, err := e.list.Load().Ping("", net.UDPAddrFromAddrPort(to))
	return err == nil
}

func nodeAt(at netip.AddrPort) *memberlist.Node {
	return &memberlist.Node{Name: at.Addr().String(), Addr: at.Addr().AsSlice(), Port: at.Port()}
}

// A listTransport is the transport as one memberlist sees it. The sockets outlast it.
type listTransport struct {
	*transport
	self    netip.AddrPort
	dialled *sync.Map
}

var _ memberlist.NodeAwareTransport = listTransport{}

func (t listTransport) FinalAdvertiseAddr(string, int) (net.IP, int, error) {
	return t.self.Addr().AsSlice(), int(t.self.Port()), nil
}

func (t listTransport) DialAddressTimeout(to memberlist.Address, timeout time.Duration) (net.Conn, error) {
	value, _ := t.dialled.Load(to.Name)
	if stream, isOpen := value.(net.Conn); isOpen {
		return stream, nil
	}
	return t.DialTimeout(to.Addr, timeout)
}

func (t listTransport) WriteToAddress(datagram []byte, to memberlist.Address) (time.Time, error) {
	return t.WriteTo(datagram, to.Addr)
}

func (listTransport) Shutdown() error { return nil }

// admitNobody keeps the caller's list of nodes empty, even of itself.
type admitNobody struct{}

func (admitNobody) NotifyAlive(*memberlist.Node) error {
	return errors.New("a caller keeps no members")
}

// debugWriter keeps memberlist's log, which any machine can fill, out of sight unless it is asked for.
type debugWriter struct{ log *zap.Logger }

func (w debugWriter) Write(line []byte) (int, error) {
	if entry := w.log.Check(zap.DebugLevel, "memberlist"); entry != nil {
		entry.Write(zap.String("message", printable.Line(string(bytes.TrimSpace(line)), 2*maxTextSize)))
	}
	return len(line), nil
}
