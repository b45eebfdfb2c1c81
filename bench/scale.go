package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xdplb/xdplb/bench/report"
	"github.com/xdplb/xdplb/internal/usage"
	"github.com/xdplb/xdplb/lab/fleet"
	"github.com/xdplb/xdplb/loader"
	"github.com/xdplb/xdplb/loader/stopwatch"
)

const (
	scaleWarmUp  = time.Second
	scaleChanges = 21
	// An agent with very many sockets counts them only every few seconds, and the window must span several counts.
	scaleWindow = 25 * time.Second

	scaleRSS   report.Measure = "agent's RSS, MiB"
	scaleCPU   report.Measure = "agent's CPU, % of a core"
	ownTables  report.Measure = "drain to its own new tables, ms"
	peerTables report.Measure = "drain to a peer's new tables, ms"
	newRows    report.Measure = "commit with new rows, ms"
)

// A size is a cluster of real agents.
type size struct {
	name                           report.Contender
	members, services, connections int
}

var (
	usualSize   = size{"3 members, 1 service", 3, 1, 0}
	memberSizes = []size{usualSize, {"16 members", 16, 1, 0}, {"32 members", 32, 1, 0}}
	// The other series have 3 members.
	serviceSizes    = []size{usualSize, {"16 services", 3, 16, 0}, {"64 services", 3, 64, 0}}
	connectionSizes = []size{usualSize, {"25,000 connections", 3, 1, 25_000}, {"100,000 connections", 3, 1, 100_000}}
)

func runScale(ctx context.Context, s *session) error {
	sizes := []size{usualSize}
	for _, series := range [][]size{serviceSizes, connectionSizes, memberSizes} {
		sizes = append(sizes, series[1:]...)
	}
	for _, z := range sizes {
		s.progress("%s", z.name)
		err := withClosers(func(c *closers) error { return z.measureAgents(ctx, c, s) })
		if err == nil {
			err = withClosers(func(c *closers) error { return z.measureRows(ctx, c, s) })
		}
		if err != nil {
			return fmt.Errorf("%s: %w", z.name, err)
		}
	}
	return s.measureStarts(ctx)
}

func (z size) measureAgents(ctx context.Context, c *closers, s *session) error {
	cluster, err := z.start(ctx, c, s.binary)
	if err != nil {
		return err
	}
	if err := z.connect(ctx, cluster); err != nil {
		return err
	}
	c.add(startTrickle(ctx, cluster.Client))
	if err := fleet.Sleep(ctx, s.window(scaleWarmUp)); err != nil {
		return err
	}
	if err := usage.Watch(ctx, s.Part, agentGauges(z.name, cluster.Nodes), s.window(scaleWindow), scaleRSS, scaleCPU); err != nil {
		return err
	}
	if err := await(ctx, func() error { return z.counted(ctx, cluster) }); err != nil {
		return err
	}
	return z.measureDrains(ctx, c, s, cluster)
}

// measureDrains drains and undrains a member that is not the holder, and watches its tables and the holder's.
func (z size) measureDrains(ctx context.Context, c *closers, s *session, cluster *fleet.Cluster) error {
	var holder *fleet.Node
	if err := await(ctx, func() (err error) { holder, err = fleet.Holder(ctx, fleet.VIP, cluster.Nodes...); return err }); err != nil {
		return err
	}
	member := cluster.Except(holder)[0]
	var watches [2]*stopwatch.TableWatch
	for i, node := range []*fleet.Node{member, holder} {
		if err := node.Do(func() (err error) { watches[i], err = stopwatch.WatchTables(loader.DefaultPins); return err }); err != nil {
			return err
		}
		c.add(watches[i].Close)
	}

	for change := range s.rounds(scaleChanges) {
		delays, err := timeRequest(member, [2]string{"/drain", "/undrain"}[change%2], watches)
		if err := errors.Join(err, fleet.Sleep(ctx, 70*time.Millisecond)); err != nil {
			return err
		}
		s.Record(ownTables, z.name, milliseconds(delays[0]))
		s.Record(peerTables, z.name, milliseconds(delays[1]))
	}
	return nil
}

// timeRequest returns how long after a request to an agent each dataplane switched tables. It speaks
// to the admin socket itself, since starting `xdplb drain` takes longer than what is timed.
func timeRequest(node *fleet.Node, path string, watches [2]*stopwatch.TableWatch) (delays [2]time.Duration, err error) {
	conn, err := dialAdmin(node)
	if err != nil {
		return delays, err
	}
	defer conn.Close()
	var before [2]uint32
	for i, watch := range watches {
		if before[i], err = watch.Active(); err != nil {
			return delays, err
		}
	}

	start := time.Now()
	_, err = fmt.Fprintf(conn, "POST %s HTTP/1.0\r\n\r\n", path)
	for err == nil && min(delays[0], delays[1]) == 0 {
		if time.Since(start) > 5*time.Second {
			return delays, fmt.Errorf("%s changed no tables", path)
		}
		_ = unix.Nanosleep(&unix.Timespec{Nsec: 50_000}, nil) // Go's timers are too coarse, and waking early is harmless.
		for i, watch := range watches {
			active, lookErr := watch.Active()
			if err = errors.Join(err, lookErr); active != before[i] && delays[i] == 0 {
				delays[i] = time.Since(start)
			}
		}
	}
	return delays, err
}

// measureRows times the dearest change, a backend's joining or leaving every service's rows, without an agent.
func (z size) measureRows(ctx context.Context, c *closers, s *session) error {
	view := forwardView{vip: forwardVIP4, services: uint16(z.services), backends: byte(z.members)}
	dataplane, err := c.newDataplane(view.table(forwardLink))
	if err != nil {
		return err
	}
	for change := range s.rounds(scaleChanges) {
		view.backends = byte(z.members - 1 + change%2)
		next := view.table(forwardLink)
		// A commit waits for the readers of the last table but one.
		if err := fleet.Sleep(ctx, 40*time.Millisecond); err != nil {
			return err
		}
		start := time.Now()
		if err := dataplane.Commit(next); err != nil {
			return err
		}
		s.Record(newRows, z.name, milliseconds(time.Since(start)))
	}
	return nil
}
