package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xdplb/xdplb/lab"
	"github.com/xdplb/xdplb/lab/fleet"
)

const (
	// parkedTogether stays well below a process's usual limit on descriptors.
	parkedTogether = 2500
	// connectionsToAClient stays well below a host's number of ephemeral ports.
	connectionsToAClient = 10_000
	backlog              = 1 << 17
)

// start provides settled members.
func (z size) start(ctx context.Context, c *closers, binary string) (*fleet.Cluster, error) {
	cluster, err := z.provide(c, binary)
	if err == nil {
		err = startAgents(cluster)
	}
	if err != nil {
		return nil, err
	}
	return cluster, await(ctx, func() error { return fleet.Settled(ctx, cluster.Nodes...) })
}

func startAgents(cluster *fleet.Cluster) (err error) {
	for _, node := range cluster.Nodes {
		err = errors.Join(err, node.StartAgent())
	}
	return err
}

// provide makes members with TCP checks, and starts no agent. Their backends are listeners that never accept: a
// connection waits in the kernel, established, and costs no descriptor.
func (z size) provide(c *closers, binary string) (*fleet.Cluster, error) {
	settings := fmt.Sprintf("attach: native\nvips:\n  - address: %s\n    services:\n", fleet.VIP)
	first := int(fleet.API.Port())
	for i := range z.services {
		settings += fmt.Sprintf("      - {port: %d, check: {type: tcp}}\n", first+i)
	}
	cluster, err := newCluster(c, binary, settings)
	if err != nil {
		return nil, err
	}
	for range z.members {
		node, err := cluster.AddNode(cluster.NextHost())
		if err != nil {
			return nil, err
		}
		err = errors.Join(
			node.SetSysctl("net.core.somaxconn", fmt.Sprint(backlog)),
			park(node.Host, z.services, func(fd, i int) error {
				return errors.Join(unix.Bind(fd, &unix.SockaddrInet4{Port: first + i}), unix.Listen(fd, backlog))
			}))
		if err != nil {
			return nil, err
		}
	}
	return cluster, nil
}

// connect opens the size's connections through the VIP, from as many clients as that takes.
func (z size) connect(ctx context.Context, cluster *fleet.Cluster) (err error) {
	api := &unix.SockaddrInet4{Addr: fleet.VIP.As4(), Port: int(fleet.API.Port())}
	var client *lab.Host
	for opened := 0; opened < z.connections && err == nil; opened += parkedTogether {
		if number := opened / connectionsToAClient; opened%connectionsToAClient == 0 {
			if client, err = cluster.Switch.AddHost(fmt.Sprintf("client%d", number), fmt.Sprintf("10.0.0.%d/24", 101+number)); err != nil {
				return err
			}
		}
		err = errors.Join(ctx.Err(), park(client, parkedTogether, func(fd, _ int) error {
			err := unix.SetsockoptTimeval(fd, unix.SOL_SOCKET, unix.SO_SNDTIMEO, &unix.Timeval{Sec: 5})
			if err == nil {
				err = unix.Connect(fd, api)
			}
			for errors.Is(err, unix.EINTR) {
				err = unix.Connect(fd, api)
			}
			return err
		}))
	}
	return err
}

// park makes TCP sockets on a host, and leaves them with a process that lasts as long as the host.
func park(host *lab.Host, count int, prepare func(fd, number int) error) error {
	var sockets []*os.File
	defer func() {
		for _, socket := range sockets {
			_ = socket.Close()
		}
	}()
	err := host.Do(func() error {
		for number := range count {
			fd, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
			if err != nil {
				return err
			}
			sockets = append(sockets, os.NewFile(uintptr(fd), "socket"))
			if err := prepare(fd, number); err != nil {
				return err
			}
		}
		return nil
	})
	if err == nil {
		_, err = host.Start(lab.Command{Path: "sleep", Args: []string{"infinity"}, Files: sockets})
	}
	return err
}

// counted returns nil if the agents know of all the connections.
func (z size) counted(ctx context.Context, cluster *fleet.Cluster) error {
	total := 0
	for _, node := range cluster.Nodes {
		status, err := node.Status(ctx)
		if err != nil {
			return err
		}
		total += status.OpenConnections()
	}
	if total < z.connections {
		return fmt.Errorf("the agents count %d connections", total)
	}
	return nil
}

// startTrickle opens and resets 20 connections a second, since agents list their sockets only when
// there are new ones.
func startTrickle(ctx context.Context, client *lab.Host) (stop func() error) {
	ctx, cancel := context.WithCancel(ctx)
	done := make(chan error, 1)
	go func() {
		var err error
		for err == nil && fleet.Sleep(ctx, 50*time.Millisecond) == nil {
			err = knock(client, fleet.API)
		}
		done <- err
	}()
	return func() error {
		cancel()
		return <-done
	}
}

func knock(client *lab.Host, target netip.AddrPort) error {
	conn, err := client.DialWith(context.Background(), net.Dialer{Timeout: 10 * time.Second}, "tcp", target)
	if err != nil {
		return fmt.Errorf("a new connection failed: %w", err)
	}
	return errors.Join(conn.(*net.TCPConn).SetLinger(0), conn.Close())
}
