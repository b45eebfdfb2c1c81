package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/vishvananda/netlink"

	"github.com/xdplb/xdplb/bench/report"
	"github.com/xdplb/xdplb/internal/usage"
	"github.com/xdplb/xdplb/lab"
	"github.com/xdplb/xdplb/lab/fleet"
)

const (
	frrBFD   report.Contender = "FRR, BFD"
	birdBFD  report.Contender = "BIRD, BFD"
	frrAlone report.Contender = "FRR, no BFD"

	bfdInterval = 50 * time.Millisecond

	routerNotices report.Measure = "until the router drops the route, ms"
	beyondRouter  report.Measure = "from then to the last failed connection, ms"
)

// runRouted cuts the power of one of three masters that announce by BGP, and then watches three idle ones.
func runRouted(ctx context.Context, s *session) error {
	if !s.have(frrTool, birdTool) {
		return nil
	}
	err := s.cutInTurn(ctx, []failoverSetup{
		{frrBFD, 1, 4 * time.Second, routedScene(s.binary, fleet.FRR, bfdInterval)},
		{birdBFD, 1, 4 * time.Second, routedScene(s.binary, fleet.BIRD, bfdInterval)},
		{frrAlone, 2, 6 * time.Second, routedScene(s.binary, fleet.FRR, 0)},
	})
	if err != nil {
		return err
	}
	return withClosers(func(c *closers) error {
		cluster, err := startRouted(ctx, c, s.binary, fleet.FRR, bfdInterval)
		if err != nil {
			return err
		}
		if err := fleet.Sleep(ctx, s.window(idleWarmUp)); err != nil {
			return err
		}
		return usage.Watch(ctx, s.Part, agentGauges(frrBFD, cluster.Nodes), s.window(idleWindow), idleRSS, idleCPU)
	})
}

func routedScene(binary string, suite fleet.Suite, bfd time.Duration) func(context.Context, *closers) (failoverScene, error) {
	return func(ctx context.Context, c *closers) (failoverScene, error) {
		cluster, err := startRouted(ctx, c, binary, suite, bfd)
		if err != nil {
			return failoverScene{}, err
		}
		scene := failoverScene{client: cluster.Client, target: fleet.RoutedAPI, holder: func() (*lab.Host, error) { return cluster.Nodes[0].Host, nil }}
		if bfd > 0 {
			scene.reroutings, err = watchRoute(c, cluster.Gateway)
		}
		return scene, err
	}
}

// watchRoute returns the times at which a router's kernel is given another route to the VIP.
func watchRoute(c *closers, router *lab.Host) (<-chan time.Time, error) {
	const room = 100 // A cut causes a few.
	updates, times, done := make(chan netlink.RouteUpdate), make(chan time.Time, room), make(chan struct{})
	if err := router.Do(func() error { return netlink.RouteSubscribe(updates, done) }); err != nil {
		return nil, err
	}
	c.add(func() error { close(done); return nil })
	go func() {
		for update := range updates {
			if update.Dst != nil && update.Dst.IP.Equal(fleet.RoutedVIP.AsSlice()) && len(times) < room {
				times <- time.Now()
			}
		}
	}()
	return times, nil
}

// firstAfter returns how long after the cut the route first changed.
func firstAfter(cut time.Time, reroutings <-chan time.Time) (time.Duration, error) {
	for len(reroutings) > 0 {
		if at := <-reroutings; at.After(cut) {
			return at.Sub(cut), nil
		}
	}
	return 0, errors.New("the router has kept the dead master's route")
}

func startRouted(ctx context.Context, c *closers, binary string, suite fleet.Suite, bfd time.Duration) (*fleet.Cluster, error) {
	network, err := c.newLab()
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, startLimit)
	defer cancel()
	cluster, err := fleet.StartRouted(ctx, network, binary, suite, bfd)
	if err != nil {
		return nil, fmt.Errorf("under %s: %w", suite, err)
	}
	return cluster, nil
}
