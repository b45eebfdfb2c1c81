// Command release builds what users install: the OCI image, the tarballs and the Debian and RPM packages.
// It runs in the repository's root, needs only Go, and makes the same bytes from the same commit and Go version.
package main

import (
	"context"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"strings"

	"github.com/xdplb/xdplb/control/version"
	"github.com/xdplb/xdplb/internal/archive"
)

type options struct {
	version       string
	architectures []string
	directory     string
	packages      bool
	repository    string
}

func main() {
	var o options
	flag.StringVar(&o.version, "version", "", "the release's `version` (default: the commit's)")
	flag.StringVar(&o.directory, "out", "dist", "`directory` for the results")
	flag.BoolVar(&o.packages, "packages", false, "also build tarballs, Debian and RPM packages, and checksums")
	flag.StringVar(&o.repository, "push", "", "`repository` to push the image to, with the credentials of docker or podman")
	architectures := flag.String("arch", "amd64,arm64", "`list` of architectures")
	flag.Parse()
	o.architectures = strings.Split(*architectures, ",")
	if o.version == "" {
		o.version = version.String()
	}

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	err := run(ctx, o)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "release:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, o options) error {
	r, err := compile(ctx, o.version, o.architectures)
	if err != nil {
		return err
	}
	image, err := r.image()
	if err != nil {
		return err
	}
	packed, err := image.Archive()
	if err != nil {
		return err
	}
	artifacts := []archive.File{{Name: "xdplb-image.tar", Content: packed}}
	if o.packages {
		packages, err := r.packages()
		if err != nil {
			return err
		}
		artifacts = append(artifacts, packages...)
		artifacts = append(artifacts, checksums(artifacts))
	}
	if err := save(o.directory, artifacts); err != nil {
		return err
	}
	for _, artifact := range artifacts {
		fmt.Println(filepath.Join(o.directory, artifact.Name))
	}
	if o.repository == "" {
		return nil
	}
	pushed, err := r.push(ctx, image, o.repository)
	if err == nil {
		fmt.Println(pushed)
	}
	return err
}
