package manifests

import (
	_ "embed" // for the template
	"fmt"
	"path/filepath"
	"regexp"

	"github.com/xdplb/xdplb/control/config"
)

//go:embed unit.service.tmpl
var unitText string

// plainPath matches the paths in which systemd gives no character a meaning.
var plainPath = regexp.MustCompile(`^/[\w./+-]+$`)

// Unit returns a systemd unit that runs the xdplb at binary with the default config file.
func Unit(binary string) ([]byte, error) { return UnitFor(binary, config.Config{}) }

// UnitFor is Unit for an agent with that config, which may have to write its key.
func UnitFor(binary string, cfg config.Config) ([]byte, error) {
	if !plainPath.MatchString(binary) {
		return nil, fmt.Errorf("a unit cannot run %s; give --binary a full path of letters, digits and _./+-", show(binary))
	}
	values := map[string][]string{"{{binary}}": {binary}, "{{config}}": {config.DefaultPath}}
	if cfg.DerivesKey() {
		directory := filepath.Dir(cfg.KeyFile)
		if !plainPath.MatchString(directory) {
			return nil, fmt.Errorf("a unit cannot write %s; give keyFile a directory of letters, digits and _./+-", show(cfg.KeyFile))
		}
		values["{{keyDirectory}}"] = []string{"-" + directory}
	}
	return fill(unitText, values), nil
}
