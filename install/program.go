package install

import (
	"bytes"
	"errors"
	"io/fs"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

const (
	// programPath is where install copies the program, and packagedDirectory is where the packages put it.
	programPath       = "/usr/local/bin/xdplb"
	packagedDirectory = "/usr/bin"
)

// planProgram puts the program on the PATH, and returns where it is then. That is "" if it can't, which does not keep
// a pod from running.
func (r Request) planProgram(plan *Plan, program []byte) (string, error) {
	directories := filepath.SplitList(r.SearchPath)
	path := r.findProgram(append(directories, packagedDirectory))
	found, err := r.Root.read(path)
	if err != nil {
		return "", err
	}
	directory := filepath.Dir(path)

	switch unwritable := unix.Access(r.Root.join(directory), unix.W_OK); {
	case bytes.Equal(found.content, program):
	case path != programPath:
		// To overwrite it would damage a package, and a copy in front of it would hide that package's upgrades.
		plan.warn("%s is another build of xdplb, and stays the one on the PATH; upgrade or remove it", show(path))
		return "", nil
	case unwritable != nil && !errors.Is(unwritable, fs.ErrNotExist):
		plan.warn("xdplb can't be copied to %s: %v; put it on the PATH yourself", directory, unwritable)
		return "", nil
	default:
		plan.Changes = append(plan.Changes, found.become(program, programMode))
	}
	if !slices.Contains(directories, directory) {
		plan.warn("%s is not on the PATH; add it, or call %s by its full name", directory, path)
	}
	return path, nil
}

// findProgram returns the first xdplb in directories, or else programPath.
func (r Request) findProgram(directories []string) string {
	for _, directory := range directories {
		path := filepath.Join(directory, filepath.Base(programPath))
		if filepath.IsAbs(path) && checkRegular(r.Root.join(path)) == nil {
			return path
		}
	}
	return programPath
}

// unitBinary returns the program for a unit to run, given where it is on the PATH.
func (r Request) unitBinary(onPath string) (string, error) {
	if r.Binary != "" {
		return r.Binary, nil
	}
	for _, path := range []string{r.Program, onPath} {
		if strings.HasPrefix(path, "/usr/") || strings.HasPrefix(path, "/opt/") {
			return path, nil
		}
	}
	return "", errors.New("this xdplb is outside /usr and /opt, where a unit may not find it at boot; " +
		"copy it to /usr/local/bin and run that, or pass --binary")
}
