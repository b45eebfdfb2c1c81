package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/spf13/cobra"

	"github.com/xdplb/xdplb/control/admin"
	"github.com/xdplb/xdplb/internal/balance"
)

const drainPollInterval = 250 * time.Millisecond

func newDrainCommand(proc process) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "drain",
		Short: "Send new connections to other nodes",
		Long: `Send new connections to other nodes, and hand this node's VIPs to one of them.

Established connections go on. So a holder keeps a VIP while it has connections under NAT that no
other could deliver. With 'forwarding: none' the VIP has to move, which ends the holder's connections.

Kubernetes clients keep a connection for days, so '--wait' alone may never end. '--close' ends them, and
with them any 'kubectl exec' or 'port-forward' through this node.

A drain lasts until 'xdplb undrain' or, without '--permanent', a reboot.`,
		Example: "  xdplb drain --permanent --close 30s\n  xdplb drain --wait --timeout 5m",
		Args:    cobra.NoArgs,
	}
	permanent := cmd.Flags().Bool("permanent", false, "stay drained after a reboot")
	wait := cmd.Flags().Bool("wait", false, "return only when this node has no connection left")
	timeout := cmd.Flags().Duration("timeout", 0, "fail if --wait takes longer than this (default: no limit)")
	closeOver := cmd.Flags().Duration("close", 0, "close the remaining connections evenly over this `duration`, and return when none is left")

	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		ctx, closing := cmd.Context(), cmd.Flags().Changed("close")
		if *closeOver < 0 {
			return errors.New("--close can't be negative: give a duration such as 30s, or 0s to close all at once")
		}
		if err := drain(ctx, *permanent, proc.stdout); err != nil {
			return err
		}
		if !*wait && !closing {
			return nil
		}
		if *timeout > 0 {
			var cancel context.CancelFunc
			ctx, cancel = context.WithTimeout(ctx, *timeout)
			defer cancel()
		}
		if closing {
			return closeAll(ctx, admin.Client{}, *closeOver, proc.stdout)
		}
		return countDown(ctx, admin.Client{}, proc.stdout)
	}
	return cmd
}

func drain(ctx context.Context, permanent bool, w io.Writer) (err error) {
	if permanent {
		err = admin.Client{}.DrainPermanently(ctx)
	} else {
		err = admin.Client{}.SetDrained(ctx, true)
	}
	if err == nil {
		fmt.Fprintf(w, "This node is drained%s: new connections go elsewhere. `xdplb undrain` brings it back.\n", mapChoice(permanent, ", also after a reboot", ""))
	}
	return err
}

// stoppedEarly is the error when the time has run out, or the user has interrupted. Left is negative if it is not known.
func stoppedEarly(ctx context.Context, left int, remedy string) error {
	why := mapChoice(errors.Is(ctx.Err(), context.DeadlineExceeded), "the time ran out", "interrupted")
	if left < 0 {
		return fmt.Errorf("%s before the connections were counted, and the node stays drained: %s", why, remedy)
	}
	return fmt.Errorf("%s, and the node stays drained. Connections still open: %d. To go on, %s", why, left, remedy)
}

// countDown prints the number of connections whenever it changes, until it is zero.
func countDown(ctx context.Context, agent admin.Agent, w io.Writer) error {
	for shown := -1; ; {
		// The first pause lets the other members hear of the drain, and the count catch up.
		select {
		case <-ctx.Done():
			return stoppedEarly(ctx, shown, "wait again, or end them with `xdplb drain --close 30s`")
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

// closeAll ends the connections that keep this node from going down, and prints how many are left whenever that changes.
func closeAll(ctx context.Context, agent balancer, over time.Duration, w io.Writer) error {
	fmt.Fprintln(w, sessionsWarning)
	emptying, command, shown := balance.NewEmptying(time.Now(), over), newCommand(), -1
	err := giveOrders(ctx, agent, command, func(s balance.Snapshot) (balance.Order, bool, error) {
		order, left, done, err := emptying.Step(time.Now(), s, command)
		if err == nil && left != shown {
			shown = left
			fmt.Fprintln(w, "Connections left:", left)
		}
		if uncounted := s.Uncounted(); done && len(uncounted) > 0 {
			fmt.Fprintf(w, "These members tell no counts, so any connections that they send here by NAT are still open: %s\n", listOrNone(mapStrings(uncounted)))
		}
		return order, done, err
	})
	switch {
	case err == nil:
		return nil
	case ctx.Err() != nil:
		return stoppedEarly(ctx, shown, "run it again, with a --timeout that is longer than --close")
	default:
		return fmt.Errorf("stopped closing connections; the node stays drained: %w", err)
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
