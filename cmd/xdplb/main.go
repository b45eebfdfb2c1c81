// Command xdplb is a virtual IP and load balancer for self-hosted Kubernetes control planes.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/xdplb/xdplb/control/admin"
	"github.com/xdplb/xdplb/internal/supervisor"
	"github.com/xdplb/xdplb/loader"
)

// process is all that a command may know of the process it runs in, so that tests can stand in for it.
type process struct {
	args   []string
	stdout io.Writer
	stderr io.Writer
	getenv func(string) string
}

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	code := execute(ctx, process{args: os.Args[1:], stdout: os.Stdout, stderr: os.Stderr, getenv: os.Getenv})
	stop()
	os.Exit(code)
}

// execute runs the command line and returns the exit code.
func execute(ctx context.Context, proc process) int {
	root := newRootCommand(proc)
	err := root.ExecuteContext(ctx)
	if code, ok := errors.AsType[exitError](err); ok {
		return int(code)
	}
	if errors.Is(err, admin.ErrNoAgent) || errors.Is(err, loader.ErrNoDataplane) {
		err = fmt.Errorf("%w: %s", err, supervisor.Explain(context.WithoutCancel(ctx)))
	}
	if err != nil {
		fmt.Fprintln(proc.stderr, "xdplb:", err)
		return 1
	}
	return 0
}

func newRootCommand(proc process) *cobra.Command {
	root := &cobra.Command{
		Use:           "xdplb",
		Short:         "A virtual IP and load balancer for Kubernetes control planes",
		Example:       "  xdplb install --vip 10.0.0.10 --key-from kubeadm\n  xdplb status\n  xdplb doctor",
		SilenceUsage:  true,
		SilenceErrors: true,
	}
	root.SetArgs(proc.args)
	root.SetOut(proc.stdout)
	root.SetErr(proc.stderr)
	root.AddCommand(newRunCommand(proc), newStatusCommand(proc), newDrainCommand(proc), newUndrainCommand(proc), newRebalanceCommand(proc))
	root.AddCommand(newTraceCommand(proc), newCleanupCommand(proc), newDoctorCommand(proc), newVersionCommand(proc))
	root.AddCommand(newManifestCommand(proc), newInstallCommand(proc), newUninstallCommand(proc), newDowngradeCommand(proc))
	root.AddCommand(newConfigCommand(proc), newKeygenCommand(proc), newMapsCommand(proc), newRestartCommand(proc), newForgetCommand(proc))
	return root
}
