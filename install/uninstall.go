package install

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"time"

	"github.com/xdplb/xdplb/control"
	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/control/printable"
)

const (
	// enablementPath is the link that `systemctl enable` makes.
	enablementPath = "/etc/systemd/system/multi-user.target.wants/" + unitName

	// stopPatience covers kubelet's 20 s between looks at its manifests, and the pod's grace period.
	stopPatience = time.Minute
)

// Removal is a planned uninstall.
type Removal struct {
	root            Root
	agent, settings []Change
}

// PlanRemoval plans to remove the pod or the unit. With purge, what the agent keeps across reboots goes too, as do the config
// and the key from their default places: a key elsewhere may have other uses.
func PlanRemoval(root Root, purge bool) (Removal, error) {
	if err := root.check(); err != nil {
		return Removal{}, err
	}
	if err := root.checkNoSecondPod(); err != nil {
		return Removal{}, err
	}
	agent, err := root.removals(PodPath, enablementPath, UnitPath)
	if err != nil {
		return Removal{}, err
	}
	if !purge {
		return Removal{root: root, agent: agent}, nil
	}
	paths := []string{config.DefaultPath, previousConfigPath, config.DefaultKeyFile, config.DefaultKeyFile + config.AlsoSuffix, config.DefaultKeyFile + previousSuffix}
	state, _ := os.ReadDir(root.join(config.StateDirectory)) // Most nodes have none.
	for _, entry := range state {
		paths = append(paths, filepath.Join(config.StateDirectory, entry.Name()))
	}
	settings, err := root.removals(paths...)
	return Removal{root: root, agent: agent, settings: settings}, err
}

func (r Root) removals(paths ...string) ([]Change, error) {
	var changes []Change
	for _, path := range paths {
		path = r.join(path)
		switch _, err := os.Lstat(path); {
		case err == nil:
			changes = append(changes, Change{Action: Remove, Path: path})
		case !errors.Is(err, fs.ErrNotExist):
			return nil, explain(err, "look for", path)
		}
	}
	return changes, nil
}

// Changes lists the files that go.
func (r Removal) Changes() []Change { return slices.Concat(r.agent, r.settings) }

// Apply removes the files, calling done after each. On the running host it also sees the agent
// stop and cleans the kernel. If it fails, the same removal can be planned and applied again.
func (r Removal) Apply(ctx context.Context, done func(Change)) error {
	if !r.root.Live() {
		return apply(r.Changes(), done)
	}
	if err := r.removeAgent(ctx, done); err != nil {
		return err
	}
	if err := cleanKernel(ctx); err != nil {
		return err
	}
	return apply(r.settings, done)
}

func (r Removal) removeAgent(ctx context.Context, done func(Change)) error {
	if !exists(UnitPath) || !exists("/run/systemd/system") {
		return apply(r.agent, done)
	}
	// Unlike a pod, a unit runs on without its file.
	if err := systemctl(ctx, "daemon-reload"); err != nil {
		return err
	}
	if err := systemctl(ctx, "stop", unitName); err != nil {
		return err
	}
	if err := apply(r.agent, done); err != nil {
		return err
	}
	return systemctl(ctx, "daemon-reload")
}

func cleanKernel(ctx context.Context) error {
	deadline := time.Now().Add(stopPatience)
	for {
		err := control.Cleanup()
		if !errors.Is(err, control.ErrAgentRunning) {
			return err
		}
		if time.Now().After(deadline) {
			return fmt.Errorf("the agent still runs after %s, so the kernel is not cleaned; "+
				"start kubelet or stop the agent yourself, then uninstall again", stopPatience)
		}
		select {
		case <-ctx.Done():
			return errors.New("interrupted before the kernel was cleaned; uninstall again")
		case <-time.After(200 * time.Millisecond):
		}
	}
}

func systemctl(ctx context.Context, args ...string) error {
	if output, err := exec.CommandContext(ctx, "systemctl", args...).CombinedOutput(); err != nil {
		return fmt.Errorf("systemctl %s: %w: %s", args[0], err, printable.Line(string(bytes.TrimSpace(output)), 512))
	}
	return nil
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}
