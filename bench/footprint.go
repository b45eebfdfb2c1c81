package main

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/xdplb/xdplb/bench/report"
	"github.com/xdplb/xdplb/internal/usage"
	"github.com/xdplb/xdplb/lab/fleet"
)

const (
	idleWarmUp = 8 * time.Second
	idleWindow = 20 * time.Second

	idleRSS report.Measure = "RSS, MiB"
	idleCPU report.Measure = "idle CPU, % of a core"
	// The holder's agent does more than a standby's, so the median of three flatters.
	meanIdleCPU report.Measure = "idle CPU, mean of the 3"
	mostIdleCPU report.Measure = "idle CPU, busiest of the 3"
)

// runFootprint watches three idle masters of each kind, over the same seconds.
func runFootprint(ctx context.Context, s *session) error {
	return withClosers(func(c *closers) error {
		cluster, err := startMasters(ctx, c, s.binary, "")
		if err != nil {
			return err
		}
		gauges := agentGauges(xdplb, cluster.Nodes)
		if s.have(keepalivedTool, haproxyTool) {
			_, nodes, err := startPairs(ctx, c, guideTuning)
			if err != nil {
				return err
			}
			for _, node := range nodes {
				gauges = append(gauges, usage.Gauge{Name: pairGuide, PIDs: append(withChildren(node.keepalived.PID()), node.haproxy.PID())})
			}
		}
		s.progress("watching idle masters for %v", s.window(idleWarmUp)+s.window(idleWindow))
		if err := fleet.Sleep(ctx, s.window(idleWarmUp)); err != nil {
			return err
		}
		if err := usage.Watch(ctx, s.Part, gauges, s.window(idleWindow), idleRSS, idleCPU); err != nil {
			return err
		}
		for _, name := range footprintTable.Contenders {
			var sum float64
			shares := s.Samples(idleCPU, name)
			for _, share := range shares {
				sum += share
			}
			if len(shares) > 0 {
				s.Record(meanIdleCPU, name, sum/float64(len(shares)))
				s.Record(mostIdleCPU, name, slices.Max(shares))
			}
		}
		return fleet.Settled(ctx, cluster.Nodes...)
	})
}

func agentGauges(name report.Contender, nodes []*fleet.Node) (gauges []usage.Gauge) {
	for _, node := range nodes {
		gauges = append(gauges, usage.Gauge{Name: name, PIDs: []int{node.Agent.PID()}})
	}
	return gauges
}

func withChildren(parent int) []int {
	pids := []int{parent}
	paths, _ := filepath.Glob("/proc/[0-9]*/status") // The pattern is well formed.
	for _, path := range paths {
		status, _ := os.ReadFile(path) // One that has ended since is nobody's child.
		if pid, err := strconv.Atoi(filepath.Base(filepath.Dir(path))); err == nil && strings.Contains(string(status), fmt.Sprintf("\nPPid:\t%d\n", parent)) {
			pids = append(pids, pid)
		}
	}
	return pids
}
