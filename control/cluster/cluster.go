// Package cluster carries messages between members: their reports, their connection lists, and the
// beacons by which they find each other.
//
// memberlist provides encryption, joining and gossip. Its own verdicts on who is alive are not used;
// they take seconds, and mistake a slow agent for a dead host.
package cluster

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/hashicorp/memberlist"
	"go.uber.org/zap"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/control/mailbox"
	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/control/printable"
	"github.com/xdplb/xdplb/loader/table"
)

const (
	// maxDatagram leaves room for encryption and headers in the least MTU that IPv6 allows.
	maxDatagram = 1150
	tcpTimeout  = 2 * time.Second
)

// Options are what a Cluster starts with.
type Options struct {
	Self table.MemberID
	Keys [][]byte // the first encrypts
	Log  *zap.Logger
	// OnConnections is given each list that another member shares, on any goroutine.
	OnConnections func(*ConnectionList)
}

// A Cluster is this node's connection to the other members. It is safe for concurrent use, and no
// method but ShareConnections waits for the network.
type Cluster struct {
	*delegate
	*joiner
	list     atomic.Pointer[memberlist.Memberlist]
	network  *transport
	keyring  *memberlist.Keyring
	outgoing mailbox.Mailbox[publication]
}

type publication struct {
	report   plan.Report
	audience []table.MemberID
}

// Listen opens the gossip port. While an unprivileged user has that, the Cluster still sends, and learns
// what the others know by syncing with them.
func Listen(options Options) (*Cluster, error) {
	at := netip.AddrPortFrom(netip.Addr{}, config.GossipPort)
	keyring, err := memberlist.NewKeyring(options.Keys, options.Keys[0])
	if err != nil {
		return nil, err
	}
	network, err := newTransport(context.Background(), at)
	if err != nil {
		return nil, portError(at.Port(), err)
	}
	if err := network.listen(at); err != nil {
		return nil, errors.Join(portError(at.Port(), err), network.Shutdown())
	}
	c := &Cluster{delegate: newDelegate(options), network: network, keyring: keyring, outgoing: mailbox.New[publication]()}
	if err := c.Rename(options.Self); err != nil {
		return nil, errors.Join(err, network.Shutdown())
	}
	c.joiner = newJoiner(func(address netip.Addr) error {
		_, err := c.list.Load().Join([]string{netip.AddrPortFrom(address, config.GossipPort).String()})
		return err
	})
	return c, nil
}

// Rename makes this node gossip under another address, on the same sockets. It gossips to nobody until
// it has synced with a member. Only one goroutine may call it.
func (c *Cluster) Rename(self table.MemberID) error {
	settings := memberlist.DefaultLANConfig()
	// With its address for a name, a member can't conflict with another, or with its own dead self.
	settings.Name = self.String()
	settings.Transport, settings.Keyring = namedTransport{c.network, self.Addr}, c.keyring
	settings.Delegate = c.delegate
	settings.Logger = log.New(debugWriter{c.options.Log}, "", 0)
	settings.TCPTimeout = tcpTimeout
	settings.UDPBufferSize = maxDatagram + 64
	settings.EnableCompression = false
	settings.GossipInterval = 400 * time.Millisecond // Gossip only goes round broken paths.
	// Its probes only keep the list of nodes to gossip to from growing stale.
	settings.ProbeInterval, settings.DisableTcpPings = 5*time.Second, true

	list, err := memberlist.Create(settings)
	if err != nil {
		return err
	}
	if previous := c.list.Swap(list); previous != nil {
		return previous.Shutdown()
	}
	return nil
}

func portError(port uint16, err error) error {
	if errors.Is(err, syscall.EADDRINUSE) {
		return fmt.Errorf("port %d is in use, perhaps by another xdplb agent: find its owner with `ss -tulpn` and stop it", port)
	}
	return fmt.Errorf("listen on port %d: %w", port, err)
}

// PortTaken reports whether another process has the gossip port, for TCP or UDP.
func (c *Cluster) PortTaken() bool { return c.network.tcp.Taken() || c.network.udp.Taken() }

// debugWriter keeps memberlist's log, which any machine can fill, out of sight unless it is asked for.
type debugWriter struct{ log *zap.Logger }

func (w debugWriter) Write(line []byte) (int, error) {
	if entry := w.log.Check(zap.DebugLevel, "memberlist"); entry != nil {
		entry.Write(zap.String("message", printable.Line(string(bytes.TrimSpace(line)), 2*maxTextSize)))
	}
	return len(line), nil
}

// SetKeys replaces the keys without a moment in which a key of both sets is refused.
func (c *Cluster) SetKeys(keys [][]byte) error {
	var errs []error
	for _, key := range keys {
		errs = append(errs, c.keyring.AddKey(key))
	}
	errs = append(errs, c.keyring.UseKey(keys[0]))
	for _, old := range slices.Clone(c.keyring.GetKeys()) {
		if !slices.ContainsFunc(keys, func(key []byte) bool { return bytes.Equal(key, old) }) {
			errs = append(errs, c.keyring.RemoveKey(old))
		}
	}
	return errors.Join(errs...)
}

// Publish sends this node's report straight to each member, which is quick, and by gossip, which
// goes round a broken path.
func (c *Cluster) Publish(report plan.Report, audience []table.MemberID) {
	c.outgoing.Put(publication{report, audience})
}

// Run sends what is published. When ctx ends it sends what is still waiting, and returns.
func (c *Cluster) Run(ctx context.Context) error {
	var streams sync.WaitGroup
	for {
		select {
		case next := <-c.outgoing:
			c.send(next, &streams)
		case <-ctx.Done():
			if len(c.outgoing) > 0 {
				c.send(<-c.outgoing, &streams)
			}
			waitAtMost(&streams, 200*time.Millisecond)
			return nil
		}
	}
}

// send ignores errors: a member that misses a report learns so from its next echo, and syncs.
func (c *Cluster) send(next publication, streams *sync.WaitGroup) {
	message := encodeReports(next.report)
	for _, member := range next.audience {
		if len(message) <= maxDatagram {
			_ = c.list.Load().SendBestEffort(nodeOf(member), message)
		} else {
			streams.Go(func() { _ = c.list.Load().SendReliable(nodeOf(member), message) })
		}
	}
	c.gossip(next.report.Instance, message)
}

func waitAtMost(group *sync.WaitGroup, limit time.Duration) {
	done := make(chan struct{})
	go func() {
		group.Wait()
		close(done)
	}()
	select {
	case <-done:
	case <-time.After(limit):
	}
}

// Relay passes another member's report on by gossip.
func (c *Cluster) Relay(report plan.Report) { c.gossip(report.Instance, encodeReports(report)) }

// ShareConnections sends a list to one member.
func (c *Cluster) ShareConnections(to table.MemberID, list *ConnectionList) error {
	return c.list.Load().SendReliable(nodeOf(to), list.encode())
}

func nodeOf(member table.MemberID) *memberlist.Node {
	return &memberlist.Node{Name: member.String(), Addr: member.AsSlice(), Port: config.GossipPort}
}

// Close releases the port. It tells nobody: the node is still a member while its dataplane runs.
func (c *Cluster) Close() error { return errors.Join(c.list.Load().Shutdown(), c.network.Shutdown()) }
