package labtest

import (
	"os"
	"os/exec"
	"testing"
)

// Require skips the test if err says that the machine lacks something. In CI it fails the test instead.
func Require(t testing.TB, what string, err error) {
	t.Helper()
	if err == nil {
		return
	}
	if os.Getenv("XDPLB_TEST_PRIVILEGED") == "1" && os.Getenv("CI") == "true" {
		t.Fatalf("CI must not skip this test, which needs %s: %v", what, err)
	}
	t.Skip("needs " + what)
}

// RequirePrograms is Require for programs in the PATH.
func RequirePrograms(t testing.TB, programs ...string) {
	t.Helper()
	for _, program := range programs {
		_, err := exec.LookPath(program)
		Require(t, program, err)
	}
}
