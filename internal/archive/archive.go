// Package archive makes archives whose bytes depend on nothing but their files.
package archive

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"errors"
	"fmt"
	"io/fs"
	"strings"
	"time"
)

// Epoch dates every file, so that when a release is built makes no difference. Some tools take zero for a fault.
var Epoch = time.Date(2000, time.January, 1, 0, 0, 0, 0, time.UTC)

// A File belongs to root.
type File struct {
	Name       string
	Content    []byte
	Executable bool
}

// Mode returns its permissions.
func (f File) Mode() fs.FileMode {
	if f.Executable {
		return 0o755
	}
	return 0o644
}

// Under returns the files, moved into a directory.
func Under(directory string, files ...File) []File {
	moved := make([]File, len(files))
	for i, f := range files {
		f.Name = directory + "/" + f.Name
		moved[i] = f
	}
	return moved
}

// Tar archives files as root's, each after the directories that lead to it.
func Tar(files ...File) ([]byte, error) {
	var archive bytes.Buffer
	writer := tar.NewWriter(&archive)
	written := map[string]bool{}
	for _, f := range files {
		path := ""
		for element := range strings.SplitAfterSeq(f.Name, "/") {
			if path += element; written[path] {
				continue
			}
			written[path] = true
			if err := writeEntry(writer, path, f); err != nil {
				return nil, fmt.Errorf("archive %s: %w", path, err)
			}
		}
	}
	err := writer.Close()
	return archive.Bytes(), err
}

// writeEntry writes f, or the directory at path on the way to it.
func writeEntry(writer *tar.Writer, path string, f File) error {
	header := &tar.Header{Typeflag: tar.TypeDir, Name: path, Mode: 0o755, ModTime: Epoch, Uname: "root", Gname: "root"}
	if path != f.Name {
		return writer.WriteHeader(header)
	}
	header.Typeflag, header.Size, header.Mode = tar.TypeReg, int64(len(f.Content)), int64(f.Mode())
	if err := writer.WriteHeader(header); err != nil {
		return err
	}
	_, err := writer.Write(f.Content)
	return err
}

// TarGzip is Tar, compressed.
func TarGzip(files ...File) ([]byte, error) {
	archive, err := Tar(files...)
	if err != nil {
		return nil, err
	}
	var compressed bytes.Buffer
	writer := gzip.NewWriter(&compressed)
	_, err = writer.Write(archive)
	err = errors.Join(err, writer.Close())
	return compressed.Bytes(), err
}

// Ar returns the outer archive of a Debian package.
func Ar(files ...File) []byte {
	archive := []byte("!<arch>\n")
	for _, f := range files {
		archive = fmt.Appendf(archive, "%-16s%-12d%-6d%-6d%-8s%-10d`\n", f.Name, Epoch.Unix(), 0, 0, "100644", len(f.Content))
		archive = append(archive, f.Content...)
		if len(archive)%2 != 0 {
			archive = append(archive, '\n')
		}
	}
	return archive
}
