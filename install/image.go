package install

import (
	"bytes"
	"context"
	"debug/elf"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"strings"

	"github.com/xdplb/xdplb/internal/imagestore"
	"github.com/xdplb/xdplb/internal/podimage"
	"github.com/xdplb/xdplb/manifests"
)

// chooseImage keeps an image that the user named before, and moves a local one to this version.
func (r Request) chooseImage(installed file) string {
	if r.Image != "" {
		return r.Image
	}
	if image := manifests.ImageOf(installed.content); image != "" && !strings.HasPrefix(image, manifests.LocalRepository+":") {
		return image
	}
	return manifests.LocalImage(r.Version)
}

// planImage sees to it that the runtime has the pod's image, and returns its digest if it is made of this program.
//
// It refuses a pod that is not likely to start, since kubelet would stop a working agent for it. It only warns where
// the runtime may be set up later, or the user may know better.
func (r Request) planImage(plan *Plan, program []byte, installed file) (digest string, err error) {
	const (
		loadRemedy = "load xdplb-image.tar from `make image` into it, name an image in a registry with --image, or use --systemd"
		unchecked  = "the image %s is neither imported nor checked, and the pod can't start without it: %v; %s"
	)
	store, err := imagestore.Find(string(r.Root))
	if replacesImage := installed.exists && manifests.ImageOf(installed.content) != plan.Image; err != nil && replacesImage && r.Image == "" {
		return "", fmt.Errorf("the pod stays as it is, since its new image can't be imported: %w; start containerd, or load the image yourself and pass --image %s",
			err, plan.Image)
	}
	if err != nil {
		plan.warn(unchecked, plan.Image, err, "start containerd and install again as root, or use --systemd")
		return "", nil
	}
	isOwn := plan.Image == manifests.LocalImage(r.Version)
	entry, err := store.Lookup(context.Background(), plan.Image)
	if err != nil && isOwn && r.Image == "" {
		return "", fmt.Errorf("%s can't be given the pod's image: %w; mend that, use --systemd, or load the image yourself and pass --image %s",
			store.Runtime, err, plan.Image)
	}
	if err != nil {
		plan.warn(unchecked, plan.Image, err, "see to it that "+string(store.Runtime)+" has it")
		return "", nil
	}

	var obstacle error
	switch {
	case !isOwn:
		obstacle = fmt.Errorf("no registry has it; import it, or pass --image %s for this program's own", manifests.LocalImage(r.Version))
	case !store.CanImport():
		obstacle = errors.New("install can feed only containerd; " + loadRemedy)
	case !isStatic(program):
		obstacle = errors.New("this xdplb needs libraries that an image would lack; build it with `make build`, " + loadRemedy)
	default:
		return r.planImport(plan, program, store, entry)
	}
	switch {
	case entry.Present:
	case manifests.Pullable(plan.Image):
		plan.warn("%s lacks the image %s, so the pod starts only once kubelet has pulled it", store.Runtime, plan.Image)
	default:
		return "", fmt.Errorf("%s lacks the image %s, and %w", store.Runtime, plan.Image, obstacle)
	}
	return "", nil
}

func (r Request) planImport(plan *Plan, program []byte, store imagestore.Store, present imagestore.Entry) (digest string, err error) {
	image, err := podimage.New(r.Version, podimage.Program{Architecture: runtime.GOARCH, Content: program})
	if err != nil {
		return "", err
	}
	change := Change{Action: Keep, Path: image.Name, store: store}
	if present.Digest != image.Digest || !present.Pinned {
		change.Action = Import
		change.content, err = image.Archive()
	}
	// It goes first, so that no file has changed if the runtime refuses it.
	plan.Changes = slices.Insert(plan.Changes, 0, change)
	return image.Digest, err
}

func isStatic(program []byte) bool {
	parsed, err := elf.NewFile(bytes.NewReader(program))
	return err == nil && !slices.ContainsFunc(parsed.Progs, func(segment *elf.Prog) bool { return segment.Type == elf.PT_INTERP })
}
