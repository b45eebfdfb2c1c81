package main

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"

	"github.com/xdplb/xdplb/internal/archive"
	"github.com/xdplb/xdplb/internal/podimage"
)

// release is the program for each architecture, and the files that are shipped beside it.
type release struct {
	version  string
	programs []podimage.Program
	extras
}

var validVersion = regexp.MustCompile(`^[a-zA-Z0-9][a-zA-Z0-9.+-]{0,99}$`)

func compile(ctx context.Context, version string, architectures []string) (release, error) {
	if !validVersion.MatchString(version) {
		return release{}, fmt.Errorf("%q is not a version; give one such as VERSION=v1.2.3", version)
	}
	shipped, err := gatherExtras(".")
	if err != nil {
		return release{}, err
	}
	r := release{version: version, extras: shipped}
	for _, architecture := range architectures {
		content, err := goBuild(ctx, version, architecture)
		if err != nil {
			return release{}, fmt.Errorf("build for %q: %w", architecture, err)
		}
		r.programs = append(r.programs, podimage.Program{Architecture: architecture, Content: content})
	}
	return r, nil
}

func goBuild(ctx context.Context, version, architecture string) ([]byte, error) {
	if architecture != "amd64" && architecture != "arm64" {
		return nil, errors.New("xdplb runs on amd64 and arm64")
	}
	scratch, err := os.MkdirTemp("", "xdplb-release-")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(scratch)

	output := filepath.Join(scratch, "xdplb")
	cmd := exec.CommandContext(ctx, "go", "build", "-trimpath", "-o", output,
		"-ldflags=-s -w -X github.com/xdplb/xdplb/control/version.release="+version, "./cmd/xdplb")
	cmd.Env = append(os.Environ(), "CGO_ENABLED=0", "GOOS=linux", "GOARCH="+architecture, "GOAMD64=v1", "GOARM64=v8.0")
	cmd.Stderr = os.Stderr
	if err := cmd.Run(); err != nil {
		return nil, err
	}
	return os.ReadFile(output)
}

// checksums returns a list that `sha256sum --check` reads.
func checksums(files []archive.File) archive.File {
	sums := archive.File{Name: "SHA256SUMS"}
	for _, f := range files {
		sums.Content = fmt.Appendf(sums.Content, "%x  %s\n", sha256.Sum256(f.Content), f.Name)
	}
	return sums
}

func save(directory string, files []archive.File) error {
	for _, f := range files {
		path := filepath.Join(directory, f.Name)
		if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
			return err
		}
		if err := os.WriteFile(path, f.Content, f.Mode()); err != nil {
			return err
		}
	}
	return nil
}
