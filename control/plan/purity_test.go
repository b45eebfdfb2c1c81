package plan_test

import (
	"go/ast"
	"go/parser"
	"go/token"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// pure lists the packages that the planner may import, with the names that it may use if not all.
var pure = map[string][]string{
	`"cmp"`: nil, `"maps"`: nil, `"net/netip"`: nil, `"slices"`: nil, `"encoding/json"`: nil,
	`"fmt"`:  {"Errorf", "Sprintf"},
	`"time"`: {"Time", "Duration", "Millisecond", "Second", "Minute", "Hour"},

	`"golang.org/x/time/rate"`: {"Limiter", "NewLimiter", "Every"},

	`"github.com/xdplb/xdplb/loader/table"`: nil,
	`"github.com/xdplb/xdplb/control/config"`: {
		"Config", "VIP", "Service", "Priority", "Forwarding", "ForwardingNone", "ForwardingDirect", "ForwardingTunnel", "ForwardingNAT",
		"RoleClient", "Check", "ConflictClaim", "CheckTCP", "OtherPortsDrop", "MaxServices", "MaxVIPs",
		"AnnounceBy", "AnnounceByARP", "AnnounceByNotify", "Notify", "RouteTable", "DefaultProbeInterval",
	},
}

func TestPlannerHasNoIOGoroutinesOrClock(t *testing.T) {
	paths, _ := filepath.Glob("*.go")
	paths = slices.DeleteFunc(paths, func(path string) bool { return strings.HasSuffix(path, "_test.go") })
	if len(paths) == 0 {
		t.Fatal("no source files")
	}
	files := token.NewFileSet()
	for _, path := range paths {
		file, err := parser.ParseFile(files, path, nil, parser.SkipObjectResolution)
		if err != nil {
			t.Fatal(err)
		}
		for node := range ast.Preorder(file) {
			if !isPure(node) {
				t.Errorf("%s: this is not known to be pure", files.Position(node.Pos()))
			}
		}
	}
}

func isPure(node ast.Node) bool {
	switch node := node.(type) {
	case *ast.GoStmt:
		return false
	case *ast.ImportSpec:
		_, allowed := pure[node.Path.Value]
		return allowed && node.Name == nil
	case *ast.SelectorExpr:
		qualifier, qualified := node.X.(*ast.Ident)
		for path, names := range pure {
			if qualified && names != nil && filepath.Base(strings.Trim(path, `"`)) == qualifier.Name {
				return slices.Contains(names, node.Sel.Name)
			}
		}
	}
	return true
}
