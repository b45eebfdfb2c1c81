package main

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/xdplb/xdplb/control"
)

func newDowngradeCommand(proc process) *cobra.Command {
	return &cobra.Command{
		Use:   "downgrade",
		Short: "Ready this node for going back to the last release",
		Long: `Ready this node for going back to the last release, whose agent can't adopt this version's maps.
Run it before you install that release. The dataplane serves throughout.

If the agent is running, it converts the maps when it next stops. If an agent of this version starts
after that, it converts them forward again, and this must be run once more.`,
		Example: "  xdplb downgrade",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			deferred, err := control.Downgrade(cmd.Context())
			if err != nil {
				return err
			}
			outcome := "This node is ready for the last release."
			if deferred {
				outcome = "The agent will ready this node for the last release when it stops."
			}
			_, err = fmt.Fprintln(proc.stdout, outcome, "Install that release now.")
			return err
		},
	}
}
