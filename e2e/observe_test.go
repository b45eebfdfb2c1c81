package e2e

import (
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/mdlayher/arp"

	"github.com/xdplb/xdplb/control/admin"
	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/lab"
	"github.com/xdplb/xdplb/lab/fleet"
	"github.com/xdplb/xdplb/lab/labtest"
	"github.com/xdplb/xdplb/loader/table"
)

// nativeConfig serves the tests that do not depend on the attach mode.
var nativeConfig = fleet.Config(config.AttachNative)

// inEachAttachMode runs a test once for each, in parallel.
func inEachAttachMode(t *testing.T, test func(*testing.T, config.Attach)) {
	t.Parallel()
	for _, mode := range labtest.Variants(t, config.AttachNative, config.AttachGeneric, config.AttachTC) {
		t.Run(string(mode), func(t *testing.T) {
			t.Parallel()
			test(t, mode)
		})
	}
}

// succeed runs an xdplb command that must work, and returns its output.
func (c cluster) succeed(node *fleet.Node, args ...string) string {
	c.t.Helper()
	result := labtest.Must(node.Xdplb(c.t.Context(), args...))(c.t)
	if result.ExitCode != 0 {
		c.t.Fatalf("xdplb %v on %s: %+v", args, node.Name(), result)
	}
	return result.Stdout
}

// awaitView waits until a node's agent reports what is wanted.
func (c cluster) awaitView(node *fleet.Node, want string, holds func(admin.Status) bool) {
	c.t.Helper()
	labtest.Eventually(c.t, func() error {
		status, err := node.Status(c.t.Context())
		if err == nil && (!status.Agent || len(status.VIPs) == 0 || !holds(status)) {
			err = fmt.Errorf("want %s on %s: %+v, warning %q", want, node.Name(), status.VIPs, status.Warnings)
		}
		return err
	})
}

// awaitSeenAs waits until each observer has the subject's backend in a state.
func (c cluster) awaitSeenAs(state table.State, subject *fleet.Node, observers ...*fleet.Node) {
	c.t.Helper()
	for _, observer := range observers {
		c.awaitView(observer, subject.Name()+" "+string(state), func(status admin.Status) bool {
			for _, service := range status.VIPs[0].Services {
				for _, backend := range service.Backends {
					if backend.Member.Addr == subject.Addr() {
						return backend.State == state
					}
				}
			}
			return false
		})
	}
}

func (c cluster) awaitWarningAbout(node *fleet.Node, text string) {
	c.t.Helper()
	c.awaitView(node, "a warning about "+text, func(status admin.Status) bool {
		return strings.Contains(strings.Join(status.Warnings, "\n"), text)
	})
}

// cachedAs returns nil if the neighbour would send the VIP's traffic to the host.
func cachedAs(neighbour, host *lab.Host) error {
	mac, err := neighbour.Neighbor(fleet.VIP)
	if err == nil && !slices.Equal(mac, host.MAC()) {
		err = fmt.Errorf("%s has the VIP at %v, and %s is at %v", neighbour.Name(), mac, host.Name(), host.MAC())
	}
	return err
}

// answeredOnlyBy asks who has the VIP, and returns nil if the host replies and no other does.
func (c cluster) answeredOnlyBy(host *lab.Host) error {
	var repliers []string
	err := c.Client.Do(func() error {
		device, err := net.InterfaceByName(c.Client.NIC(0).Name())
		if err != nil {
			return err
		}
		asker, err := arp.Dial(device)
		if err != nil {
			return err
		}
		defer asker.Close()

		err = errors.Join(asker.Request(fleet.VIP), asker.SetReadDeadline(time.Now().Add(50*time.Millisecond)))
		for err == nil {
			var reply *arp.Packet
			if reply, _, err = asker.Read(); err == nil && reply.SenderIP == fleet.VIP && reply.TargetIP == c.Client.Addr() {
				repliers = append(repliers, reply.SenderHardwareAddr.String())
			}
		}
		if errors.Is(err, os.ErrDeadlineExceeded) {
			return nil
		}
		return err
	})
	if err == nil && !slices.Equal(slices.Compact(repliers), []string{host.MAC().String()}) {
		err = fmt.Errorf("ARP is answered by %v, and %s is at %v", repliers, host.Name(), host.MAC())
	}
	return err
}

func expectMentions(t *testing.T, text string, phrases ...string) {
	t.Helper()
	for _, phrase := range phrases {
		if !strings.Contains(text, phrase) {
			t.Errorf("want %q in:\n%s", phrase, text)
		}
	}
}
