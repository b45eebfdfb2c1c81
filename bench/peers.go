package main

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/lab"
	"github.com/xdplb/xdplb/lab/fleet"
	"github.com/xdplb/xdplb/lab/workload"
)

// installNAT makes a host send all TCP for a VIP to a backend, from its own address.
func installNAT(ctx context.Context, host *lab.Host, vip, backend netip.Addr) error {
	rules := fmt.Sprintf(`table ip balance {
	chain inward {
		type nat hook prerouting priority dstnat
		ip daddr %s ip protocol tcp dnat to %s
	}
	chain onward {
		type nat hook postrouting priority srcnat
		ct status dnat masquerade
	}
}
`, vip, backend)
	_, err := runTool(ctx, host, lab.Command{Path: nftTool.program, Args: []string{"-f", "-"}, Stdin: strings.NewReader(rules)})
	return errors.Join(err,
		host.SetSysctl("net.ipv4.ip_forward", "1"),
		host.SetSysctl("net.ipv4.conf.all.send_redirects", "0"),
		host.SetSysctl("net.ipv4.conf.eth0.send_redirects", "0"))
}

func startHAProxy(host *lab.Host, settings string) (*lab.Process, error) {
	const path = "/run/haproxy.cfg"
	if err := host.WriteFile(path, []byte(settings), 0o644); err != nil {
		return nil, err
	}
	return host.Start(lab.Cmd(haproxyTool.program, "-db", "-f", path))
}

// A pairTuning is the timers of keepalived and HAProxy, run together on every master.
type pairTuning struct {
	vrrp       string
	priorities [3]int // A higher one shortens a backup's wait.
	haproxy    string
}

var (
	// guideTuning has the timers of docs/ha-considerations.md in github.com/kubernetes/kubeadm.
	guideTuning = pairTuning{"advert_int 1", [3]int{101, 100, 99}, "option redispatch\nretries 1\ntimeout connect 5s"}
	// fastestTuning has VRRP's shortest interval, and tries another backend before a client could notice.
	// Backups with close priorities would claim together, and could leave the client with the loser's MAC.
	fastestTuning = pairTuning{"version 3\nadvert_int 0.01", [3]int{254, 253, 1}, "option redispatch 1\nretries 3\ntimeout connect 50ms"}
)

// pairAPI is where HAProxy listens, since the backend beside it has the usual port.
var pairAPI = netip.AddrPortFrom(fleet.VIP, 8443)

// A pairNode is a master with keepalived and HAProxy.
type pairNode struct {
	*lab.Host
	keepalived, haproxy *lab.Process
}

// startPairs returns a client and three masters, once the first holds the VIP and all are served through it.
func startPairs(ctx context.Context, c *closers, tuning pairTuning) (client *lab.Host, nodes []pairNode, err error) {
	cluster, err := newCluster(c, "", fleet.Config(config.AttachNative))
	if err != nil {
		return nil, nil, err
	}
	var servers strings.Builder
	for range 3 {
		host := cluster.NextHost()
		host.Profile = lab.NodeWithoutFirewall // The lab's has no rule for VRRP.
		node, err := cluster.AddNode(host)
		if err == nil {
			_, err = workload.StartBackend(node.Host, workload.BackendConfig{})
		}
		if err != nil {
			return nil, nil, err
		}
		nodes = append(nodes, pairNode{Host: node.Host})
		fmt.Fprintf(&servers, "server %s %s:%d check check-ssl verify none\n", node.Name(), node.Addr(), workload.DefaultPort)
	}
	for i := range nodes {
		if err := nodes[i].start(tuning, i, servers.String()); err != nil {
			return nil, nil, err
		}
	}

	served := map[string]bool{}
	err = await(ctx, func() error {
		if attempt := workload.Request(cluster.Client, workload.RequestConfig{Target: pairAPI}); attempt.Clean() {
			served[attempt.Backend] = true
		}
		if len(served) < len(nodes) {
			return fmt.Errorf("only %d backends serve:\n%s%s", len(served), nodes[0].keepalived.Output(), nodes[0].haproxy.Output())
		}
		return firstHolds(nodes)
	})
	return cluster.Client, nodes, err
}

func (n *pairNode) start(tuning pairTuning, rank int, servers string) (err error) {
	n.haproxy, err = startHAProxy(n.Host, fmt.Sprintf(`defaults
mode tcp
timeout client 20s
timeout server 20s
timeout check 10s
%s
listen api
bind :%d
balance roundrobin
option httpchk GET /readyz
%s`, tuning.haproxy, pairAPI.Port(), servers))
	if err != nil {
		return err
	}

	const path = "/run/keepalived.conf"
	settings := fmt.Sprintf("vrrp_instance api {\ninterface eth0\nvirtual_router_id 51\npriority %d\n%s\nvirtual_ipaddress {\n%s\n}\n}\n",
		tuning.priorities[rank], tuning.vrrp, fleet.VIP)
	if err := n.WriteFile(path, []byte(settings), 0o644); err != nil {
		return err
	}
	n.keepalived, err = n.Start(lab.Cmd(keepalivedTool.program, "--dont-fork", "--log-console", "--no-syslog", "--vrrp", "--use-file", path))
	return err
}

// firstHolds returns nil if the first node, and no other, has the VIP as an address.
func firstHolds(nodes []pairNode) error {
	for i, node := range nodes {
		var addresses []netlink.Addr
		if err := node.Do(func() (err error) { addresses, err = netlink.AddrList(nil, netlink.FAMILY_V4); return err }); err != nil {
			return err
		}
		holds := slices.ContainsFunc(addresses, func(a netlink.Addr) bool { return a.IP.Equal(fleet.VIP.AsSlice()) })
		if holds != (i == 0) {
			return fmt.Errorf("keepalived has not settled: %s has %v", node.Name(), addresses)
		}
	}
	return nil
}

func newCluster(c *closers, binary, settings string) (*fleet.Cluster, error) {
	network, err := c.newLab()
	if err != nil {
		return nil, err
	}
	return fleet.New(network, binary, settings)
}

// startMasters provides three settled masters in native XDP.
func startMasters(ctx context.Context, c *closers, binary, extraSettings string) (*fleet.Cluster, error) {
	cluster, err := newCluster(c, binary, extraSettings+fleet.Config(config.AttachNative))
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, startLimit)
	defer cancel()
	if err := cluster.Start(ctx, 3); err != nil {
		return nil, fmt.Errorf("%w\n%s", err, cluster.Logs())
	}
	return cluster, nil
}

func await(ctx context.Context, condition func() error) error {
	ctx, cancel := context.WithTimeout(ctx, startLimit)
	defer cancel()
	return fleet.Await(ctx, condition)
}
