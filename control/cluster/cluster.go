// Package cluster carries messages between members: their reports, their lists and counts of connections, and
// the beacons by which they find each other.
//
// memberlist provides encryption, framing and the exchange of all reports. Its verdicts on who is alive
// are not used: they take seconds, and mistake a slow agent for a dead host. Nor are its broadcasts,
// which carry only what fits in a datagram.
package cluster

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"syscall"
	"time"

	"go.uber.org/zap"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/loader/table"
)

// flushLimit is how long a stopping agent waits for its last reports to leave.
const flushLimit = 200 * time.Millisecond

// Options are what a Cluster starts with.
type Options struct {
	Self table.MemberID
	Keys [][]byte // the first encrypts
	Log  *zap.Logger
	// OnConnections is given each list that another member shares, on any goroutine.
	OnConnections func(*ConnectionList)
	// OnNotice, if set, is given what another member passes to SendNotice, on any goroutine.
	OnNotice func([]byte) error
	// Answer, if set, is given each datagram that is not gossip, and returns the reply or nil. Gossip waits for it.
	Answer func(datagram []byte) []byte
	// AcceptLater leaves the TCP port closed until Accept is called.
	AcceptLater bool
}

// A Cluster is this node's connection to the other members. It is safe for concurrent use, and no
// method but ShareConnections waits for the network.
type Cluster struct {
	*delegate
	*joiner
	*noticeSender
	endpoint *endpoint
	outbox   *outbox
	relay    *relay
}

// Listen opens the gossip port. While an unprivileged user has that, the Cluster still sends, and learns
// what the others know by syncing with them.
func Listen(options Options) (*Cluster, error) {
	at := gossipPortOf(netip.Addr{})
	network, err := newTransport(context.Background(), at, options.Answer)
	if err != nil {
		return nil, portError(at.Port(), err)
	}
	c := &Cluster{delegate: newDelegate(options)}
	c.endpoint, err = newEndpoint(network, options.Keys, c.delegate)
	if err != nil {
		return nil, err
	}
	c.joiner = newJoiner(func(address netip.Addr) error { return c.endpoint.exchange(gossipPortOf(address)) })
	c.outbox = newOutbox(options.Log, func(to table.MemberID, message []byte) error {
		return c.endpoint.send(gossipPortOf(to.Addr), message)
	})
	c.noticeSender = &noticeSender{send: c.outbox.send}
	c.relay = &relay{outbox: c.outbox}
	c.onKnown = c.relay.setMembers
	if err = c.Rename(options.Self); err == nil && !options.AcceptLater {
		err = c.Accept()
	}
	if err != nil {
		return nil, errors.Join(err, c.Close())
	}
	return c, nil
}

// Accept opens the TCP port, unless it is open. It must return before the Cluster is shared.
func (c *Cluster) Accept() error {
	if c.endpoint.network.tcp != nil {
		return nil
	}
	if err := c.endpoint.network.listen(gossipPortOf(netip.Addr{})); err != nil {
		return portError(config.GossipPort, err)
	}
	return nil
}

func gossipPortOf(address netip.Addr) netip.AddrPort {
	return netip.AddrPortFrom(address, config.GossipPort)
}

func portError(port uint16, err error) error {
	if errors.Is(err, syscall.EADDRINUSE) {
		return fmt.Errorf("port %d is in use, perhaps by another xdplb agent: find its owner with `ss -tulpn` and stop it", port)
	}
	return fmt.Errorf("listen on port %d: %w", port, err)
}

// Rename makes this node gossip under another address, on the same sockets. It should then Sync with
// a member. Only one goroutine may call it.
func (c *Cluster) Rename(self table.MemberID) error {
	if err := c.endpoint.startAsMember(gossipPortOf(self.Addr)); err != nil {
		return err
	}
	c.relay.setSelf(self)
	return nil
}

// PortTaken reports whether another process has the gossip port, for TCP or UDP.
func (c *Cluster) PortTaken() bool {
	network := c.endpoint.network
	return network.tcp != nil && network.tcp.Taken() || network.udp.Taken()
}

// SetKeys replaces the keys without a moment in which a key of both sets is refused.
func (c *Cluster) SetKeys(keys [][]byte) error { return c.endpoint.setKeys(keys) }

// Publish sends this node's report straight to each member.
func (c *Cluster) Publish(report plan.Report, audience []table.MemberID) {
	c.outbox.publish(report, audience)
}

// Relay passes another member's report on, so that it goes round a broken path. Call it once for each
// revision that is news to this node.
func (c *Cluster) Relay(report plan.Report) { c.relay.pass(report) }

// Run returns when ctx has ended, and the reports that were still waiting have had a moment to leave.
func (c *Cluster) Run(ctx context.Context) error {
	<-ctx.Done()
	c.outbox.flush(flushLimit)
	return nil
}

// ShareConnections sends a list to one member.
func (c *Cluster) ShareConnections(to table.MemberID, list *ConnectionList) error {
	return c.endpoint.sendStream(gossipPortOf(to.Addr), list.message())
}

// Close releases the port. It tells nobody: the node is still a member while its dataplane runs.
func (c *Cluster) Close() error {
	c.outbox.close()
	return c.endpoint.close()
}
