package main

import (
	"context"
	"math/rand/v2"
	"time"

	"github.com/xdplb/xdplb/internal/balance"
)

// A balancer is the agent, as the commands that close connections see it.
type balancer interface {
	Snapshot(context.Context) (balance.Snapshot, error)
	Give(context.Context, balance.Order) error
}

// newCommand returns the number that tells one run of a command from another.
func newCommand() uint32 { return rand.Uint32() | 1 }

// giveOrders has step decide anew at every pace, until it is done, and then withdraws what it ordered.
func giveOrders(ctx context.Context, agent balancer, command uint32, step func(balance.Snapshot) (_ balance.Order, done bool, _ error)) error {
	// If this fails, the order runs out by itself.
	defer func() { _ = agent.Give(context.WithoutCancel(ctx), balance.Order{Command: command}) }()
	for {
		snapshot, err := agent.Snapshot(context.WithoutCancel(ctx))
		if err != nil {
			return err
		}
		order, done, err := step(snapshot)
		if done || err != nil {
			return err
		}
		if err := agent.Give(context.WithoutCancel(ctx), order); err != nil {
			return err
		}
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-time.After(balance.Pace):
		}
	}
}
