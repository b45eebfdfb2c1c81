package manifests

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/xdplb/xdplb/control/config"
)

// reservedPaths must not be hidden by a mount, nor made read-only.
var reservedPaths = []string{
	ImageBinary, "/etc/hosts", "/dev", "/proc", "/sys/fs/bpf", "/sys/fs/cgroup", "/run/netns", "/run/xdplb", config.StateDirectory,
}

// directoriesOf returns the fewest directories that hold files, whose empty entries do not count.
// Mounting a file itself would fail before kubeadm has made it, and would hide its later replacement.
func directoriesOf(files []string) ([]string, error) {
	var all []string
	for _, file := range files {
		if file == "" {
			continue
		}
		if err := checkPath(file); err != nil {
			return nil, err
		}
		directory := filepath.Dir(file)
		overlaps := func(reserved string) bool { return within(reserved, directory) || within(directory, reserved) }
		if slices.ContainsFunc(reservedPaths, overlaps) {
			return nil, fmt.Errorf("the pod cannot mount %s to read %s; move the file to /etc/xdplb", show(directory), show(file))
		}
		all = append(all, directory)
	}
	slices.Sort(all) // parents first

	var directories []string
	for _, directory := range all {
		if !slices.ContainsFunc(directories, func(parent string) bool { return within(directory, parent) }) {
			directories = append(directories, directory)
		}
	}
	return directories, nil
}

func within(path, directory string) bool {
	return path == directory || strings.HasPrefix(path, strings.TrimSuffix(directory, "/")+"/")
}

func checkPath(path string) error {
	unprintable := func(r rune) bool { return !unicode.IsPrint(r) }
	if !filepath.IsAbs(path) || !utf8.ValidString(path) || strings.ContainsFunc(path, unprintable) {
		return fmt.Errorf("%s is relative or holds an unprintable character; give a full, plain path", show(path))
	}
	return nil
}
