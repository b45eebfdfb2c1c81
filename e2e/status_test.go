package e2e

import (
	"fmt"
	"io"
	"os"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/xdplb/xdplb/control/admin"
	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/lab"
	"github.com/xdplb/xdplb/lab/fleet"
	"github.com/xdplb/xdplb/lab/labtest"
	"github.com/xdplb/xdplb/lab/workload"
)

func TestStatusTellsServingFromDegradedAndDown(t *testing.T) {
	t.Parallel()
	c := startCluster(t, fleet.Config(config.AttachAuto))
	holder := c.holder(fleet.VIP, c.Nodes...)
	load := labtest.Must(workload.Start(c.Client, workload.Config{Target: fleet.API, Idle: 30}))(t)
	defer load.Stop() //nolint:errcheck // Its record does not matter.

	c.awaitView(holder, "all 30 connections, counted by the members that serve them", func(status admin.Status) bool {
		served := labtest.Must(load.Snapshot())(t).Sessions.Spread()
		for _, member := range status.VIPs[0].Members {
			if member.Connections != served[member.Hostname] {
				return false
			}
		}
		return true
	})
	c.awaitStatusPage(holder, 0, `^SERVING`, `key [0-9a-f]{6}`, `held by 10\.0\.0\.1\d for \d+s`, `10\.0\.0\.13 +direct +Ready`)

	labtest.Check(t, c.Nodes[2].Backend.SetReadyz(500))
	c.awaitStatusPage(holder, 2, `^DEGRADED: 10\.0\.0\.13 is not Ready`, `failing its check \(/readyz: 500.*\) for \d+s`, `Last changes.*backend not Ready: 10\.0\.0\.13`)

	c.succeed(c.Nodes[0], "drain", "--permanent")
	labtest.Check(t, c.Nodes[1].Agent.Kill())
	c.awaitStatusPage(c.Nodes[0], 2, `drained permanently`, `10\.0\.0\.11(:| direct) drained`, `10\.0\.0\.12(:| direct) no agent \(crashed or stopped\)`)
	labtest.Check(t, c.Nodes[1].StartAgent())

	for _, node := range c.Nodes {
		labtest.Check(t, node.Backend.Kill())
	}
	c.awaitStatusPage(holder, 3, `^DOWN`, `not listening`)
	c.awaitStatusPage(labtest.Must(c.AddNode(c.NextHost()))(t), 3, `^DOWN`, `no agent is running and no dataplane is loaded`)
}

// unwrapped undoes the line breaks and the columns of a page.
func unwrapped(page string) string { return strings.Join(strings.Fields(page), " ") }

// statusText returns all that `xdplb status` can say, on one line.
func (c cluster) statusText(node *fleet.Node) string {
	c.t.Helper()
	return unwrapped(labtest.Must(node.Xdplb(c.t.Context(), "status", "--all"))(c.t).Stdout)
}

// isPlainAndFits leaves a row of 80x24 for the prompt.
func isPlainAndFits(page string) bool {
	return strings.Count(page, "\n") < 24 && !regexp.MustCompile(`.{81}|\x1b`).MatchString(page)
}

func (c cluster) awaitStatusPage(node *fleet.Node, exitCode int, patterns ...string) {
	c.t.Helper()
	labtest.Eventually(c.t, func() error {
		result := labtest.Must(node.Xdplb(c.t.Context(), "status"))(c.t)
		for _, pattern := range patterns {
			if result.ExitCode != exitCode || !regexp.MustCompile(pattern).MatchString(unwrapped(result.Stdout)) || !isPlainAndFits(result.Stdout) {
				return fmt.Errorf("want exit code %d, %s, 80x24 and no colour; got %d:\n%s", exitCode, pattern, result.ExitCode, result.Stdout)
			}
		}
		return nil
	})
}

func TestStatusWatchesRatesAndColoursOnlyATerminal(t *testing.T) {
	t.Parallel()
	c := newCluster(t, fleet.Config(config.AttachAuto))
	node := labtest.Must(c.AddMaster())(t)
	c.settle(node)
	c.load(fleet.API)

	watch := labtest.Must(node.Host.Start(lab.Cmd(binary, "status", "--watch")))(t)
	labtest.Eventually(t, func() error {
		if !regexp.MustCompile(`SENT BACK\n.*10\.0\.0\.11 +[1-9]\d* +[1-9]`).MatchString(watch.Output()) {
			return fmt.Errorf("no rates in:\n%s", watch.Output())
		}
		return nil
	})
	labtest.Check(t, watch.Signal(syscall.SIGINT))
	if result := labtest.Must(watch.Wait(t.Context()))(t); result.ExitCode != 0 {
		t.Errorf("an interrupted watch exits with %d: %s", result.ExitCode, result.Stderr)
	}

	for noColor, wantColour := range map[string]bool{"": true, "1": false} {
		page := statusOnTerminal(t, node, "TERM=xterm", "NO_COLOR="+noColor)
		if !strings.Contains(page, "Ready") || strings.Contains(page, "\x1b[32mReady") != wantColour {
			t.Errorf("with NO_COLOR=%q a terminal gets %q", noColor, page)
		}
	}
}

func statusOnTerminal(t *testing.T, node *fleet.Node, env ...string) string {
	t.Helper()
	emulator := labtest.Must(os.OpenFile("/dev/ptmx", os.O_RDWR|unix.O_NOCTTY, 0))(t)
	defer emulator.Close()
	labtest.Check(t, unix.IoctlSetPointerInt(int(emulator.Fd()), unix.TIOCSPTLCK, 0))
	number := labtest.Must(unix.IoctlGetUint32(int(emulator.Fd()), unix.TIOCGPTN))(t)
	terminal := labtest.Must(os.OpenFile(fmt.Sprintf("/dev/pts/%d", number), os.O_RDWR|unix.O_NOCTTY, 0))(t)

	command := lab.Cmd("sh", "-c", `exec "$0" status >&3`, binary)
	command.Env, command.Files = env, []*os.File{terminal}
	labtest.Must(node.Run(t.Context(), command))(t)
	labtest.Check(t, terminal.Close())

	page, _ := io.ReadAll(emulator) // A terminal with no other end reads as an error, not as the end.
	return string(page)
}
