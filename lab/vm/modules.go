package vm

import (
	"bytes"
	"context"
	"debug/elf"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
)

// A module is a kernel module's uncompressed object, and what that says of itself.
type module struct {
	object  []byte
	needs   []string
	aliases []string
}

// A moduleSet has modules by name, with all that they need.
type moduleSet map[string]module

// modules reads the named modules, but for those that are built in.
func (k Kernel) modules(ctx context.Context, names []string) (moduleSet, error) {
	paths, builtIn, err := k.indexModules()
	if err != nil {
		return nil, err
	}
	set, wanted := moduleSet{}, slices.Clone(names)
	for i := 0; i < len(wanted); i++ {
		name := moduleName(wanted[i])
		if _, done := set[name]; done || builtIn[name] {
			continue
		}
		if paths[name] == "" {
			return nil, fmt.Errorf("kernel %s has no module %s", k.Release, name)
		}
		if set[name], err = readModule(ctx, paths[name]); err != nil {
			return nil, fmt.Errorf("read module %s: %w", name, err)
		}
		wanted = append(wanted, set[name].needs...)
	}
	return set, nil
}

// dependencyIndex is the file modules.dep. Modprobe loads each line's modules from right to left.
func (s moduleSet) dependencyIndex() (index []byte) {
	var allNeeds func(name string) string
	allNeeds = func(name string) (files string) {
		for _, need := range s[name].needs {
			files += " " + need + ".ko" + allNeeds(need)
		}
		return files
	}
	for name := range s {
		index = fmt.Appendf(index, "%s.ko:%s\n", name, allNeeds(name))
	}
	return index
}

// aliasIndex is the file modules.alias, which has the names by which the kernel asks for modules.
func (s moduleSet) aliasIndex() (index []byte) {
	for name, m := range s {
		for _, alias := range m.aliases {
			index = fmt.Appendf(index, "alias %s %s\n", alias, name)
		}
	}
	return index
}

func (k Kernel) indexModules() (paths map[string]string, builtIn map[string]bool, err error) {
	paths, builtIn = map[string]string{}, map[string]bool{}
	err = filepath.WalkDir(k.root, func(path string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
			return err
		case entry.Name() == "modules.builtin":
			list, err := os.ReadFile(path)
			for _, path := range strings.Fields(string(list)) {
				builtIn[moduleName(path)] = true
			}
			return err
		case strings.Contains(entry.Name(), ".ko"):
			paths[moduleName(path)] = path
		}
		return nil
	})
	return paths, builtIn, err
}

func moduleName(path string) string {
	name, _, _ := strings.Cut(filepath.Base(path), ".ko")
	return strings.ReplaceAll(name, "-", "_")
}

func readModule(ctx context.Context, path string) (m module, err error) {
	if filepath.Ext(path) == ".xz" {
		m.object, err = output(exec.CommandContext(ctx, "xzcat", path))
	} else {
		m.object, err = os.ReadFile(path)
	}
	if err != nil {
		return module{}, err
	}
	file, err := elf.NewFile(bytes.NewReader(m.object))
	if err != nil {
		return module{}, err
	}
	section := file.Section(".modinfo")
	if section == nil {
		return module{}, fmt.Errorf("%s has no .modinfo section", path)
	}
	facts, err := section.Data()
	for fact := range strings.SplitSeq(string(facts), "\x00") {
		switch key, value, _ := strings.Cut(fact, "="); {
		case key == "alias":
			m.aliases = append(m.aliases, value)
		case key == "depends" && value != "":
			m.needs = strings.Split(strings.ReplaceAll(value, "-", "_"), ",")
		}
	}
	return m, err
}
