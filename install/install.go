// Package install puts xdplb's program, image, key, config and static pod or systemd unit on a host, and takes them off.
// It plans every change before it makes one, so a refused request leaves the host as it was.
package install

import (
	"fmt"
	"os"
	"slices"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/control/printable"
	"github.com/xdplb/xdplb/manifests"
)

// Where the agent's manifest or unit goes.
const (
	PodPath  = manifests.PodPath
	UnitPath = "/etc/systemd/system/" + unitName

	unitName = "xdplb.service"
)

// Request says what to install.
type Request struct {
	Root Root
	// Source gives the config. Without a file of its own it starts from the installed one.
	// Its --key-file is a key to copy, and does not set keyFile.
	Source config.Source
	// Force permits a config that lacks an installed VIP.
	Force bool

	// Systemd asks for a unit that runs Binary, or else Program, in place of a pod.
	Systemd bool
	Binary  string

	// Image, if empty, is the one that the user chose before, or else the local image of Version.
	Image, Version string

	// Program is the path of the xdplb that is installing.
	Program string
	// SelfInstall puts Program in one of the directories of SearchPath, and its image in the container runtime.
	SelfInstall bool
	SearchPath  string
}

// Plan is what a Request comes to.
type Plan struct {
	// Changes are in the order to apply them: the agent starts only once its files are there.
	Changes []Change
	Config  config.Config
	// NewKey says that the key is made up here, as it must be only on the first member.
	NewKey bool
	// Image is empty for a unit.
	Image string
	// AwaitsKubeadm says that the agent derives its key once kubeadm has run.
	AwaitsKubeadm bool
	// Warnings say what is left undone or unchecked, and what to do about it.
	Warnings []string
}

func (p *Plan) warn(format string, args ...any) {
	p.Warnings = append(p.Warnings, fmt.Sprintf(format, args...))
}

// ReplacesProgram reports whether a running unit is left with an older program.
func (p Plan) ReplacesProgram() bool {
	return slices.ContainsFunc(p.Changes, func(c Change) bool { return c.Action == Replace && c.mode == programMode })
}

// Agent returns the change to the pod or unit.
func (p Plan) Agent() Change { return p.Changes[len(p.Changes)-1] }

// Apply makes the changes, calling done after each.
func (p Plan) Apply(done func(Change)) error { return apply(p.Changes, done) }

// Plan reads the host and changes nothing.
func (r Request) Plan() (Plan, error) {
	if err := r.Root.check(); err != nil {
		return Plan{}, err
	}
	if err := r.Root.checkNoSecondPod(); err != nil {
		return Plan{}, err
	}
	source, keySource := withoutKeyFile(r.Source)
	cfg, configChanges, err := r.planConfig(source)
	if err != nil {
		return Plan{}, err
	}
	installed, err := r.readAgent()
	if err != nil {
		return Plan{}, err
	}
	if err := r.checkMetricsAddress(cfg.MetricsAddress, installed); err != nil {
		return Plan{}, err
	}
	plan := Plan{Config: cfg}

	var program []byte
	var onPath string
	if r.SelfInstall {
		if program, err = os.ReadFile(r.Program); err != nil {
			return Plan{}, explain(err, "read", r.Program)
		}
		if onPath, err = r.planProgram(&plan, program); err != nil {
			return Plan{}, err
		}
	}
	if cfg.Role == config.RoleMember {
		if err := r.planMemberKey(&plan, keySource, installed.exists); err != nil {
			return Plan{}, err
		}
	}

	var agent []byte
	if r.Systemd {
		agent, err = r.planUnit(cfg, onPath)
	} else {
		agent, err = r.planPod(&plan, installed, program)
	}
	if err != nil {
		return Plan{}, err
	}
	plan.Changes = append(append(plan.Changes, configChanges...), installed.become(agent, publicMode))
	return plan, nil
}

func (r Request) planUnit(cfg config.Config, onPath string) ([]byte, error) {
	binary, err := r.unitBinary(onPath)
	if err != nil {
		return nil, err
	}
	return manifests.UnitFor(binary, cfg)
}

func (r Request) planPod(plan *Plan, installed file, program []byte) ([]byte, error) {
	plan.Image = r.chooseImage(installed)
	pod := manifests.Pod{Image: plan.Image, Flags: []string{"--config=" + config.DefaultPath}, ConfigFile: config.DefaultPath, Config: plan.Config}
	manifest, err := pod.Render() // which also vouches for the image's name
	if err != nil || !r.SelfInstall {
		return manifest, err
	}
	if pod.ImageDigest, err = r.planImage(plan, program, installed); err != nil {
		return nil, err
	}
	return pod.Render()
}

// readAgent reads the pod or unit, provided that the agent is not installed the other way.
func (r Request) readAgent() (file, error) {
	path, otherPath, remedy := PodPath, UnitPath, "pass --systemd"
	if r.Systemd {
		path, otherPath, remedy = UnitPath, PodPath, "leave out --systemd"
	}
	other, err := r.Root.read(otherPath)
	if err != nil {
		return file{}, err
	}
	if other.exists {
		return file{}, fmt.Errorf("%s runs xdplb already, and a host has one agent; %s, or run `xdplb uninstall` first",
			show(other.path), remedy)
	}
	return r.Root.read(path)
}

func show(path string) string { return printable.Line(path, 256) }
