package main

import (
	"context"
	"fmt"
	"os"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	oci "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/remote"

	"github.com/xdplb/xdplb/internal/podimage"
	"github.com/xdplb/xdplb/manifests"
)

// maxLayerSize bounds what a node pulls, in bytes.
const maxLayerSize = 10_000_000

// image returns the one image for all architectures.
func (r release) image() (podimage.Image, error) {
	image, err := podimage.New(r.version, r.programs...)
	if err == nil && image.LargestLayer > maxLayerSize {
		err = fmt.Errorf("the image has %d bytes compressed, over the limit of %d; look for a heavy new dependency",
			image.LargestLayer, maxLayerSize)
	}
	return image, err
}

// push returns the name and digest that the image has in the registry.
func (r release) push(ctx context.Context, image podimage.Image, repository string) (string, error) {
	// Strict, because a name without a registry would otherwise go to a public one.
	target, err := name.NewRepository(repository, name.StrictValidation)
	if err != nil {
		return "", fmt.Errorf("%w; name a repository without a tag, such as registry.example.com/xdplb", err)
	}
	scratch, err := os.MkdirTemp("", "xdplb-image-")
	if err != nil {
		return "", err
	}
	defer os.RemoveAll(scratch)
	index, err := unpack(image, scratch)
	if err != nil {
		return "", err
	}

	tag := target.Tag(manifests.Tag(r.version))
	if err := remote.WriteIndex(tag, index, remote.WithContext(ctx), remote.WithAuthFromKeychain(authn.DefaultKeychain)); err != nil {
		return "", fmt.Errorf("push %s: %w", tag, err)
	}
	return tag.String() + "@" + image.Digest, nil
}

// unpack returns the image as an index that is read from directory.
func unpack(image podimage.Image, directory string) (oci.ImageIndex, error) {
	if err := save(directory, image.Layout); err != nil {
		return nil, err
	}
	digest, err := oci.NewHash(image.Digest)
	if err != nil {
		return nil, err
	}
	names, err := layout.ImageIndexFromPath(directory)
	if err != nil {
		return nil, err
	}
	return names.ImageIndex(digest)
}
