// Package podimage makes the pod's OCI image, which holds the program and nothing else.
//
// It writes the few JSON documents itself, since a library for images would add megabytes to every agent.
package podimage

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"path"
	"strings"
	"time"

	"github.com/xdplb/xdplb/internal/archive"
	"github.com/xdplb/xdplb/manifests"
)

const (
	indexType    = "application/vnd.oci.image.index.v1+json"
	manifestType = "application/vnd.oci.image.manifest.v1+json"
	configType   = "application/vnd.oci.image.config.v1+json"
	layerType    = "application/vnd.oci.image.layer.v1.tar+gzip"
)

// A Program is xdplb for one architecture, statically linked.
type Program struct {
	Architecture string // Go, OCI and Debian agree on the names of the two that xdplb runs on
	Content      []byte
}

// An Image is an index with one manifest for each program.
type Image struct {
	Name   string
	Digest string
	// Layout has the files of an OCI image layout.
	Layout []archive.File
	// LargestLayer is the most that a node would pull, in bytes.
	LargestLayer int
}

type (
	descriptor struct {
		MediaType   string            `json:"mediaType"`
		Digest      string            `json:"digest"`
		Size        int               `json:"size"`
		Platform    platform          `json:"platform,omitzero"`
		Annotations map[string]string `json:"annotations,omitempty"`
	}
	platform struct {
		OS           string `json:"os"`
		Architecture string `json:"architecture"`
	}
	// A listing is an index, which has Manifests, or a manifest, which has the rest.
	listing struct {
		SchemaVersion int          `json:"schemaVersion"`
		MediaType     string       `json:"mediaType"`
		Manifests     []descriptor `json:"manifests,omitempty"`
		Config        descriptor   `json:"config,omitzero"`
		Layers        []descriptor `json:"layers,omitempty"`
	}
	configuration struct {
		platform
		Created time.Time `json:"created"`
		RootFS  struct {
			Type    string   `json:"type"`
			DiffIDs []string `json:"diff_ids"`
		} `json:"rootfs"`
		Config struct {
			Entrypoint, Env []string
			Labels          map[string]string
		} `json:"config"`
	}
)

// New returns the image of a version, under the name that the pod has by default.
func New(version string, programs ...Program) (Image, error) {
	image := Image{Name: manifests.LocalImage(version)}
	index := listing{SchemaVersion: 2, MediaType: indexType}
	for _, program := range programs {
		manifest, err := image.addProgram(version, program)
		if err != nil {
			return Image{}, fmt.Errorf("image for %s: %w", program.Architecture, err)
		}
		index.Manifests = append(index.Manifests, manifest)
	}
	named := image.addBlob(indexType, encode(index))
	named.Annotations = map[string]string{"io.containerd.image.name": image.Name, "org.opencontainers.image.ref.name": image.Name}
	image.Digest = named.Digest
	image.Layout = append(image.Layout,
		archive.File{Name: "index.json", Content: encode(listing{SchemaVersion: 2, MediaType: indexType, Manifests: []descriptor{named}})},
		archive.File{Name: "oci-layout", Content: []byte(`{"imageLayoutVersion":"1.0.0"}`)},
	)
	return image, nil
}

// Archive returns what `ctr images import` reads.
func (i *Image) Archive() ([]byte, error) { return archive.Tar(i.Layout...) }

func (i *Image) addProgram(version string, program Program) (descriptor, error) {
	file := archive.File{Name: manifests.ImageBinary[1:], Content: program.Content, Executable: true}
	plain, err := archive.Tar(file)
	if err != nil {
		return descriptor{}, err
	}
	compressed, err := archive.TarGzip(file)
	if err != nil {
		return descriptor{}, err
	}
	i.LargestLayer = max(i.LargestLayer, len(compressed))

	cfg := configuration{platform: platform{OS: "linux", Architecture: program.Architecture}, Created: archive.Epoch}
	cfg.RootFS.Type, cfg.RootFS.DiffIDs = "layers", []string{digestOf(plain)}
	cfg.Config.Entrypoint = []string{manifests.ImageBinary}
	cfg.Config.Env = []string{"PATH=" + path.Dir(manifests.ImageBinary)}
	cfg.Config.Labels = map[string]string{
		"org.opencontainers.image.title":    "xdplb",
		"org.opencontainers.image.version":  version,
		"org.opencontainers.image.licenses": "Apache-2.0",
	}
	manifest := i.addBlob(manifestType, encode(listing{
		SchemaVersion: 2,
		MediaType:     manifestType,
		Config:        i.addBlob(configType, encode(cfg)),
		Layers:        []descriptor{i.addBlob(layerType, compressed)},
	}))
	manifest.Platform = cfg.platform
	return manifest, nil
}

func (i *Image) addBlob(mediaType string, content []byte) descriptor {
	digest := digestOf(content)
	i.Layout = append(i.Layout, archive.File{Name: "blobs/" + strings.Replace(digest, ":", "/", 1), Content: content})
	return descriptor{MediaType: mediaType, Digest: digest, Size: len(content)}
}

func digestOf(content []byte) string { return fmt.Sprintf("sha256:%x", sha256.Sum256(content)) }

func encode[Document listing | configuration](document Document) []byte {
	text, _ := json.Marshal(document) // Neither type has a value that JSON lacks.
	return text
}
