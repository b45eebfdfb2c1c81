package e2e

import (
	"bytes"
	"os"
	"testing"

	"github.com/xdplb/xdplb/lab/labtest"
)

// Most of the binary is in an agent's RSS. Once anything can call a method by a name that is
// computed, as text/template does, the linker keeps every exported method: almost 3 MiB.
func TestBinaryHasNoUnusedMethods(t *testing.T) {
	t.Parallel()
	labtest.RequireRoot(t) // Without it no binary is built.
	program := labtest.Must(os.ReadFile(binary))(t)
	// Functions' names are kept for stack traces, even in a stripped binary.
	for function, called := range map[string]bool{"cobra.(*Command).ExecuteC": true, "cobra.(*Command).SetUsageTemplate": false} {
		if linked := bytes.Contains(program, []byte(function)); linked != called {
			t.Errorf("%q is linked: %t; `go build -ldflags=-dumpdep` shows why, as <ReflectMethod>", function, linked)
		}
	}
}
