package vm

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
)

// A Source is where in Debian a kernel comes from.
type Source struct {
	// Codename is that of a Debian release, such as "bookworm".
	Codename string
	// Series is the start of the kernel's version, such as "6.1".
	Series       string
	Architecture Architecture
}

// A Kernel is an unpacked Debian kernel package, with a BusyBox for its architecture.
type Kernel struct {
	// Release is what `uname -r` prints under it.
	Release string
	arch    Architecture
	root    string
}

// Fetch returns Debian 12's newest amd64 kernel in a series such as "6.1".
func Fetch(ctx context.Context, series string) (Kernel, error) {
	return Source{"bookworm", series, AMD64}.Fetch(ctx)
}

// Fetch returns the source's newest kernel. It is kept in the user's cache directory, and nothing is installed.
func (s Source) Fetch(ctx context.Context) (Kernel, error) {
	cache, err := os.UserCacheDir()
	if err != nil {
		return Kernel{}, err
	}
	cache = filepath.Join(cache, "xdplb", "guests")
	if err := os.MkdirAll(cache, 0o755); err != nil {
		return Kernel{}, err
	}
	// Unpacking aside keeps an interrupted run from leaving half of a kernel in the cache.
	staging, err := os.MkdirTemp(cache, ".download-")
	if err != nil {
		return Kernel{}, err
	}
	defer os.RemoveAll(staging)

	packages, err := openArchive(ctx, staging, s.Codename, s.Architecture)
	if err != nil {
		return Kernel{}, err
	}
	release, err := s.newestRelease(ctx, packages)
	if err != nil {
		return Kernel{}, err
	}
	kernel := Kernel{release, s.Architecture, filepath.Join(cache, release)}
	if _, err := os.Stat(kernel.image()); err == nil {
		return kernel, nil
	}

	unpacked := filepath.Join(staging, "root")
	for _, name := range []string{"linux-image-" + release, "busybox-static"} {
		if err := packages.unpack(ctx, name, unpacked); err != nil {
			return Kernel{}, err
		}
	}
	return kernel, os.Rename(unpacked, kernel.root)
}

func (k Kernel) image() string   { return filepath.Join(k.root, "boot", "vmlinuz-"+k.Release) }
func (k Kernel) busybox() string { return filepath.Join(k.root, "bin", "busybox") }

// newestRelease understands both of Debian's forms, 6.1.0-59 and 6.12.122+deb12.
func (s Source) newestRelease(ctx context.Context, packages archive) (release string, err error) {
	pattern := `^linux-image-(` + regexp.QuoteMeta(s.Series) + `\.(0-)?([0-9]+)(\+deb[0-9]+)?-cloud-` + string(s.Architecture) + `)$`
	names, err := packages.run(ctx, "apt-cache", "pkgnames", "linux-image-"+s.Series+".")
	if err != nil {
		return "", err
	}
	newest := -1
	for _, match := range regexp.MustCompile("(?m)"+pattern).FindAllStringSubmatch(string(names), -1) {
		if number, _ := strconv.Atoi(match[3]); number > newest {
			release, newest = match[1], number
		}
	}
	if release == "" {
		return "", fmt.Errorf("%s has no %s cloud kernel of series %s", s.Codename, s.Architecture, s.Series)
	}
	return release, nil
}

// output is Cmd.Output with an error that says what the program did.
func output(command *exec.Cmd) ([]byte, error) {
	var complaint bytes.Buffer
	command.Stderr = &complaint
	result, err := command.Output()
	if err != nil {
		return nil, fmt.Errorf("%s: %w: %s", command.Args[0], err, strings.TrimSpace(complaint.String()))
	}
	return result, nil
}
