package compat

import (
	"slices"
	"strings"
	"testing"

	"golang.org/x/exp/apidiff"
	"golang.org/x/tools/go/packages"

	"github.com/xdplb/xdplb/internal/lastrelease"
	"github.com/xdplb/xdplb/lab/labtest"
)

// It runs the compiler, so `make test-compat` runs it as the user.
func TestGoAPIIsCompatible(t *testing.T) {
	released, now := publicAPI(t, lastrelease.Path(t, ".")), publicAPI(t, "../..")
	for _, change := range apidiff.ModuleChanges(released, now).Changes {
		if !change.Compatible {
			t.Error(change.Message)
		}
	}
}

// publicAPI loads the packages of a source tree that another module could import.
func publicAPI(t *testing.T, tree string) *apidiff.Module {
	t.Helper()
	config := &packages.Config{Context: t.Context(), Dir: tree, Mode: packages.NeedName | packages.NeedTypes}
	module := &apidiff.Module{Path: "github.com/xdplb/xdplb"}
	for _, pkg := range labtest.Must(packages.Load(config, "./..."))(t) {
		if len(pkg.Errors) > 0 {
			t.Fatalf("%s in %s: %v", pkg.PkgPath, tree, pkg.Errors)
		}
		if pkg.Name != "main" && !slices.Contains(strings.Split(pkg.PkgPath, "/"), "internal") {
			module.Packages = append(module.Packages, pkg.Types)
		}
	}
	if len(module.Packages) == 0 {
		t.Fatalf("%s has no public package", tree)
	}
	return module
}
