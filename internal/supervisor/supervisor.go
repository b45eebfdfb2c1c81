// Package supervisor asks whatever should be running the agent, the kubelet or systemd, why there is none.
// It changes nothing. What it quotes from logs and programs is made safe to print.
package supervisor

import (
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/xdplb/xdplb/control/printable"
)

const (
	podPath  = "/etc/kubernetes/manifests/xdplb.yaml"
	unitPath = "/etc/systemd/system/xdplb.service"

	// askTimeout is for a runtime or a systemd that is itself the trouble.
	askTimeout   = 2 * time.Second
	maxQuoteSize = 200
)

// An Absence is why a host has no agent.
type Absence struct {
	// Installed says that a static pod or a unit should be running one.
	Installed bool
	// Overdue says that it has had its chance to, as it has not before `kubeadm init` or `systemctl enable`.
	Overdue bool
	// State is how that pod or unit stands, and Remedy what to do or where to read on.
	State, Remedy string
}

func (a Absence) String() string { return a.State + "; " + a.Remedy }

// OrCleanup is for a host that still has a dataplane. Unless an agent is meant to return, that may be left over.
func (a Absence) OrCleanup() Absence {
	if !a.Installed {
		a.Remedy += ", or remove the dataplane with `xdplb cleanup`"
	}
	return a
}

// Explain is for a host on which no agent answers.
func Explain(ctx context.Context) Absence { return host{root: "/", run: run}.explain(ctx) }

// A host has its files under root, and runs programs for their output.
type host struct {
	root string
	run  func(ctx context.Context, program string, args ...string) ([]byte, error)
}

func run(ctx context.Context, program string, args ...string) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, askTimeout)
	defer cancel()
	command := exec.CommandContext(ctx, program, args...)
	command.WaitDelay = askTimeout
	return command.Output()
}

func (h host) path(path string) string { return filepath.Join(h.root, path) }

func (h host) explain(ctx context.Context) Absence {
	_, podErr := os.Stat(h.path(podPath))
	_, unitErr := os.Stat(h.path(unitPath))
	switch {
	case podErr == nil:
		return h.explainPod(ctx)
	case unitErr == nil:
		return h.explainUnit(ctx)
	case os.IsPermission(podErr):
		return Absence{State: "only root can tell whether a static pod is installed", Remedy: "use sudo"}
	default:
		return Absence{State: "no static pod or unit is installed", Remedy: "run `xdplb install`, or start an agent with `xdplb run`"}
	}
}

// lastWords quotes the line with which a log's last agent failed, or else the log's last line.
func lastWords(lines []string) string {
	lines = slices.DeleteFunc(lines, func(line string) bool { return strings.TrimSpace(line) == "" })
	if len(lines) == 0 {
		return ""
	}
	words := lines[len(lines)-1]
	for _, line := range slices.Backward(lines) {
		if strings.Contains(line, "agent started") {
			break
		}
		if strings.HasPrefix(line, "xdplb: ") || strings.HasPrefix(line, "panic: ") || strings.HasPrefix(line, "fatal error: ") {
			words = line
			break
		}
	}
	return `, and last logged "` + quote(strings.ReplaceAll(words, "\t", " ")) + `"`
}

func quote(text string) string { return printable.Line(strings.TrimSpace(text), maxQuoteSize) }
