package e2e

import (
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/lab/fleet"
	"github.com/xdplb/xdplb/lab/labtest"
)

// The new kernel and the starting agent both give signs of life, and neither has the old connections.
func TestAQuickRebootWithASlowAgentDoesNotKeepClientsWaiting(t *testing.T) {
	t.Parallel()
	tr := startTrial(t, nativeConfig)
	tr.next(2 * trialSecond)
	rebooted := tr.Except(tr.holder(fleet.VIP, tr.Nodes...))[0]

	labtest.Check(t, rebooted.PowerOff())
	labtest.Check(t, rebooted.Boot())
	awaitBeaconPort(t, rebooted)
	labtest.Check(t, rebooted.Agent.Freeze())

	tr.awaitResets(rebooted)
}

// awaitBeaconPort polls closely, so as to return before the agent has attached its dataplane.
func awaitBeaconPort(t *testing.T, node *fleet.Node) {
	t.Helper()
	sockets, bound := fmt.Sprintf("/proc/%d/net/udp6", node.Agent.PID()), fmt.Sprintf(":%04X ", config.EchoPort)
	for !strings.Contains(string(labtest.Must(os.ReadFile(sockets))(t)), bound) {
		time.Sleep(5 * time.Millisecond)
	}
}
