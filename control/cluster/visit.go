package cluster

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"time"

	"github.com/hashicorp/memberlist"
	"go.uber.org/zap"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/control/plan"
)

// pings is how many must go unanswered, so that a lost one proves nothing.
const pings = 3

// A Visit is what an agent tells a caller that has its key.
type Visit struct {
	// Reports are all that it knows of, its own among them.
	Reports []plan.Report
	// Datagrams says that its gossip port answers over UDP too.
	Datagrams bool
}

// Call asks an agent what it knows. The caller lists no node and no report, so the agent learns of no
// new member. If it can't connect, the error is the dialer's. After that it is ErrOtherKey or ErrUnreachable.
func Call(ctx context.Context, address netip.Addr, keys [][]byte) (Visit, error) {
	keyring, err := memberlist.NewKeyring(keys, keys[0])
	if err != nil {
		return Visit{}, err
	}
	// The gossip port is left to this host's agent.
	network, err := newTransport(ctx, netip.AddrPort{})
	if err != nil {
		return Visit{}, fmt.Errorf("open a UDP socket: %w", err)
	}
	line := &callerTransport{transport: network}
	inbox := newDelegate(Options{Log: zap.NewNop(), OnConnections: func(*ConnectionList) {}})

	settings := memberlist.DefaultLANConfig()
	settings.Name, settings.Keyring, settings.TCPTimeout, settings.LogOutput = "caller", keyring, tcpTimeout, io.Discard
	settings.Transport, settings.Delegate, settings.Alive = line, inbox, admitNobody{}
	list, err := memberlist.Create(settings)
	if err != nil {
		return Visit{}, errors.Join(err, line.Shutdown())
	}
	defer func() { _ = list.Shutdown() }()

	target := netip.AddrPortFrom(address, config.GossipPort)
	if _, err := list.Join([]string{target.String()}); err != nil {
		if line.dialErr != nil {
			return Visit{}, line.dialErr
		}
		return Visit{}, classify(err)
	}
	visit := Visit{Reports: inbox.TakeReports()}
	for sent := 0; sent < pings && !visit.Datagrams && ctx.Err() == nil; sent++ {
		_, err := list.Ping("", net.UDPAddrFromAddrPort(target))
		visit.Datagrams = err == nil
	}
	return visit, nil
}

// admitNobody keeps the caller's list of nodes empty, even of itself.
type admitNobody struct{}

func (admitNobody) NotifyAlive(*memberlist.Node) error {
	return errors.New("a caller keeps no members")
}

// A callerTransport keeps the dialer's error, which memberlist would reduce to text.
type callerTransport struct {
	*transport
	dialErr error
}

// FinalAdvertiseAddr names no port, so that a ping is answered to where it came from.
func (*callerTransport) FinalAdvertiseAddr(string, int) (net.IP, int, error) {
	return net.IPv4(127, 0, 0, 1).To4(), 0, nil
}

func (t *callerTransport) DialTimeout(address string, timeout time.Duration) (conn net.Conn, err error) {
	conn, t.dialErr = t.transport.DialTimeout(address, timeout)
	return conn, t.dialErr
}
