// Package control is the agent. One goroutine owns the planner and the dataplane, and goes round a
// loop: observe, plan, apply. All that may wait on the network runs beside it, and leaves its latest
// findings in a mailbox.
package control

import (
	"context"
	"errors"
	"os"
	"runtime/debug"

	"go.uber.org/zap"
	"golang.org/x/sync/errgroup"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/control/host"
	"github.com/xdplb/xdplb/control/version"
	"github.com/xdplb/xdplb/internal/netfilter"
)

// Options are what an agent starts with.
type Options struct {
	Source config.Source
	Log    *zap.Logger
	// Reload makes the agent read its config at once.
	Reload <-chan os.Signal
	// Pprof serves Go's profiles on the admin socket.
	Pprof bool
}

// A role is the part of an agent in which a member and a client differ.
type role interface {
	// start does all that can fail at once. Until it returns, nothing is changed that Cleanup would not undo.
	start() error
	// tasks run beside the loop, for as long as it does.
	tasks() []task
	// loop returns once ctx has ended and the node's duties are handed over.
	loop(ctx context.Context) error
	close()
}

func newRole(n *node) role {
	if n.settings.config.Role == config.RoleClient {
		return newClient(n)
	}
	return newMember(n)
}

// A task runs until its context ends. An error from it stops the agent.
type task func(context.Context) error

// Run is the agent. It returns when ctx ends, and leaves the dataplane serving.
//
// If it fails to start, the host is as it was.
func Run(ctx context.Context, options Options) error {
	initial, err := loadSettings(options.Source)
	if err != nil {
		return err
	}
	if err := host.CheckPrivileges(); err != nil {
		return err
	}
	if err := awaitInterfaces(ctx, initial.config, options.Log); err != nil || ctx.Err() != nil {
		return err
	}
	if initial.config.Role == config.RoleMember {
		netfilter.LoadConntrack()
	}
	n, err := openNode(options, initial)
	if err != nil {
		return err
	}
	defer n.close()

	r := newRole(n)
	defer r.close()
	if err := r.start(); err != nil {
		return errors.Join(err, n.abandon())
	}

	// Loading the programs leaves about 10 MiB of the kernel's type information, which an idle agent would be slow to collect.
	debug.FreeOSMemory()

	n.log.Info("agent started", zap.String("version", version.String()), zap.String("role", string(initial.config.Role)),
		zap.Bool("adopted", n.adopted))
	if err := runTogether(ctx, r.loop, append(n.tasks(), r.tasks()...)); err != nil {
		return err
	}
	n.log.Info("agent stopped; the dataplane goes on")
	return nil
}

// runTogether keeps the tasks running until the loop has returned, since it needs them to hand over.
func runTogether(ctx context.Context, loop task, tasks []task) error {
	group, stopping := errgroup.WithContext(ctx)
	stopped, stop := context.WithCancel(context.WithoutCancel(ctx))
	for _, run := range tasks {
		group.Go(func() error { return run(stopped) })
	}
	group.Go(func() error {
		defer stop()
		return loop(stopping)
	})
	return group.Wait()
}
