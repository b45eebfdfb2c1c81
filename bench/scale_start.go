package main

import (
	"context"
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"runtime"
	"time"

	"github.com/xdplb/xdplb/bench/report"
	"github.com/xdplb/xdplb/control/admin"
	"github.com/xdplb/xdplb/lab"
	"github.com/xdplb/xdplb/lab/fleet"
	"github.com/xdplb/xdplb/loader/table"
)

const (
	startedTogether = 12
	startRounds     = 3

	idleMachine report.Contender = "idle machine"
	busyMachine report.Contender = "two busy loops a core"

	allReady report.Measure = "until each sees all as Ready, s"
	startCPU report.Measure = "each agent's CPU time until then, s"
)

func (s *session) measureStarts(ctx context.Context) error {
	s.progress("%d agents at once", startedTogether)
	return s.repeat(ctx, startRounds, func(int) error {
		if err := withClosers(func(c *closers) error { return s.measureStart(ctx, c, idleMachine, 0) }); err != nil {
			return err
		}
		return withClosers(func(c *closers) error { return s.measureStart(ctx, c, busyMachine, 2*runtime.NumCPU()) })
	})
}

func (s *session) measureStart(ctx context.Context, c *closers, machine report.Contender, busyLoops int) error {
	cluster, err := size{members: startedTogether, services: 1}.provide(c, s.binary)
	if err != nil {
		return err
	}
	for range busyLoops {
		if _, err := cluster.Client.Start(lab.Cmd("sh", "-c", "while :; do :; done")); err != nil {
			return err
		}
	}

	start := time.Now()
	if err := startAgents(cluster); err != nil {
		return err
	}
	for _, node := range cluster.Nodes {
		if err := await(ctx, func() error { return seesAllReady(ctx, node) }); err != nil {
			return fmt.Errorf("%s: %w", node.Name(), err)
		}
	}
	s.Record(allReady, machine, time.Since(start).Seconds())
	for _, agent := range agentGauges(machine, cluster.Nodes) {
		used, err := agent.CPUTime()
		if err != nil {
			return err
		}
		s.Record(startCPU, machine, used.Seconds())
	}
	return nil
}

// seesAllReady speaks to the admin socket itself, since `xdplb status` would take CPU time from the agents.
func seesAllReady(ctx context.Context, node *fleet.Node) error {
	dial := func(context.Context, string, string) (net.Conn, error) { return dialAdmin(node) }
	client := http.Client{Transport: &http.Transport{DialContext: dial, DisableKeepAlives: true}}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://xdplb/status", nil)
	if err != nil {
		return err
	}
	response, err := client.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	var status admin.Status
	if err := json.NewDecoder(response.Body).Decode(&status); err != nil {
		return err
	}

	ready := 0
	for _, vip := range status.VIPs {
		for _, service := range vip.Services {
			for _, backend := range service.Backends {
				if backend.State == table.StateReady {
					ready++
				}
			}
		}
	}
	if ready < startedTogether {
		return fmt.Errorf("%d backends are Ready", ready)
	}
	return nil
}

func dialAdmin(node *fleet.Node) (conn net.Conn, err error) {
	err = node.Do(func() (err error) { conn, err = net.Dial("unix", admin.SocketPath); return err })
	return conn, err
}
