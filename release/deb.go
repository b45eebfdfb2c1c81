package main

import (
	"fmt"
	"strings"

	"github.com/xdplb/xdplb/internal/archive"
	"github.com/xdplb/xdplb/internal/podimage"
)

const debianControl = `Package: xdplb
Version: %s
Architecture: %s
Maintainer: ` + maintainer + `
Installed-Size: %d
Section: net
Priority: optional
Description: ` + summary + `
 %s
`

func (r release) debianPackage(program podimage.Program) (archive.File, error) {
	version, kibibytes := packageVersion(r.version), len(program.Content)>>10
	fields := fmt.Appendf(nil, debianControl, version, program.Architecture, kibibytes, strings.ReplaceAll(description, "\n", "\n "))
	control, err := archive.TarGzip(archive.File{Name: "./control", Content: fields})
	if err != nil {
		return archive.File{}, err
	}
	files := r.installedFiles(program, "/usr/share/zsh/vendor-completions")
	for i := range files {
		files[i].Name = "." + files[i].Name
	}
	data, err := archive.TarGzip(files...)
	if err != nil {
		return archive.File{}, err
	}
	return archive.File{
		Name: fmt.Sprintf("xdplb_%s_%s.deb", version, program.Architecture),
		Content: archive.Ar(
			archive.File{Name: "debian-binary", Content: []byte("2.0\n")},
			archive.File{Name: "control.tar.gz", Content: control},
			archive.File{Name: "data.tar.gz", Content: data},
		),
	}, nil
}
