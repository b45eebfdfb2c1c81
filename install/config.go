package install

import (
	"fmt"
	"reflect"
	"slices"

	"github.com/xdplb/xdplb/control/config"
)

// previousConfigPath holds the config that an install replaced.
const previousConfigPath = config.DefaultPath + previousSuffix

// planConfig returns the config that the agent is to have, and the changes that put it in the default file.
func (r Request) planConfig(source config.Source) (config.Config, []Change, error) {
	installed, err := r.Root.read(config.DefaultPath)
	if err != nil {
		return config.Config{}, nil, err
	}
	cfg, given, err := load(source, installed)
	if err != nil {
		return config.Config{}, nil, err
	}
	if !r.Force {
		if err := checkVIPsStay(installed, cfg); err != nil {
			return config.Config{}, nil, err
		}
	}
	content, err := fileFor(cfg, given.content)
	if err != nil {
		return config.Config{}, nil, err
	}
	change := installed.become(content, publicMode)
	if change.Action != Replace {
		return cfg, []Change{change}, nil
	}
	previous, err := r.Root.read(previousConfigPath)
	return cfg, []Change{previous.become(installed.content, publicMode), change}, err
}

// load returns the config and the file that it started from.
func load(source config.Source, installed file) (config.Config, file, error) {
	if source.File() == config.DefaultPath { // which lies under the root
		cfg, err := source.Parse(installed.content)
		return cfg, installed, err
	}
	if err := checkRegular(source.File()); err != nil {
		return config.Config{}, file{}, fmt.Errorf("%w; give --config a file", err)
	}
	cfg, err := source.Load()
	if err != nil {
		return config.Config{}, file{}, err
	}
	given, err := readFile(source.File())
	return cfg, given, err
}

// fileFor returns the user's own text, comments and all, if that means cfg by itself at the default path.
func fileFor(cfg config.Config, given []byte) ([]byte, error) {
	if alone, err := (config.Source{}).Parse(given); err == nil && reflect.DeepEqual(alone, cfg) {
		return given, nil
	}
	return cfg.File()
}

// checkVIPsStay keeps a slip in --vip from reaching a running agent, which would drop the cluster's address.
func checkVIPsStay(installed file, cfg config.Config) error {
	before, _ := config.Source{}.Parse(installed.content) // a broken file has no VIP to lose
	for _, vip := range before.VIPs {
		if !slices.ContainsFunc(cfg.VIPs, func(kept config.VIP) bool { return kept.Address == vip.Address }) {
			return fmt.Errorf("this would take the VIP %s out of %s; list it too, or pass --force", vip.Address, show(installed.path))
		}
	}
	return nil
}
