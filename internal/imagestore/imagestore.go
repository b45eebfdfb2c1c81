// Package imagestore lists the images of the node's container runtime, and gives containerd new ones.
// It runs their command-line clients, which keeps gRPC out of the binary.
package imagestore

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xdplb/xdplb/control/printable"
)

const (
	listPatience   = 20 * time.Second
	importPatience = 2 * time.Minute

	// pinLabel keeps kubelet from deleting the image when the disk fills.
	pinLabel = "io.cri-containerd.pinned=pinned"
)

// Runtime is a container runtime's name.
type Runtime string

// The runtimes that kubeadm knows.
const (
	Containerd Runtime = "containerd"
	CRIO       Runtime = "CRI-O"
	Docker     Runtime = "Docker"
)

// A Store is where a runtime keeps its images.
type Store struct {
	Runtime Runtime
	socket  string
}

// usual has containerd last, because Docker brings it to machines whose kubelet uses another.
var usual = []Store{{CRIO, "/run/crio/crio.sock"}, {Docker, "/run/cri-dockerd.sock"}, {Containerd, "/run/containerd/containerd.sock"}}

// Find returns the store of the runtime whose socket is under root.
func Find(root string) (Store, error) {
	for _, store := range usual {
		store.socket = filepath.Join(root, store.socket)
		if unix.Access(store.socket, unix.W_OK) == nil {
			return store, nil
		}
	}
	return Store{}, errors.New("there is no socket of containerd, CRI-O or cri-dockerd that this user may open")
}

// An Entry is what a store has under a name. Only containerd gives more than Present.
type Entry struct {
	Present bool
	Digest  string
	Pinned  bool
}

// Lookup returns the entry for an image, named as in a pod.
func (s Store) Lookup(ctx context.Context, image string) (Entry, error) {
	ctx, cancel := context.WithTimeout(ctx, listPatience)
	defer cancel()
	if s.Runtime == Containerd {
		return s.lookupWithCtr(ctx, fullName(image))
	}
	return s.lookupWithCrictl(ctx, fullName(image))
}

func (s Store) lookupWithCtr(ctx context.Context, name string) (Entry, error) {
	table, err := s.ctr(ctx, nil, "list")
	for row := range strings.Lines(string(table)) {
		// The columns are the name, the type, the digest, some others, and the labels.
		if cells := strings.Fields(row); len(cells) > 3 && cells[0] == name {
			labels := strings.Split(cells[len(cells)-1], ",")
			return Entry{Present: true, Digest: cells[2], Pinned: slices.Contains(labels, pinLabel)}, nil
		}
	}
	return Entry{}, err
}

func (s Store) lookupWithCrictl(ctx context.Context, name string) (Entry, error) {
	endpoint := "unix://" + s.socket
	printed, err := run(ctx, nil, "crictl", "--runtime-endpoint", endpoint, "--image-endpoint", endpoint, "images", "--output", "json")
	if err != nil {
		return Entry{}, err
	}
	var list struct {
		Images []struct{ RepoTags, RepoDigests []string }
	}
	if err := json.Unmarshal(printed, &list); err != nil {
		return Entry{}, fmt.Errorf("crictl's list of images: %w", err)
	}
	for _, image := range list.Images {
		if slices.ContainsFunc(slices.Concat(image.RepoTags, image.RepoDigests), func(known string) bool { return fullName(known) == name }) {
			return Entry{Present: true}, nil
		}
	}
	return Entry{}, nil
}

// CanImport reports whether Import works with this runtime.
func (s Store) CanImport() bool { return s.Runtime == Containerd }

// Import adds the image in an OCI archive, which gives it that name, and pins it.
func (s Store) Import(ctx context.Context, name string, archive []byte) error {
	ctx, cancel := context.WithTimeout(ctx, importPatience)
	defer cancel()
	if _, err := s.ctr(ctx, archive, "import", "-"); err != nil {
		return err
	}
	_, err := s.ctr(ctx, nil, "label", name, pinLabel)
	return err
}

func (s Store) ctr(ctx context.Context, input []byte, args ...string) ([]byte, error) {
	return run(ctx, input, "ctr", append([]string{"--address", s.socket, "--namespace", "k8s.io", "images"}, args...)...)
}

func run(ctx context.Context, input []byte, program string, args ...string) ([]byte, error) {
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Stdin = bytes.NewReader(input)
	output, err := cmd.Output()
	if failure, ran := errors.AsType[*exec.ExitError](err); ran {
		return nil, fmt.Errorf("%s: %w: %s", program, err, printable.Line(string(bytes.TrimSpace(failure.Stderr)), 512))
	}
	return output, err
}

// fullName spells out what a runtime assumes of a short name. A digest takes the place of a tag.
func fullName(image string) string {
	name, digest, hasDigest := strings.Cut(image, "@")
	registry, path, hasSlash := strings.Cut(name, "/")
	if !hasSlash || registry != "localhost" && !strings.ContainsAny(registry, ".:") {
		registry, path = "docker.io", name
	}
	if registry == "docker.io" && !strings.Contains(path, "/") {
		path = "library/" + path
	}
	repository, tag, hasTag := strings.Cut(path, ":")
	switch {
	case hasDigest:
		return registry + "/" + repository + "@" + digest
	case !hasTag:
		tag = "latest"
	}
	return registry + "/" + repository + ":" + tag
}
