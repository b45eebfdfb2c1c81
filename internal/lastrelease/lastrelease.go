// Package lastrelease gives tests the last release, which `make test-compat` builds from this repository's history.
package lastrelease

import (
	"os"
	"path/filepath"
	"testing"
)

// Path returns a file in the release's source tree. It skips the test if there is no such tree.
func Path(t testing.TB, name string) string {
	t.Helper()
	tree := os.Getenv("XDPLB_TEST_RELEASE")
	if tree == "" {
		t.Skip("needs the last release: run `make test-compat`")
	}
	return filepath.Join(tree, name)
}

// Binary returns the release's xdplb, or skips the test.
func Binary(t testing.TB) string {
	t.Helper()
	return Path(t, "bin/xdplb")
}
