package control

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"go.uber.org/zap"

	"github.com/xdplb/xdplb/control/admin"
	"github.com/xdplb/xdplb/control/host"
	"github.com/xdplb/xdplb/internal/advertise"
	"github.com/xdplb/xdplb/internal/netfilter"
	"github.com/xdplb/xdplb/loader"
)

// handBack leaves the host as an agent of the last release expects to find it. Whatever this build puts
// in the kernel that the release would neither use nor remove must be taken out here. It needs the
// host's lock, and can be repeated.
func handBack() error {
	if err := loader.Downgrade(loader.DefaultPins); err != nil && !errors.Is(err, loader.ErrNoDataplane) {
		return fmt.Errorf("put the dataplane in the last release's layout: %w", err)
	}
	if err := errors.Join(advertise.RemoveRoutes(), netfilter.Remove(), host.RemoveMirrors(), host.ReleaseNATPorts()); err != nil {
		return err
	}
	withdrawDowngradeRequest()
	return nil
}

// downgradeRequest is an empty directory that asks the agent to hand back when it stops. Lying among the
// pins, it outlasts an agent that is killed, and no version's cleanup leaves it behind.
var downgradeRequest = filepath.Join(string(loader.DefaultPins), "downgrade")

func downgradeRequested() bool {
	_, err := os.Stat(downgradeRequest)
	return err == nil
}

func withdrawDowngradeRequest() { _ = os.Remove(downgradeRequest) }

func handBackIfRequested(log *zap.Logger) {
	if !downgradeRequested() {
		return
	}
	if err := handBack(); err != nil {
		log.Error("the last release can't adopt the dataplane yet: mend the cause, and run `xdplb downgrade` again", zap.Error(err))
		return
	}
	log.Info("the dataplane is ready for the last release")
}

// agentPatience is how long Downgrade waits for an agent that is starting or stopping.
const agentPatience = 30 * time.Second

// Downgrade readies the host for an agent of the last release, while the dataplane serves on. If this
// version's agent is running, that does the work when it next stops, and deferred is true.
func Downgrade(ctx context.Context) (deferred bool, err error) {
	if err := host.CheckPrivileges(); err != nil {
		return false, err
	}
	ctx, cancel := context.WithTimeout(ctx, agentPatience)
	defer cancel()
	for {
		if err := handBackWithoutAgent(); !errors.Is(err, ErrAgentRunning) {
			return false, err
		}
		deferred, err := requestDowngrade(ctx)
		if !errors.Is(err, errNoAnswer) {
			return deferred, err
		}
		select {
		case <-ctx.Done():
			return false, err
		case <-time.After(100 * time.Millisecond):
		}
	}
}

func handBackWithoutAgent() error {
	lock, err := host.AcquireLock()
	if err != nil {
		return err
	}
	defer lock.Release()
	if lock.Created() {
		defer lock.RemoveDirectory()
	}
	if err := host.ClaimPins(string(loader.DefaultPins)); err != nil {
		return err
	}
	defer os.Remove(string(loader.DefaultPins)) // It goes only if nothing is pinned in it.
	return handBack()
}

// requestDowngrade pings the agent twice. An agent that answers before has finished its own
// migration, and one that answers afterwards has yet to look for the request.
func requestDowngrade(ctx context.Context) (needed bool, err error) {
	if err := pingAgent(ctx); err != nil {
		return false, err
	}
	dataplane, err := loader.Open(loader.DefaultPins)
	if err != nil {
		return false, err
	}
	defer dataplane.Close()
	if dataplane.HasReleasedLayout() {
		return false, nil
	}
	if err := os.MkdirAll(downgradeRequest, 0o700); err != nil {
		return false, err
	}
	return true, pingAgent(ctx)
}

var errNoAnswer = errors.New("an agent is running but does not answer: stop it, and run this again")

func pingAgent(ctx context.Context) error {
	if _, err := (admin.Client{}).Status(ctx); err != nil {
		return errNoAnswer
	}
	return nil
}
