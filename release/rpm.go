package main

import (
	"bytes"
	"fmt"

	"github.com/google/rpmpack"
	"golang.org/x/sys/unix"

	"github.com/xdplb/xdplb/internal/archive"
	"github.com/xdplb/xdplb/internal/podimage"
)

var rpmArchitectures = map[string]string{"amd64": "x86_64", "arm64": "aarch64"}

func (r release) rpmPackage(program podimage.Program) (archive.File, error) {
	rpm, err := rpmpack.NewRPM(rpmpack.RPMMetaData{
		Name:        "xdplb",
		Epoch:       rpmpack.NoEpoch,
		Version:     packageVersion(r.version),
		Release:     "1",
		Arch:        rpmArchitectures[program.Architecture],
		Summary:     summary,
		Description: description,
		Licence:     "Apache-2.0",
		Packager:    maintainer,
		BuildHost:   "localhost",
		BuildTime:   archive.Epoch,
	})
	if err != nil {
		return archive.File{}, err
	}
	add := func(path string, mode uint, content []byte) {
		rpm.AddFile(rpmpack.RPMFile{Name: path, Body: content, Mode: mode, Owner: "root", Group: "root", MTime: uint32(archive.Epoch.Unix())})
	}
	// rpm removes only the directories that a package lists.
	add(documentDirectory, unix.S_IFDIR|0o755, nil)
	add(dataDirectory, unix.S_IFDIR|0o755, nil)
	for _, file := range r.installedFiles(program, "/usr/share/zsh/site-functions") {
		add(file.Name, uint(file.Mode()), file.Content)
	}

	var content bytes.Buffer
	err = rpm.Write(&content)
	return archive.File{Name: fmt.Sprintf("xdplb-%s.%s.rpm", rpm.FullVersion(), rpm.Arch), Content: content.Bytes()}, err
}
