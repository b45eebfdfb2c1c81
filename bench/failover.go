package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"time"

	"github.com/xdplb/xdplb/bench/report"
	"github.com/xdplb/xdplb/lab"
	"github.com/xdplb/xdplb/lab/fleet"
	"github.com/xdplb/xdplb/lab/workload"
)

const (
	failoverRounds = 10

	outage         report.Measure = "until the last failed connection, ms"
	failedAttempts report.Measure = "new connections that failed"
	bystandersLost report.Measure = "connections to healthy masters lost, %"
	lastReset      report.Measure = "until the dead master's clients are told, ms"
)

// A failoverSetup is a way to keep a VIP on three masters.
type failoverSetup struct {
	name  report.Contender
	every int           // It takes part in one of so many rounds.
	watch time.Duration // after the cut
	start func(context.Context, *closers) (failoverScene, error)
}

// A failoverScene is a cluster that is ready to lose its holder.
type failoverScene struct {
	client *lab.Host
	target netip.AddrPort
	holder func() (*lab.Host, error)
	// reroutings has the times at which a router changed its route to the VIP. It is nil without BFD.
	reroutings <-chan time.Time
}

func runFailover(ctx context.Context, s *session) error {
	setups := []failoverSetup{
		{xdplb, 1, 3 * time.Second, xdplbScene(s.binary, "")},
		{xdplbFast, 1, 3 * time.Second, xdplbScene(s.binary, "probeInterval: 3ms\n")},
	}
	if s.have(keepalivedTool, haproxyTool) {
		setups = append(setups,
			failoverSetup{pairGuide, 2, 16 * time.Second, pairScene(guideTuning)},
			failoverSetup{pairFastest, 1, 2 * time.Second, pairScene(fastestTuning)})
	}
	return s.cutInTurn(ctx, setups)
}

func (s *session) cutInTurn(ctx context.Context, setups []failoverSetup) error {
	return s.repeat(ctx, failoverRounds, func(round int) error {
		for _, setup := range setups {
			if round%setup.every != 0 {
				continue
			}
			if err := withClosers(func(c *closers) error { return setup.measure(ctx, c, s.Part) }); err != nil {
				return fmt.Errorf("%s: %w", setup.name, err)
			}
		}
		return nil
	})
}

func xdplbScene(binary, settings string) func(context.Context, *closers) (failoverScene, error) {
	return func(ctx context.Context, c *closers) (failoverScene, error) {
		cluster, err := startMasters(ctx, c, binary, settings)
		if err != nil {
			return failoverScene{}, err
		}
		return failoverScene{client: cluster.Client, target: fleet.API, holder: func() (*lab.Host, error) {
			holder, err := fleet.Holder(ctx, fleet.VIP, cluster.Nodes...)
			if err != nil {
				return nil, err
			}
			return holder.Host, nil
		}}, nil
	}
}

func pairScene(tuning pairTuning) func(context.Context, *closers) (failoverScene, error) {
	return func(ctx context.Context, c *closers) (failoverScene, error) {
		client, nodes, err := startPairs(ctx, c, tuning)
		return failoverScene{client: client, target: pairAPI, holder: func() (*lab.Host, error) { return nodes[0].Host, firstHolds(nodes) }}, err
	}
}

func (f failoverSetup) measure(ctx context.Context, c *closers, part *report.Part) error {
	scene, err := f.start(ctx, c)
	if err != nil {
		return err
	}
	// The timeout leaves room for the one retransmission that tells a lost SYN from a lost connection.
	load, err := workload.Start(scene.client, workload.Config{
		Target: scene.target, Interval: time.Millisecond, Busy: 45, Idle: 45, PingInterval: 20 * time.Millisecond, Timeout: 1500 * time.Millisecond,
	})
	if err != nil {
		return err
	}
	victim, cutAt, err := scene.cut(ctx)
	if err == nil {
		err = fleet.Sleep(ctx, f.watch)
	}
	seen, stopErr := load.Stop()
	if err := errors.Join(err, stopErr); err != nil {
		return err
	}
	return f.record(part, scene, seen, victim.Name(), cutAt)
}

func (s failoverScene) cut(ctx context.Context) (victim *lab.Host, at time.Time, err error) {
	if err := fleet.Sleep(ctx, 400*time.Millisecond); err != nil {
		return nil, at, err
	}
	if err := await(ctx, func() (err error) { victim, err = s.holder(); return err }); err != nil {
		return nil, at, err
	}
	// The outage depends on where between two probes the cut falls.
	if err := fleet.Sleep(ctx, 100*time.Millisecond+rand.N(100*time.Millisecond)); err != nil {
		return nil, at, err
	}
	at = time.Now()
	return victim, at, victim.PowerOff()
}

func (f failoverSetup) record(part *report.Part, scene failoverScene, seen workload.Report, victim string, cutAt time.Time) error {
	failed, bystanders := seen.Attempts.Since(cutAt).Failed(), seen.Sessions.NotServedBy(victim)
	if len(failed) == 0 || len(bystanders) == 0 {
		return errors.New("the power cut was not the holder's, or it served every connection")
	}
	lasted := failed[len(failed)-1].Start.Sub(cutAt)
	if lasted > f.watch-time.Second {
		return fmt.Errorf("connections still failed %v after the cut: %v", lasted, failed)
	}
	part.Record(outage, f.name, milliseconds(lasted))
	if scene.reroutings != nil {
		noticed, err := firstAfter(cutAt, scene.reroutings)
		if err != nil {
			return err
		}
		part.Record(routerNotices, f.name, milliseconds(noticed))
		part.Record(beyondRouter, f.name, milliseconds(lasted-noticed))
	}
	part.Record(failedAttempts, f.name, float64(len(failed)))
	part.Record(bystandersLost, f.name, 100*float64(len(bystanders.Broken()))/float64(len(bystanders)))

	// There is no such time if some only found out by sending at the end.
	var told time.Duration
	for _, session := range seen.Sessions.ServedBy(victim) {
		if session.OK() || session.FoundAtStop {
			return nil
		}
		told = max(told, session.BrokeAt.Sub(cutAt))
	}
	part.Record(lastReset, f.name, milliseconds(told))
	return nil
}
