package cluster

import (
	"context"
	"fmt"
	"net/netip"

	"go.uber.org/zap"

	"github.com/xdplb/xdplb/control/plan"
)

// pings is how many must go unanswered, so that a lost one proves nothing.
const pings = 3

// A Reply is what an agent tells a caller that has its key.
type Reply struct {
	// Reports are all that it knows of, its own among them.
	Reports []plan.Report
	// Datagrams says that its gossip port answers over UDP too.
	Datagrams bool
}

// Call asks an agent what it knows. The caller lists no node and no report, so the agent learns of no
// new member. If it can't connect, the error is the dialer's. After that it is ErrOtherKey or ErrUnreachable.
func Call(ctx context.Context, address netip.Addr, keys [][]byte) (Reply, error) {
	return call(ctx, gossipPortOf(address), keys)
}

func call(ctx context.Context, agent netip.AddrPort, keys [][]byte) (Reply, error) {
	// The gossip port is left to this host's agent.
	network, err := newTransport(ctx, netip.AddrPort{}, nil)
	if err != nil {
		return Reply{}, fmt.Errorf("open a UDP socket: %w", err)
	}
	inbox := newDelegate(Options{Log: zap.NewNop(), OnConnections: func(*ConnectionList) {}})
	caller, err := newEndpoint(network, keys, inbox)
	if err != nil {
		return Reply{}, err
	}
	defer func() { _ = caller.close() }()

	if err := caller.startAsCaller(); err != nil {
		return Reply{}, err
	}
	if err := caller.exchange(agent); err != nil {
		return Reply{}, err
	}
	reply := Reply{Reports: inbox.TakeReports()}
	for range pings {
		if reply.Datagrams || ctx.Err() != nil {
			break
		}
		reply.Datagrams = caller.ping(agent)
	}
	return reply, nil
}
