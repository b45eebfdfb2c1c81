// Package fleet runs real xdplb agents on lab hosts. The demo, the end-to-end tests and the
// benchmarks share it.
package fleet

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/xdplb/xdplb/control/admin"
	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/lab"
	"github.com/xdplb/xdplb/lab/workload"
	"github.com/xdplb/xdplb/loader/table"
)

// Key is the secret that the nodes share.
const Key = "a secret that only the lab uses"

// The VIPs of the usual cluster.
var (
	VIP  = netip.MustParseAddr("10.0.0.10")
	VIP6 = netip.MustParseAddr("fd00::10")
	// API is where its clients connect.
	API = netip.AddrPortFrom(VIP, workload.DefaultPort)
)

// Config returns the usual cluster's config.
func Config(attach config.Attach) string {
	return fmt.Sprintf("attach: %s\nvips:\n  - address: %s\n", attach, VIP)
}

// A Cluster is nodes that share a config, and a client, on one switch.
type Cluster struct {
	Lab    *lab.Lab
	Switch *lab.Switch
	Client *lab.Host
	Nodes  []*Node
	// Gateway is the default router of the nodes, at 10.0.0.254 and fd00::254. It drops what it has
	// no route for, as silently as the Internet would. A bare cluster has none.
	Gateway *lab.Host

	binary, config string
	profile        lab.Profile
}

// New makes a cluster with a client, at 10.0.0.100 and fd00::100, a gateway, and no nodes yet.
// The client, which stands for a worker, and the nodes are of the profile [lab.KubernetesNode].
func New(l *lab.Lab, binary, config string) (*Cluster, error) {
	c, err := newCluster(l, binary, config, lab.KubernetesNode)
	if err != nil {
		return nil, err
	}
	c.Gateway, err = addGateway(l, c.Switch)
	return c, err
}

// NewBare is New with bare hosts, and no gateway.
func NewBare(l *lab.Lab, binary, config string) (*Cluster, error) {
	return newCluster(l, binary, config, lab.BareHost)
}

func newCluster(l *lab.Lab, binary, config string, profile lab.Profile) (*Cluster, error) {
	lan, err := l.AddSwitch()
	if err != nil {
		return nil, err
	}
	nic := lan.NIC("10.0.0.100/24", "fd00::100/64")
	client, err := l.AddHost(lab.HostConfig{Name: "client", NICs: []lab.NICConfig{nic}, Profile: profile})
	return &Cluster{Lab: l, Switch: lan, Client: client, binary: binary, config: config, profile: profile}, err
}

// NextHost describes the host that AddMaster would add: cp1 at 10.0.0.11 and fd00::11, and so on.
func (c *Cluster) NextHost() lab.HostConfig {
	number := len(c.Nodes) + 1
	nic := c.Switch.NIC(fmt.Sprintf("10.0.0.%d/24", 10+number), fmt.Sprintf("fd00::%d/64", 10+number))
	return lab.HostConfig{Name: fmt.Sprintf("cp%d", number), NICs: []lab.NICConfig{nic}}
}

// AddNode adds a host with the config and the key, on which nothing runs yet. Its firewall
// admits the agents' ports and those of the config. Without a profile it gets the cluster's, and
// if its Gateways are nil, the cluster's gateway in each family in which they share a subnet.
func (c *Cluster) AddNode(host lab.HostConfig) (*Node, error) {
	host.Profile = cmp.Or(host.Profile, c.profile)
	if host.Gateways == nil && c.Gateway != nil {
		host.Gateways = c.gatewaysFor(host)
	}
	added, err := c.Lab.AddHost(host)
	if err != nil {
		return nil, err
	}
	node := &Node{Host: added, Binary: c.binary}
	c.Nodes = append(c.Nodes, node)
	return node, errors.Join(node.openAgentPorts(), node.Configure(c.config), node.WriteFile(config.DefaultKeyFile, []byte(Key), 0o600))
}

// AddMaster adds the next host, and starts its backend and its agent.
func (c *Cluster) AddMaster() (*Node, error) {
	node, err := c.AddNode(c.NextHost())
	if err != nil {
		return nil, err
	}
	return node, node.Start()
}

// Start adds masters and waits for them to settle.
func (c *Cluster) Start(ctx context.Context, masters int) error {
	for range masters {
		if _, err := c.AddMaster(); err != nil {
			return err
		}
	}
	return Await(ctx, func() error { return Settled(ctx, c.Nodes...) })
}

// Except returns the other nodes.
func (c *Cluster) Except(nodes ...*Node) []*Node {
	return slices.DeleteFunc(slices.Clone(c.Nodes), func(n *Node) bool { return slices.Contains(nodes, n) })
}

// Await polls until the condition holds, or returns its last error once ctx ends.
func Await(ctx context.Context, condition func() error) error {
	for {
		err := condition()
		if err == nil {
			return nil
		}
		select {
		case <-ctx.Done():
			return err
		case <-time.After(50 * time.Millisecond):
		}
	}
}

// Settled returns nil if each node sees all of them as Ready for every service, and all agree on each VIP's holder.
func Settled(ctx context.Context, nodes ...*Node) error { return SettledOn(ctx, 0, nodes...) }

// SettledOn is Settled for the services on one port, unless that is 0.
func SettledOn(ctx context.Context, port uint16, nodes ...*Node) error {
	statuses := make([]admin.Status, len(nodes))
	for i, node := range nodes {
		var err error
		if statuses[i], err = node.Status(ctx); err != nil {
			return err
		}
		if !statuses[i].Agent {
			return fmt.Errorf("%s has no agent", node.Name())
		}
	}
	for i, status := range statuses {
		for v, vip := range status.VIPs {
			if err := allReady(vip, port, statuses); err != nil {
				return fmt.Errorf("%s on %s: %w", vip.Address, nodes[i].Name(), err)
			}
			held := slices.ContainsFunc(statuses, func(s admin.Status) bool { return s.Self == vip.Holder })
			if first := statuses[0].VIPs; vip.Announce && (!held || v >= len(first) || vip.Holder != first[v].Holder) {
				return fmt.Errorf("%s takes %v for the holder of %s, and not all agree", nodes[i].Name(), vip.Holder, vip.Address)
			}
		}
	}
	return nil
}

func allReady(vip admin.VIP, port uint16, members []admin.Status) error {
	if vip.Passive != "" {
		return fmt.Errorf("passive: %s", vip.Passive)
	}
	for _, service := range vip.Services {
		if port != 0 && service.Port != port {
			continue
		}
		for _, member := range members {
			ready := func(b plan.BackendView) bool { return b.Member == member.Self && b.State == table.StateReady }
			if !slices.ContainsFunc(service.Backends, ready) {
				return fmt.Errorf("%s is not Ready for %s: %+v", member.Self, service.Name, service.Backends)
			}
		}
	}
	return nil
}

// Holder returns the one node among them that says it holds the VIP.
func Holder(ctx context.Context, vip netip.Addr, nodes ...*Node) (*Node, error) {
	var holders []*Node
	for _, node := range nodes {
		status, err := node.Status(ctx)
		if err != nil {
			return nil, err
		}
		if slices.ContainsFunc(status.VIPs, func(v admin.VIP) bool { return v.Address == vip && v.Holder.IsValid() && v.Holder == status.Self }) {
			holders = append(holders, node)
		}
	}
	if len(holders) != 1 {
		return nil, fmt.Errorf("%d nodes hold %s", len(holders), vip)
	}
	return holders[0], nil
}
