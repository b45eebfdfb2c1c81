package main

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xdplb/xdplb/bench/report"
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
				gauges = append(gauges, gauge{pairGuide, append(withChildren(node.keepalived.PID()), node.haproxy.PID())})
			}
		}
		s.progress("watching idle masters for %v", s.window(idleWarmUp)+s.window(idleWindow))
		if err := fleet.Sleep(ctx, s.window(idleWarmUp)); err != nil {
			return err
		}
		shares, err := s.watch(ctx, gauges, s.window(idleWindow), idleRSS, idleCPU)
		for _, name := range slices.Sorted(maps.Keys(shares)) {
			var sum float64
			for _, share := range shares[name] {
				sum += share
			}
			s.Record(meanIdleCPU, name, sum/float64(len(shares[name])))
			s.Record(mostIdleCPU, name, slices.Max(shares[name]))
		}
		return errors.Join(err, fleet.Settled(ctx, cluster.Nodes...))
	})
}

// A gauge is the processes that one contender has on one node.
type gauge struct {
	name report.Contender
	pids []int
}

func agentGauges(name report.Contender, nodes []*fleet.Node) (gauges []gauge) {
	for _, node := range nodes {
		gauges = append(gauges, gauge{name, []int{node.Agent.PID()}})
	}
	return gauges
}

// watch records each gauge's highest RSS of one look a second, and its mean CPU, which it also returns.
func (s *session) watch(ctx context.Context, gauges []gauge, window time.Duration, rss, cpu report.Measure) (map[report.Contender][]float64, error) {
	first, last, peak := make([]usage, len(gauges)), make([]usage, len(gauges)), make([]int, len(gauges))
	for i := range int(window/time.Second) + 1 {
		if err := fleet.Sleep(ctx, time.Duration(min(i, 1))*time.Second); err != nil {
			return nil, err
		}
		for g, gauge := range gauges {
			now, err := gauge.read()
			if err != nil {
				return nil, fmt.Errorf("a process of %s has ended: %w", gauge.name, err)
			}
			if i == 0 {
				first[g] = now
			}
			last[g], peak[g] = now, max(peak[g], now.rssBytes)
		}
	}
	shares := map[report.Contender][]float64{}
	for g, gauge := range gauges {
		share := 100 * (last[g].cpu - first[g].cpu).Seconds() / last[g].at.Sub(first[g].at).Seconds()
		shares[gauge.name] = append(shares[gauge.name], share)
		s.Record(rss, gauge.name, float64(peak[g])/(1<<20))
		s.Record(cpu, gauge.name, share)
	}
	return shares, nil
}

type usage struct {
	at       time.Time
	rssBytes int
	cpu      time.Duration
}

// read uses the processes' CPU clocks, since /proc/PID/stat counts in steps of 10 ms.
func (g gauge) read() (usage, error) {
	const schedulerClock = 2 // CPUCLOCK_SCHED, as clock_getcpuclockid(3) encodes it
	total := usage{at: time.Now()}
	for _, pid := range g.pids {
		var cpu unix.Timespec
		if err := unix.ClockGettime(int32(^pid<<3|schedulerClock), &cpu); err != nil {
			return total, err
		}
		statm, err := os.ReadFile(fmt.Sprintf("/proc/%d/statm", pid))
		var size, resident int
		if err == nil {
			_, err = fmt.Sscan(string(statm), &size, &resident)
		}
		if err != nil {
			return total, err
		}
		total.rssBytes += resident * os.Getpagesize()
		total.cpu += time.Duration(cpu.Nano())
	}
	return total, nil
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
