package main

import (
	"context"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/xdplb/xdplb/control/admin"
	"github.com/xdplb/xdplb/control/inspect"
)

const watchInterval = time.Second

// An exitError ends the process with a code, and has nothing to add to what was printed.
type exitError int

func (e exitError) Error() string { return fmt.Sprintf("exit code %d", int(e)) }

var conditionCodes = map[admin.Condition]exitError{admin.Degraded: 2, admin.Down: 3}

func newStatusCommand(proc process) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "status",
		Short: "Show the cluster as this node sees it",
		Long: `Show the cluster as this node sees it. Without an agent, show what the dataplane is doing.
It leaves out detail to fit the screen, but never a warning or a backend that is not Ready.

The exit code is 0 if it is serving, 2 if degraded, 3 if down, and 1 if there is no telling.`,
		Example: "  xdplb status\n  xdplb status --all\n  xdplb status --watch\n  xdplb status -o json",
		Args:    cobra.NoArgs,
	}
	format := bindOutput(cmd)
	watch := cmd.Flags().BoolP("watch", "w", false, "refresh every second, with rates, until interrupted")
	all := cmd.Flags().Bool("all", false, "show every detail, however many lines that takes")

	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if *watch {
			return watchStatus(cmd.Context(), proc, *format, *all)
		}
		status, err := inspect.Status(cmd.Context())
		if err != nil {
			return err
		}
		err = render(proc.stdout, *format, status, statusPage{screen: screenOf(proc), all: *all, now: time.Now()}.write)
		if code, failing := conditionCodes[status.Condition]; failing && err == nil {
			return code
		}
		return err
	}
	return cmd
}

// watchStatus outlasts an agent that restarts or does not answer, which is when people watch.
func watchStatus(ctx context.Context, proc process, format outputFormat, all bool) error {
	ticker := time.NewTicker(watchInterval)
	defer ticker.Stop()
	if format == outputText && screenOf(proc).terminal {
		defer fmt.Fprintln(proc.stdout) // for the prompt
	}

	page := statusPage{all: all}
	for {
		status, err := inspect.Status(ctx)
		if ctx.Err() != nil {
			return nil // An interrupt is how a watch ends.
		}
		page.screen, page.now = screenOf(proc), time.Now() // The window may have been resized.
		if err != nil {
			if format == outputText {
				fmt.Fprint(proc.stdout, page.refresh(nil))
			}
			fmt.Fprintln(proc.stderr, "xdplb:", err)
		} else {
			if err := render(proc.stdout, format, status, page.rewrite); err != nil {
				return err
			}
			page.earlier = &reading{status.Counters, page.now}
		}

		select {
		case <-ctx.Done():
			return nil
		case <-ticker.C:
		}
	}
}
