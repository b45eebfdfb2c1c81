//go:build kubernetes

package kubernetes

import (
	"archive/tar"
	"bytes"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/google/go-containerregistry/pkg/name"
	oci "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/static"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/types"

	"github.com/xdplb/xdplb/lab/labtest"
)

// These agree with testdata/kubeadm.yaml and testdata/node/etc.
const (
	repository  = "localhost/kubernetes/"
	etcdVersion = "3.4.23-0"
	pauseImage  = repository + "pause:lab"
)

// The image archives in the share.
const (
	nodeImages   = "node-images.tar"
	masterImages = "master-images.tar"
)

// kubernetesVersion returns the version that fetch.sh has put in a directory.
func kubernetesVersion(t *testing.T, directory string) string {
	return strings.TrimSpace(string(labtest.Must(os.ReadFile(filepath.Join(directory, "version")))(t)))
}

// writeImages makes images of the programs in a fetched directory, in place of those that kubeadm would pull.
func writeImages(t *testing.T, directory, share string) {
	t.Helper()
	kubernetesVersion := kubernetesVersion(t, directory)
	pause := baseImage(t)

	for archive, programs := range map[string]map[string]string{
		nodeImages: {"kube-proxy": kubernetesVersion},
		masterImages: {
			"etcd":                    etcdVersion,
			"kube-apiserver":          kubernetesVersion,
			"kube-controller-manager": kubernetesVersion,
			"kube-scheduler":          kubernetesVersion,
		},
	} {
		// kubeadm looks for the sandbox image under a tag of its own, which differs between its versions.
		images := map[name.Tag]oci.Image{tag(t, pauseImage): pause, tag(t, repository+"pause:3.10"): pause, tag(t, repository+"pause:3.10.1"): pause}
		for program, version := range programs {
			content := labtest.Must(os.ReadFile(filepath.Join(directory, "bin", program)))(t)
			images[tag(t, repository+program+":"+version)] = withLayer(t, pause, programLayer(t, program, content))
		}
		labtest.Check(t, tarball.MultiWriteToFile(filepath.Join(share, archive), images))
	}
}

// baseImage returns the sandbox image, on which all others build.
func baseImage(t *testing.T) oci.Image {
	base := labtest.Must(exec.CommandContext(t.Context(), "tar", "-c", "-C", fetched("base"), ".").Output())(t)
	pause := labtest.Must(mutate.ConfigFile(empty.Image, &oci.ConfigFile{
		OS:           "linux",
		Architecture: runtime.GOARCH,
		RootFS:       oci.RootFS{Type: "layers"},
		Config:       oci.Config{Env: []string{"PATH=/usr/local/bin:/usr/sbin:/usr/bin"}, Entrypoint: []string{"busybox", "sleep", "inf"}},
	}))(t)
	return withLayer(t, pause, base)
}

func tag(t *testing.T, image string) name.Tag { return labtest.Must(name.NewTag(image))(t) }

func withLayer(t *testing.T, image oci.Image, layer []byte) oci.Image {
	return labtest.Must(mutate.AppendLayers(image, static.NewLayer(layer, types.DockerUncompressedLayer)))(t)
}

func programLayer(t *testing.T, program string, content []byte) []byte {
	var layer bytes.Buffer
	writer := tar.NewWriter(&layer)
	labtest.Check(t, writer.WriteHeader(&tar.Header{Name: "usr/local/bin/" + program, Mode: 0o755, Size: int64(len(content))}))
	labtest.Must(writer.Write(content))(t)
	labtest.Check(t, writer.Close())
	return layer.Bytes()
}
