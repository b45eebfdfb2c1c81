package main

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/xdplb/xdplb/control/admin"
	"github.com/xdplb/xdplb/install"
)

func newUninstallCommand(proc process) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "uninstall",
		Short: "Remove the static pod or systemd unit, and clean the kernel",
		Long: "Remove the static pod or systemd unit, wait for the agent to stop, and clean the kernel.\n" +
			"This breaks the connections that this node serves: `xdplb drain --close 30s` moves them first.\n" +
			"The other members drop this one. If no agent runs here to tell them, run `xdplb forget` on one of them.\n" +
			"Under --root it only removes files.",
		Example: "  xdplb uninstall --purge",
		Args:    cobra.NoArgs,
	}
	var root install.Root
	dryRun := bindTarget(cmd, &root)
	purge := cmd.Flags().Bool("purge", false, "remove the config, the key, a permanent drain and a worker's list of masters too")
	cmd.RunE = func(*cobra.Command, []string) error {
		removal, err := install.PlanRemoval(root, *purge)
		if err != nil {
			return err
		}
		if *dryRun {
			return writeDryRun(proc.stdout, removal.Changes())
		}
		unheard := root.Live() && admin.Client{}.SayGoodbye(cmd.Context()) != nil
		if err := removal.Apply(cmd.Context(), reportTo(proc.stdout)); err != nil {
			return err
		}
		summary := "xdplb is uninstalled."
		if root.Live() {
			summary = "xdplb is uninstalled, and the kernel is clean."
		}
		if !*purge {
			summary += " The config and the key stay unless you add --purge."
		}
		if unheard {
			summary += "\nNo agent here could say goodbye. If this is a master that leaves for good, run `xdplb forget` with its address on another."
		}
		_, err = fmt.Fprintln(proc.stdout, summary)
		return err
	}
	return cmd
}
