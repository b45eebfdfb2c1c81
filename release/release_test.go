package main

import (
	"bytes"
	"crypto/rand"
	"io"
	"log"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	oci "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/validate"

	"github.com/xdplb/xdplb/internal/podimage"
	"github.com/xdplb/xdplb/lab/labtest"
)

var sample = release{
	version: "v1.2.3-rc.1+dirty",
	programs: []podimage.Program{
		{Architecture: "amd64", Content: []byte("the program for amd64")},
		{Architecture: "arm64", Content: []byte("the program for arm64")},
	},
}

func TestPushedImageHoldsEachArchitecturesProgram(t *testing.T) {
	t.Setenv("DOCKER_CONFIG", t.TempDir())
	server := httptest.NewServer(registry.New(registry.Logger(log.New(io.Discard, "", 0))))
	defer server.Close()
	repository := server.Listener.Addr().String() + "/xdplb"

	pushed := labtest.Must(sample.push(t.Context(), labtest.Must(sample.image())(t), repository))(t)
	if want := repository + ":v1.2.3-rc.1_dirty@sha256:"; !strings.HasPrefix(pushed, want) {
		t.Errorf("pushed %s, want %s...", pushed, want)
	}
	reference := labtest.Must(name.ParseReference(pushed))(t)
	for _, b := range sample.programs {
		platform := remote.WithPlatform(oci.Platform{OS: "linux", Architecture: b.Architecture})
		image := labtest.Must(remote.Image(reference, platform))(t)
		labtest.Check(t, validate.Image(image))
		if files := labtest.Must(io.ReadAll(mutate.Extract(image)))(t); !bytes.Contains(files, b.Content) {
			t.Errorf("the image for %s lacks its program", b.Architecture)
		}
	}
}

func TestOversizedImageIsRefused(t *testing.T) {
	incompressible := make([]byte, maxLayerSize)
	rand.Read(incompressible)
	_, err := release{programs: []podimage.Program{{Architecture: "amd64", Content: incompressible}}}.image()
	if err == nil || !strings.Contains(err.Error(), "over the limit") {
		t.Errorf("got %v", err)
	}
}

// requirePrinted runs each script beside the sample's packages. $repository has the sources.
func requirePrinted(t *testing.T, tool string, scripts map[string]string) {
	if _, err := exec.LookPath(tool); err != nil {
		t.Skip("needs " + tool)
	}
	r, repository := sample, labtest.Must(filepath.Abs(".."))(t)
	r.extras = labtest.Must(gatherExtras(repository))(t)
	directory, packages := t.TempDir(), labtest.Must(r.packages())(t)
	labtest.Check(t, save(directory, append(packages, checksums(packages))))

	for script, want := range scripts {
		cmd := exec.CommandContext(t.Context(), "sh", "-ec", script)
		cmd.Dir, cmd.Env = directory, append(os.Environ(), "repository="+repository)
		if got, err := cmd.CombinedOutput(); err != nil || string(got) != want {
			t.Errorf("%s: %v: got %q, want %q", script, err, got, want)
		}
	}
}

// checkUsr prints the program and the number of completions, and fails unless the data are those of the repository.
const checkUsr = `
	for name in alerts.yaml dashboard.json podmonitor.yaml prometheusrule.yaml config.schema.json; do cmp share/xdplb/$name "$repository/manifests/$name"; done
	test -x bin/xdplb; cat bin/xdplb; echo
	grep -l __complete share/bash-completion/completions/xdplb share/zsh/*/_xdplb share/fish/vendor_completions.d/xdplb.fish | wc -l`

func TestSystemToolsReadTheDebianPackageAndTheTarball(t *testing.T) {
	const deb = "xdplb_1.2.3~rc.1+dirty_arm64.deb"
	requirePrinted(t, "dpkg-deb", map[string]string{
		"sha256sum --check SHA256SUMS | grep -c OK":                                                  "6\n",
		"dpkg-deb --field " + deb + " Architecture":                                                  "arm64\n",
		"dpkg-deb --extract " + deb + " root; cd root/usr" + checkUsr:                                "the program for arm64\n3\n",
		"dpkg --compare-versions $(dpkg-deb -f " + deb + " Version) lt 1.2.3":                        "",
		"tar -xOf xdplb_*_linux_amd64.tar.gz --wildcards '*_amd64/xdplb'":                            "the program for amd64",
		"tar -tf xdplb_*_linux_amd64.tar.gz | grep -c 'alerts\\|dashboard\\|schema\\|completions/.'": "6\n",
	})
}

func TestRPMReadsItsPackage(t *testing.T) {
	const query = "rpm --dbpath $PWD/db --query --package xdplb-1.2.3~rc.1+dirty-1.aarch64.rpm --queryformat "
	requirePrinted(t, "rpm", map[string]string{
		query + "'%{NAME} %{EVR} %{ARCH}'":                                                           "xdplb 1.2.3~rc.1+dirty-1 aarch64",
		`rpm --eval "%{lua:print(rpm.vercmp('$(` + query + `%{VERSION})', '1.2.3'))}"`:               "-1\n",
		"rpm --dbpath $PWD/db --checksig *.rpm | grep -c 'digests OK'":                               "2\n",
		"mkdir root; cat xdplb-*.x86_64.rpm | rpm2archive - | tar -xzC root; cd root/usr" + checkUsr: "the program for amd64\n3\n",
	})
}
