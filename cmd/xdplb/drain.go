package main

import (
	"context"
	"fmt"
	"io"
	"time"

	"github.com/spf13/cobra"

	"github.com/xdplb/xdplb/control/admin"
)

const drainPollInterval = 250 * time.Millisecond

func newDrainCommand(proc process) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "drain",
		Short: "Send new connections to other nodes",
		Long: `Send new connections to other nodes, and hand this node's VIPs to one of them.

Established connections go on. So a holder keeps a VIP while it has connections under NAT that no
other could deliver. With 'forwarding: none' the VIP has to move, which ends the holder's connections.

A drain lasts until 'xdplb undrain' or a reboot.`,
		Example: "  xdplb drain --wait --timeout 5m",
		Args:    cobra.NoArgs,
	}
	wait := cmd.Flags().Bool("wait", false, "return only when this node has no connection left")
	timeout := cmd.Flags().Duration("timeout", 0, "fail if --wait takes longer than this (default: no limit)")

	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		ctx := cmd.Context()
		if err := (admin.Client{}).SetDrained(ctx, true); err != nil {
			return err
		}
		fmt.Fprintln(proc.stdout, "This node is drained: new connections go elsewhere. `xdplb undrain` brings it back.")
		if !*wait {
			return nil
		}
		if *timeout > 0 {
			var cancel context.CancelFunc
			ctx, cancel = context.WithTimeout(ctx, *timeout)
			defer cancel()
		}
		return countDown(ctx, admin.Client{}, proc.stdout)
	}
	return cmd
}

// countDown prints the number of connections whenever it changes, until it is zero.
func countDown(ctx context.Context, agent admin.Agent, w io.Writer) error {
	for shown := -1; ; {
		// The first pause lets the other members hear of the drain, and the count catch up.
		select {
		case <-ctx.Done():
			return fmt.Errorf("stopped waiting with connections still open; the node stays drained: %w", ctx.Err())
		case <-time.After(drainPollInterval):
		}
		status, err := agent.Status(context.WithoutCancel(ctx))
		if err != nil {
			return err
		}
		if open := status.OpenConnections(); open != shown {
			shown = open
			fmt.Fprintln(w, "Connections left:", open)
		}
		if shown == 0 {
			return nil
		}
	}
}

func newUndrainCommand(proc process) *cobra.Command {
	return &cobra.Command{
		Use:     "undrain",
		Short:   "Let this node take new connections again",
		Example: "  xdplb undrain",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if err := (admin.Client{}).SetDrained(cmd.Context(), false); err != nil {
				return err
			}
			fmt.Fprintln(proc.stdout, "This node takes new connections again while its checks pass.")
			return nil
		},
	}
}
