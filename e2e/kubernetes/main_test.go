//go:build kubernetes

package kubernetes

import (
	"flag"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"text/template"

	"github.com/xdplb/xdplb/lab"
	"github.com/xdplb/xdplb/lab/labtest"
)

var (
	fetchedDirectory = flag.String("fetched", "", "full path of the `directory` that fetch.sh filled")
	releaseDirectory = flag.String("release", "", "full path of the `directory` with the image and the Debian package")
	holdOnFailure    = flag.Bool("hold", false, "keep a cluster whose test has failed until an interrupt, and print how to enter its nodes")
)

// The files of a release.
const (
	debianPackage = "xdplb_*_" + runtime.GOARCH + ".deb"
	imageArchive  = "xdplb-image.tar"
)

func TestMain(m *testing.M) {
	lab.Main()
	m.Run()
}

func fetched(path ...string) string { return filepath.Join(*fetchedDirectory, filepath.Join(path...)) }

// released returns the content of the one file of the release that matches pattern.
func released(t *testing.T, pattern string) string {
	t.Helper()
	paths := labtest.Must(filepath.Glob(filepath.Join(*releaseDirectory, pattern)))(t)
	if len(paths) != 1 {
		t.Fatalf("the release has %d files like %s, not one; run `make test-kubernetes`", len(paths), pattern)
	}
	return string(labtest.Must(os.ReadFile(paths[0]))(t))
}

// render returns a template in testdata, filled with data.
func render[Data any](t *testing.T, name string, data Data) string {
	t.Helper()
	var text strings.Builder
	labtest.Check(t, labtest.Must(template.ParseFiles(filepath.Join("testdata", name)))(t).Execute(&text, data))
	return text.String()
}
