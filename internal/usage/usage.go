// Package usage measures the memory and CPU time of running processes.
package usage

import (
	"context"
	"fmt"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xdplb/xdplb/bench/report"
	"github.com/xdplb/xdplb/lab/fleet"
)

// A Gauge is the processes that one contender has on one node.
type Gauge struct {
	Name report.Contender
	PIDs []int
}

// Watch records each gauge's highest RSS of one look a second, and its mean CPU.
func Watch(ctx context.Context, part *report.Part, gauges []Gauge, window time.Duration, rss, cpu report.Measure) error {
	first, last, peak := make([]reading, len(gauges)), make([]reading, len(gauges)), make([]int, len(gauges))
	for i := range int(window/time.Second) + 1 {
		if err := fleet.Sleep(ctx, time.Duration(min(i, 1))*time.Second); err != nil {
			return err
		}
		for g, gauge := range gauges {
			now, err := gauge.read()
			if err != nil {
				return fmt.Errorf("a process of %s has ended: %w", gauge.Name, err)
			}
			if i == 0 {
				first[g] = now
			}
			last[g], peak[g] = now, max(peak[g], now.rssBytes)
		}
	}
	for g, gauge := range gauges {
		part.Record(rss, gauge.Name, float64(peak[g])/(1<<20))
		part.Record(cpu, gauge.Name, 100*(last[g].cpu-first[g].cpu).Seconds()/last[g].at.Sub(first[g].at).Seconds())
	}
	return nil
}

type reading struct {
	at       time.Time
	rssBytes int
	cpu      time.Duration
}

// CPUTime returns what the gauge's processes have used since they started.
func (g Gauge) CPUTime() (time.Duration, error) {
	now, err := g.read()
	return now.cpu, err
}

// read uses the processes' CPU clocks, since /proc/PID/stat counts in steps of 10 ms.
func (g Gauge) read() (reading, error) {
	const schedulerClock = 2 // CPUCLOCK_SCHED, as clock_getcpuclockid(3) encodes it
	total := reading{at: time.Now()}
	for _, pid := range g.PIDs {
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
