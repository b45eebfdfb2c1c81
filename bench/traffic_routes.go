package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"strconv"
	"sync/atomic"

	"github.com/vishvananda/netlink"

	"github.com/xdplb/xdplb/bench/report"
	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/lab"
	"github.com/xdplb/xdplb/lab/fleet"
)

const (
	bulkPort uint16 = 5201
	httpPort uint16 = 8080
	echoPort uint16 = 7000
)

// A route is a client, a backend, and between them a balancer on a third host, in a lab of their own.
type route struct {
	name                      report.Contender
	client, balancer, backend *lab.Host
	target                    netip.Addr
	source                    netip.Addr   // as the backend must see it
	misrouted                 atomic.Int64 // connections that it saw from elsewhere
}

// A routeKind installs a balancer, and sets the route's target and source.
type routeKind struct {
	name    report.Contender
	install func(context.Context, *route) error
}

func (s *session) routeKinds() []routeKind {
	kinds := []routeKind{
		{direct, func(_ context.Context, r *route) error {
			r.target, r.source = r.backend.Addr(), r.client.Addr()
			return nil
		}},
		{xdplb, func(ctx context.Context, r *route) error {
			r.source = r.client.Addr()
			return r.installXdplb(ctx, s.binary, "direct")
		}},
		{xdplbTunnel, func(ctx context.Context, r *route) error {
			r.source = r.client.Addr()
			return r.installXdplb(ctx, s.binary, "tunnel")
		}},
		{xdplbNAT, func(ctx context.Context, r *route) error { return r.installXdplb(ctx, s.binary, "nat") }},
	}
	if s.have(nftTool) {
		kinds = append(kinds, routeKind{nftables, func(ctx context.Context, r *route) error {
			r.target = r.balancer.Addr()
			return installNAT(ctx, r.balancer, r.target, r.backend.Addr())
		}})
	}
	if s.have(haproxyTool) {
		kinds = append(kinds, routeKind{haproxy, func(_ context.Context, r *route) error { return r.installHAProxy() }})
	}
	return kinds
}

func (k routeKind) build(ctx context.Context, c *closers, withBulk bool) (*route, error) {
	network, err := c.newLab()
	if err != nil {
		return nil, err
	}
	lan, err := network.AddSwitch()
	if err != nil {
		return nil, err
	}
	add := func(name, address string) (*lab.Host, error) {
		nic := lan.NIC(address)
		nic.DefaultOffloads = true
		host, err := network.AddHost(lab.HostConfig{Name: name, NICs: []lab.NICConfig{nic}, Profile: lab.KubernetesNode})
		if err != nil {
			return nil, err
		}
		return host, errors.Join(
			host.OpenPorts(lab.TCP, bulkPort, httpPort, echoPort, config.GossipPort),
			host.OpenPorts(lab.UDP, config.GossipPort, config.EchoPort))
	}
	client, err1 := add("client", "10.0.0.100/24")
	balancer, err2 := add("balancer", "10.0.0.11/24")
	backend, err3 := add("backend", "10.0.0.12/24")
	if err := errors.Join(err1, err2, err3); err != nil {
		return nil, err
	}

	r := &route{name: k.name, client: client, balancer: balancer, backend: backend, target: fleet.VIP, source: balancer.Addr()}
	if err := k.install(ctx, r); err != nil {
		return nil, err
	}
	if withBulk {
		if _, err := backend.Start(lab.Cmd(iperfTool.program, "--server", "--port", strconv.Itoa(int(bulkPort)))); err != nil {
			return nil, err
		}
	}
	return r, r.serve(c)
}

// installXdplb makes the balancer the holder. It has no backend, so every client's packet is forwarded.
func (r *route) installXdplb(ctx context.Context, binary, forwarding string) error {
	settings := fmt.Sprintf("vips:\n  - address: %s\n    forwarding: %s\n    services:\n", fleet.VIP, forwarding)
	for _, port := range []uint16{bulkPort, httpPort, echoPort} {
		settings += fmt.Sprintf("      - {port: %d, check: {type: none}}\n", port)
	}
	nodes := []*fleet.Node{{Host: r.balancer, Binary: binary}, {Host: r.backend, Binary: binary, Flags: []string{"--priority", "0"}}}
	for _, node := range nodes {
		if err := errors.Join(node.Configure(settings), node.WriteFile(config.DefaultKeyFile, []byte(fleet.Key), 0o600), node.StartAgent()); err != nil {
			return err
		}
	}
	return await(ctx, func() error {
		if _, err := fleet.Holder(ctx, fleet.VIP, nodes...); err != nil {
			return fmt.Errorf("%w\n%s", err, nodes[0].Log())
		}
		return nil
	})
}

func (r *route) installHAProxy() error {
	r.target = r.balancer.Addr()
	settings := "defaults\nmode tcp\ntimeout connect 5s\ntimeout client 1h\ntimeout server 1h\n"
	for _, port := range []uint16{bulkPort, httpPort, echoPort} {
		settings += fmt.Sprintf("listen port%d\nbind :%[1]d\nserver backend %s:%[1]d\n", port, r.backend.Addr())
	}
	_, err := startHAProxy(r.balancer, settings)
	return err
}

// serve answers HTTP requests and echoes on the backend, from this process.
func (r *route) serve(c *closers) error {
	web, err := r.listen(httpPort)
	if err != nil {
		return err
	}
	server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, "ok\n") })}
	c.add(server.Close)
	go func() { _ = server.Serve(web) }() // If it stops early, its clients fail.

	echo, err := r.listen(echoPort)
	if err != nil {
		return err
	}
	c.add(echo.Close)
	go func() {
		for conn, err := echo.Accept(); err == nil; conn, err = echo.Accept() {
			go echoBytes(conn)
		}
	}()
	return nil
}

func echoBytes(conn net.Conn) {
	defer conn.Close()
	var err error
	for one := make([]byte, 1); err == nil; {
		if _, err = conn.Read(one); err == nil {
			_, err = conn.Write(one)
		}
	}
}

func (r *route) listen(port uint16) (net.Listener, error) {
	listener, err := r.backend.Listen(netip.AddrPortFrom(netip.Addr{}, port))
	return checkedListener{listener, r}, err
}

// A checkedListener counts the connections that do not come from its route's source.
type checkedListener struct {
	net.Listener
	route *route
}

func (l checkedListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err == nil && conn.RemoteAddr().(*net.TCPAddr).AddrPort().Addr().Unmap() != l.route.source {
		l.route.misrouted.Add(1)
	}
	return conn, err
}

// verified runs a load, which returns how many packets its client must have sent at the least, and
// makes sure that they went through the balancer and arrived from the right address.
func (r *route) verified(load func() (packets uint64, err error)) error {
	before, beforeErr := r.balancerSent()
	misrouted := r.misrouted.Load()
	packets, err := load()
	after, afterErr := r.balancerSent()
	switch err := errors.Join(beforeErr, err, afterErr); {
	case err != nil:
		return fmt.Errorf("%s: %w", r.name, err)
	case r.misrouted.Load() != misrouted:
		return fmt.Errorf("%s: the backend saw connections that were not from %s", r.name, r.source)
	case r.name != direct && after-before < packets:
		return fmt.Errorf("%s: the balancer sent %d packets, and the load needs %d", r.name, after-before, packets)
	}
	return nil
}

func (r *route) balancerSent() (packets uint64, err error) {
	err = r.balancer.Do(func() error {
		nic, err := netlink.LinkByName(r.balancer.NIC(0).Name())
		if err == nil {
			packets = nic.Attrs().Statistics.TxPackets
		}
		return err
	})
	return packets, err
}
