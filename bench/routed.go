package main

import (
	"context"
	"fmt"
	"time"

	"github.com/xdplb/xdplb/bench/report"
	"github.com/xdplb/xdplb/bench/usage"
	"github.com/xdplb/xdplb/lab"
	"github.com/xdplb/xdplb/lab/fleet"
)

const (
	frrBFD   report.Contender = "FRR, BFD"
	birdBFD  report.Contender = "BIRD, BFD"
	frrAlone report.Contender = "FRR, no BFD"

	bfdInterval = 50 * time.Millisecond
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
		return failoverScene{cluster.Client, fleet.RoutedAPI, func() (*lab.Host, error) { return cluster.Nodes[0].Host, nil }}, nil
	}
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
