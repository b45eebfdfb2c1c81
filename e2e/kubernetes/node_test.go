//go:build kubernetes

package kubernetes

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/xdplb/xdplb/lab"
	"github.com/xdplb/xdplb/lab/labtest"
)

// patience bounds every wait. A cluster on two busy cores is slow.
const patience = 3 * time.Minute

// site is a network with a directory that all its nodes see at /mnt.
type site struct {
	lab           *lab.Lab
	lan           *lab.Switch
	racks         []*lab.Switch // in place of lan
	share, volume string
}

func newSite(t *testing.T) *site {
	s := &site{share: t.TempDir(), volume: t.TempDir(), lab: labtest.New(t)}
	s.lan = labtest.Must(s.lab.AddSwitch())(t)
	return s
}

// node is a lab host that boots systemd from a root filesystem of its own.
type node struct {
	*lab.Host
	site *site
	init *lab.Process
	// pods is the subnet of its pods.
	pods netip.Prefix
}

// addNode boots one at 10.0.0.number.
func (s *site) addNode(t *testing.T, name string, number int) *node {
	nic := s.lan.NIC(fmt.Sprintf("10.0.0.%d/24", number))
	nic.DefaultOffloads = true
	gateway := netip.MustParseAddr("10.0.0.1") // nobody's, but kubeadm wants a default route
	return s.boot(t, lab.HostConfig{Name: name, NICs: []lab.NICConfig{nic}, Gateways: []netip.Addr{gateway}})
}

// boot returns a running node, on which xdplb is installed from its Debian package.
func (s *site) boot(t *testing.T, host lab.HostConfig) *node {
	host.Volume = s.volume
	n := &node{site: s, Host: labtest.Must(s.lab.AddHost(host))(t)}
	n.pods = netip.MustParsePrefix(fmt.Sprintf("10.244.%d.0/24", n.Addr().As4()[3]))
	t.Cleanup(func() {
		if t.Failed() {
			n.showLogs(t)
		}
	})
	n.boot(t)
	n.write(t, "/root/xdplb_test_"+runtime.GOARCH+".deb", released(t, debianPackage))
	n.run(t, "cd; "+labtest.ExamplesUnder(t, kubeadmPage, "Packages", "sh")[0])
	return n
}

func (n *node) boot(t *testing.T) {
	t.Helper()
	testdata := labtest.Must(filepath.Abs("testdata"))(t)
	n.init = labtest.Must(n.Start(lab.Cmd("unshare", "--mount", "--pid", "--ipc", "--fork",
		testdata+"/boot.sh", testdata+"/node:"+fetched("node"), n.site.volume, n.site.share)))(t)
	// Until then, a command would run on this machine's files.
	labtest.Eventually(t, func() error {
		if output := n.init.Output(); !strings.Contains(output, "root is ready") {
			return fmt.Errorf("%s does not boot:\n%s", n.Name(), output)
		}
		return nil
	})
	n.await(t, "systemctl is-active multi-user.target")
}

func (n *node) powerOn(t *testing.T) {
	t.Helper()
	labtest.Check(t, n.PowerOn())
	n.boot(t)
}

// shell returns the command line of a shell on the node.
func (n *node) shell() []string {
	namespaces := fmt.Sprintf("/proc/%d/ns/", n.init.PID())
	return []string{
		"nsenter", "--mount=" + namespaces + "mnt", "--pid=" + namespaces + "pid_for_children", "--ipc=" + namespaces + "ipc",
		"--net=" + namespaces + "net", "--uts=" + namespaces + "uts",
		"/usr/bin/env", "-i", "PATH=/usr/local/bin:/usr/sbin:/usr/bin", "HOME=/root", "KUBECONFIG=/etc/kubernetes/admin.conf", "bash",
	}
}

// try runs a shell script on the node, and returns its standard output.
func (n *node) try(script, input string) (string, error) { return n.tryFor(patience, script, input) }

func (n *node) tryFor(limit time.Duration, script, input string) (string, error) {
	ctx, cancel := context.WithTimeout(context.Background(), limit)
	defer cancel()
	shell := append(n.shell(), "-euo", "pipefail", "-c", script)
	command := lab.Cmd(shell[0], shell[1:]...)
	command.Stdin = strings.NewReader(input)
	result, err := n.Run(ctx, command)
	if err == nil && result.ExitCode != 0 {
		err = fmt.Errorf("exit code %d", result.ExitCode)
	}
	if err != nil {
		return "", fmt.Errorf("%s: %s: %w\n%s%s", n.Name(), script, err, result.Stdout, result.Stderr)
	}
	return result.Stdout, nil
}

func (n *node) run(t *testing.T, script string) string {
	t.Helper()
	return labtest.Must(n.try(script, ""))(t)
}

// await runs script until it succeeds.
func (n *node) await(t *testing.T, script string) (output string) {
	t.Helper()
	await(t, func() (err error) {
		output, err = n.try(script, "")
		return err
	})
	return output
}

func (n *node) write(t *testing.T, path, content string) {
	t.Helper()
	labtest.Must(n.try("install -D -m 600 /dev/stdin "+path, content))(t)
}

// apply creates the objects in manifest, and deletes them when the test ends.
func (n *node) apply(t *testing.T, manifest string) {
	t.Helper()
	await(t, func() error {
		_, err := n.try("kubectl apply --validate=false -f -", manifest)
		return err
	})
	t.Cleanup(func() {
		if t.Failed() {
			return // they may be wanted for a look
		}
		labtest.Must(n.try("kubectl delete --wait=false -f -", manifest))(t)
	})
}

func (n *node) showLogs(t *testing.T) {
	logs, err := n.try(`set +e; shopt -s nullglob; cd /var/log
		last() { for log in "${@:2}"; do echo "== $log"; tail -n "$1" "$log" | cut -c -300; done; }
		last 5 {containerd,kubelet,keepalived,haproxy}.log pods/*/{etcd,kube-apiserver,kube-proxy}/*.log 2>/dev/null
		last 60 xdplb*.log pods/*/xdplb/*.log
		systemctl status xdplb 2>/dev/null; xdplb status 2>&1; true`, "")
	if !errors.Is(err, lab.ErrPoweredOff) {
		t.Logf("%s: %v\n%s\n%s", n.Name(), err, n.init.Output(), logs)
	}
}

// await is labtest.Eventually at the pace of a cluster.
func await(t *testing.T, condition func() error) {
	t.Helper()
	deadline := time.Now().Add(patience)
	for err := condition(); err != nil; err = condition() {
		if time.Now().After(deadline) {
			t.Fatalf("still after %s: %v", patience, err)
		}
		time.Sleep(250 * time.Millisecond)
	}
}
