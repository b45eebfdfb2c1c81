package install

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/google/renameio/v2"

	"github.com/xdplb/xdplb/internal/imagestore"
)

// Action is what happens to a file or an image.
type Action string

// The actions.
const (
	Keep    Action = "keep"
	Create  Action = "create"
	Replace Action = "replace"
	Remove  Action = "remove"
	Import  Action = "import"
)

// Change is an action on one file, or on the pod's image.
type Change struct {
	Action Action
	// Path includes the root. For an image it is the name.
	Path string

	content []byte
	mode    fs.FileMode
	store   imagestore.Store
}

const (
	secretMode  fs.FileMode = 0o600
	publicMode  fs.FileMode = 0o644
	programMode fs.FileMode = 0o755
)

// String says what is done, to which file.
func (c Change) String() string { return fmt.Sprintf("%-7s %s", c.Action, show(c.Path)) }

func apply(changes []Change, done func(Change)) error {
	for _, change := range changes {
		if err := change.apply(); err != nil {
			return err
		}
		done(change)
	}
	return nil
}

// apply makes the change. Neither a reader nor a power cut ever finds half a file.
func (c Change) apply() error {
	var err error
	switch c.Action {
	case Keep:
	case Create, Replace:
		err = c.write()
	case Remove:
		err = os.Remove(c.Path)
	case Import:
		if err := c.store.Import(context.Background(), c.Path, c.content); err != nil {
			return fmt.Errorf("import %s: %w; mend that and install again, or use --systemd", c.Path, err)
		}
	}
	return explain(err, string(c.Action), c.Path)
}

func (c Change) write() error {
	directory := filepath.Dir(c.Path)
	if err := os.MkdirAll(directory, 0o755); err != nil {
		return err
	}
	// The draft's name starts with a dot, so kubelet does not take it for a second pod.
	draft, err := renameio.NewPendingFile(c.Path, renameio.WithTempDir(directory), renameio.WithStaticPermissions(c.mode))
	if err != nil {
		return err
	}
	defer draft.Cleanup() //nolint:errcheck // A draft that is left over does no harm.
	if _, err := draft.Write(c.content); err != nil {
		return err
	}
	if c.Action == Replace {
		err = draft.CloseAtomicallyReplace()
	} else if err = draft.Sync(); err == nil {
		err = os.Link(draft.Name(), c.Path) // unlike a rename, this spares a key that has appeared since
	}
	if err != nil {
		return err
	}
	return syncDirectory(directory)
}

func syncDirectory(path string) error {
	directory, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(directory.Sync(), directory.Close())
}

// file is what is at a path now.
type file struct {
	path    string
	exists  bool
	content []byte
}

func readFile(path string) (file, error) {
	content, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return file{path: path}, nil
	}
	return file{path: path, exists: true, content: content}, explain(err, "read", path)
}

// checkRegular is for files that are read once to check and again to copy, which would find a pipe empty.
func checkRegular(path string) error {
	info, err := os.Stat(path)
	if err == nil && !info.Mode().IsRegular() {
		err = errors.New("not a regular file")
	}
	return explain(err, "read", path)
}

// become returns the change that gives f this content.
func (f file) become(content []byte, mode fs.FileMode) Change {
	change := Change{Action: Replace, Path: f.path, content: content, mode: mode}
	switch {
	case !f.exists:
		change.Action = Create
	case bytes.Equal(f.content, content):
		change.Action = Keep
	}
	return change
}

func explain(err error, verb, path string) error {
	if err == nil {
		return nil
	}
	if cause := errors.Unwrap(err); cause != nil {
		err = cause // which does not repeat the path
	}
	if errors.Is(err, fs.ErrPermission) {
		return fmt.Errorf("%s %s: %w; run as root", verb, show(path), err)
	}
	return fmt.Errorf("%s %s: %w", verb, show(path), err)
}
