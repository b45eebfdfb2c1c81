// Package control starts, stops and removes the agent. It only wires the parts together: the sources, the
// step with its planner, the reconcilers and the advertisers. docs/development/architecture.md shows how they fit.
package control

import (
	"context"
	"errors"
	"os"
	"runtime/debug"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sync/errgroup"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/control/host"
	"github.com/xdplb/xdplb/control/version"
	"github.com/xdplb/xdplb/internal/agent"
	"github.com/xdplb/xdplb/internal/netfilter"
	"github.com/xdplb/xdplb/internal/source"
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

// A part is a source or a reconciler. It runs until its context ends, which is after the loop has returned.
// An error from it stops the agent.
type part interface {
	agent.Follower
	Run(context.Context) error
}

// answerTime lets the agent answer a command before it stops on it.
const answerTime = 100 * time.Millisecond

// Run is the agent. It returns when ctx ends, or with ErrRestart, and leaves the dataplane serving.
//
// If it fails to start, the host is as it was.
func Run(ctx context.Context, options Options) error {
	settings, err := source.LoadSettings(options.Source)
	if err != nil {
		return err
	}
	if err := host.CheckPrivileges(); err != nil {
		return err
	}
	wire := wireClient
	if settings.Config.Role == config.RoleMember {
		if err := awaitInterfaces(ctx, settings.Config, options.Log); err != nil || ctx.Err() != nil {
			return err
		}
		netfilter.LoadConntrack()
		wire = wireMember
	}

	n, err := openNode(options, settings)
	if err != nil {
		return err
	}
	defer n.close()
	w, err := wire(n)
	if err != nil {
		return errors.Join(err, n.abandon())
	}
	started, parts, err := n.start(w)
	if err != nil {
		return errors.Join(err, n.abandon())
	}

	// Loading the programs leaves about 10 MiB of the kernel's type information, which an idle agent would be slow to collect.
	debug.FreeOSMemory()
	defer time.AfterFunc(startupTime, shedStartup).Stop()
	n.Log.Info("agent started", zap.String("version", version.String()), zap.String("role", string(settings.Config.Role)), zap.Bool("adopted", n.adopted))
	running, stop := context.WithCancel(ctx)
	defer stop()
	n.admin.restart = func() { time.AfterFunc(answerTime, stop) }
	if err := runTogether(running, func(ctx context.Context) error { return n.loop.Run(ctx, started) }, parts); err != nil {
		return err
	}
	if ctx.Err() == nil {
		n.Log.Info("agent restarts, as `xdplb restart` asks")
		return ErrRestart
	}
	n.Log.Info("agent stopped; the dataplane goes on")
	return nil
}

// runTogether keeps the parts running until the loop has returned, since it needs them to hand over.
func runTogether(ctx context.Context, loop func(context.Context) error, parts []part) error {
	group, stopping := errgroup.WithContext(ctx)
	stopped, stop := context.WithCancel(context.WithoutCancel(ctx))
	for _, p := range parts {
		group.Go(func() error { return p.Run(stopped) })
	}
	group.Go(func() error {
		defer stop()
		return loop(stopping)
	})
	return group.Wait()
}
