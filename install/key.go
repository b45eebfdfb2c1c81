package install

import (
	"bytes"
	"cmp"
	"fmt"

	"github.com/xdplb/xdplb/control/config"
)

const keyFileVariable = "XDPLB_KEY_FILE"

// withoutKeyFile takes the key file's flag and variable out of source, and returns the file that they name.
func withoutKeyFile(source config.Source) (rest config.Source, keyFile string) {
	rest, keyFile = source, source.Flags.KeyFile
	rest.Flags.KeyFile = ""
	if source.Getenv == nil {
		return rest, keyFile
	}
	rest.Getenv = func(name string) string {
		if name == keyFileVariable {
			return ""
		}
		return source.Getenv(name)
	}
	return rest, cmp.Or(keyFile, source.Getenv(keyFileVariable))
}

// planMemberKey follows keyFrom, unless there is a key to copy from source.
func (r Request) planMemberKey(plan *Plan, source string, hasAgent bool) error {
	if source == "" && plan.Config.DerivesKey() {
		return r.planDerivedKey(plan, hasAgent)
	}
	key, err := planKey(r.Root.join(plan.Config.KeyFile), source)
	plan.Changes, plan.NewKey = append(plan.Changes, key), key.Action == Create && source == ""
	return err
}

// planKey keeps the key at path if there is one. Otherwise it copies source, or without one makes a key.
func planKey(path, source string) (Change, error) {
	installed, err := readFile(path)
	if err != nil {
		return Change{}, err
	}
	if installed.exists {
		return Change{Action: Keep, Path: path}, checkInstalledKey(path, source)
	}
	if source == "" {
		return installed.become([]byte(config.GenerateKey()+"\n"), secretMode), nil
	}
	if _, err := readGivenKey(source); err != nil {
		return Change{}, err
	}
	given, err := readFile(source)
	return installed.become(given.content, secretMode), err
}

func checkInstalledKey(path, source string) error {
	installed, err := config.ReadKeys(path)
	if err != nil || source == "" {
		return err
	}
	given, err := readGivenKey(source)
	if err == nil && !bytes.Equal(given, installed[0]) {
		err = fmt.Errorf("%s holds another key than %s, and a key is never replaced; "+
			"if the installed one is wrong, remove it and try again", show(path), show(source))
	}
	return err
}

func readGivenKey(path string) ([]byte, error) {
	if err := checkRegular(path); err != nil {
		return nil, fmt.Errorf("%w; give --key-file a copy of another member's %s", err, config.DefaultKeyFile)
	}
	keys, err := config.ReadKeys(path)
	if err != nil {
		return nil, err
	}
	return keys[0], nil
}
