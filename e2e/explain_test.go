package e2e

import (
	"fmt"
	"net/netip"
	"os"
	"regexp"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/xdplb/xdplb/control/admin"
	"github.com/xdplb/xdplb/control/doctor"
	"github.com/xdplb/xdplb/install"
	"github.com/xdplb/xdplb/lab"
	"github.com/xdplb/xdplb/lab/fleet"
	"github.com/xdplb/xdplb/lab/labtest"
)

func TestAnAPIServerListedWithoutACheckIsWarnedOfAndStillServing(t *testing.T) {
	t.Parallel()
	const listing, cause = "vips: [{address: 10.0.0.10, services: [{port: 6443%s}, {port: 9345}]}]", "10.0.0.10:6443 is listed without a check type"
	d := newDeployment(t, fmt.Sprintf(listing, ""))
	node := d.addNodes(1)[0]
	d.expectFinding(node, symptom{doctor.Warning, "config", cause})

	d.listen(9345, node)
	d.launch(node)
	d.awaitStatusPage(node, 0, `^SERVING`, `Warning: `+cause, `type: https`)
	d.expectDiagnosis(node, nil, symptom{doctor.Warning, "agent", cause})

	d.reconfigure(node, fmt.Sprintf(listing, ", check: {type: tcp}"))
	d.awaitStatus(node, "no warning", func(s admin.Status) bool { return len(s.Warnings) == 0 })
}

func TestANewServiceIsAwaitedAndALostOneIsDown(t *testing.T) {
	t.Parallel()
	const listing = "vips: [{address: 10.0.0.10, services: [{port: 6443, check: {type: https}}%s]}]"
	d := newDeployment(t, fmt.Sprintf(listing, ""))
	d.launch(d.addNodes(2)...)
	node, other := d.Nodes[0], d.Nodes[1]
	expectAwaited := func(node *fleet.Node) {
		t.Helper()
		d.awaitStatusPage(node, 2, `^DEGRADED: web at 10.0.0.10:8080 has no backend yet`)
		d.expectMetric(node, `xdplb_service_awaited{port="8080",vip="10.0.0.10"} 1`)
	}
	expectLost := func(service string) {
		t.Helper()
		d.awaitStatusPage(node, 3, `^DOWN: no backend takes connections to `+service, `config [0-9a-f]+`)
		d.expectMetric(node, `xdplb_service_awaited{port="8080",vip="10.0.0.10"} 0`)
	}
	restart := func() {
		t.Helper()
		labtest.Check(t, node.Agent.Kill())
		labtest.Check(t, node.StartAgent())
	}

	for _, n := range d.Nodes {
		d.reconfigure(n, fmt.Sprintf(listing, ", {name: web, port: 8080}"))
		expectAwaited(n)
	}
	d.expectDiagnosis(node, nil, symptom{doctor.Warning, "agent", "web at 10.0.0.10:8080 has had no backend yet"})
	restart()
	expectAwaited(node)

	for _, n := range d.Nodes {
		labtest.Check(t, n.Backend.Kill())
	}
	expectLost("kube-apiserver")
	labtest.Check(t, other.Backend.Restart())
	expectAwaited(node)

	web := d.listen(8080, other)[0]
	d.awaitReady(netip.AddrPortFrom(fleet.VIP, 8080), []*fleet.Node{other}, node)
	d.awaitServing(node)
	labtest.Check(t, web.Kill())
	expectLost("web")
	restart()
	expectLost("web")
	labtest.Check(t, node.PowerOff())
	labtest.Check(t, node.Boot())
	d.awaitReady(fleet.API, d.Nodes, node)
	expectLost("web")
}

func TestWithoutAnAgentEachCommandSaysHowTheStaticPodStands(t *testing.T) {
	t.Parallel()
	const log, refusal = "/var/log/pods/kube-system_xdplb-cp1_0123/xdplb/3.log", "xdplb: no interface has a subnet"
	d := newDeployment(t, nativeConfig)
	node := d.addNodes(1)[0]
	labtest.Check(t, node.Do(func() error { return unix.Mount("tmpfs", "/var/log", "tmpfs", 0, "") }))
	labtest.Check(t, node.WriteFile(install.PodPath, []byte(d.succeed(node, "manifest")), 0o644))
	expectOneError(t, d.runToEnd(node, lab.Cmd(binary, "drain")), "the kubelet is not running", "kubeadm init")

	// A process is named after the file that it was started from.
	labtest.Check(t, node.Do(func() error { return os.Symlink("/bin/sleep", "/run/kubelet") }))
	labtest.Must(node.Host.Start(lab.Cmd("/run/kubelet", "600")))(t)
	labtest.Check(t, node.WriteFile(log, []byte("2027-01-01T10:00:00Z stderr F "+refusal+hostileText("")), 0o640))
	for _, command := range []string{"status", "doctor", "drain", "undrain", "rebalance", "restart", "forget cp2", "maps dump", "trace 10.0.0.100:40000"} {
		result := d.runToEnd(node, lab.Cmd(binary, strings.Fields(command)...))
		output := result.Stdout + result.Stderr
		expectMentions(t, unwrapped(output), "the static pod has", refusal, log)
		if result.ExitCode == 0 || regexp.MustCompile("xdplb run|kubelet is not|\x1b").MatchString(output) {
			t.Errorf("%s: %+v", command, result)
		}
	}
}
