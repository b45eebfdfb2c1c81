package main

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/xdplb/xdplb/internal/archive"
	"github.com/xdplb/xdplb/internal/podimage"
)

const (
	maintainer  = "The xdplb authors <xdplb@localhost>"
	summary     = "virtual IP and load balancer for Kubernetes control planes"
	description = "xdplb gives the masters of a self-hosted cluster one address, spreads\n" +
		"connections over them in XDP, and fails over without breaking them."

	documentDirectory = "/usr/share/doc/xdplb"
	dataDirectory     = "/usr/share/xdplb" // since slim systems leave documents out
)

func (r release) packages() ([]archive.File, error) {
	var packages []archive.File
	for _, program := range r.programs {
		for _, pack := range []func(podimage.Program) (archive.File, error){r.tarball, r.debianPackage, r.rpmPackage} {
			packed, err := pack(program)
			if err != nil {
				return nil, err
			}
			packages = append(packages, packed)
		}
	}
	return packages, nil
}

func (r release) tarball(program podimage.Program) (archive.File, error) {
	stem := fmt.Sprintf("xdplb_%s_linux_%s", r.version, program.Architecture)
	files := slices.Concat(
		[]archive.File{fileOf(program), r.licence, r.schema}, r.monitoring,
		archive.Under("completions", r.completions.bash, r.completions.zsh, r.completions.fish),
	)
	content, err := archive.TarGzip(archive.Under(stem, files...)...)
	return archive.File{Name: stem + ".tar.gz", Content: content}, err
}

// installedFiles returns a package's files by their full paths. Distributions differ only in where zsh looks.
// There is no unit, and nothing starts: `xdplb install` decides how the agent runs.
func (r release) installedFiles(program podimage.Program, zshDirectory string) []archive.File {
	return slices.Concat(
		archive.Under("/usr/bin", fileOf(program)),
		archive.Under(documentDirectory, r.licence, r.schema),
		archive.Under(dataDirectory, append([]archive.File{r.schema}, r.monitoring...)...),
		archive.Under("/usr/share/bash-completion/completions", r.completions.bash),
		archive.Under(zshDirectory, r.completions.zsh),
		archive.Under("/usr/share/fish/vendor_completions.d", r.completions.fish),
	)
}

func fileOf(program podimage.Program) archive.File {
	return archive.File{Name: "xdplb", Content: program.Content, Executable: true}
}

var numbered = regexp.MustCompile(`^v?[0-9]`)

// packageVersion keeps the order of versions: to dpkg and rpm, only a tilde puts a pre-release before its release.
func packageVersion(version string) string {
	if !numbered.MatchString(version) {
		version = "0-" + version
	}
	return strings.ReplaceAll(strings.TrimPrefix(version, "v"), "-", "~")
}
