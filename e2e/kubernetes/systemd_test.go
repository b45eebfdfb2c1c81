//go:build kubernetes

package kubernetes

import (
	"bufio"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/lab/labtest"
)

// TestSystemdUnit shows that the agent can do its work inside the unit's sandbox.
func TestSystemdUnit(t *testing.T) {
	s := newSite(t)
	server, bare := s.addNode(t, "server", 11), s.addNode(t, "bare", 12)
	outside := s.addClient(t, defaultEndpoint)
	serveGreetings(t, server)

	for _, n := range []*node{server, bare} {
		n.run(t, "systemctl enable --now bpffs")
		n.write(t, "/root/config.yaml", "vips: [{address: 10.0.0.10, services: [{port: 6443}]}]")
		printed := n.run(t, "xdplb install --systemd --config /root/config.yaml --key-from kubeadm")
		_, next, _ := strings.Cut(printed, "Next:\n")
		n.run(t, strings.SplitN(next, "\n", 2)[0])
		n.await(t, "grep 'kubeadm init' /var/log/xdplb.log")
	}
	// Each agent derives its key inside the sandbox, once the secret is there.
	secret := server.run(t, "kubeadm init phase certs sa >/dev/null; cat "+config.KubeadmSecretFile)
	bare.write(t, config.KubeadmSecretFile, secret)

	// Nothing listens on this node, so only the connect hook can get its own client to the server.
	const greetFromBare = "exec 3<>/dev/tcp/10.0.0.10/6443; echo >&3; grep -m1 hello <&3"
	bare.await(t, greetFromBare)

	var conn net.Conn
	await(t, func() (err error) {
		conn, err = outside.dial(t.Context())
		return err
	})
	defer conn.Close()
	const process = "systemctl show --property MainPID,NRestarts xdplb"
	before := server.run(t, process)
	server.run(t, "xdplb restart && grep 'agent restarts' /var/log/xdplb.log")
	labtest.Check(t, greet(conn))
	if after := server.run(t, process); after != before {
		t.Errorf("the restart took the unit from %q to %q", before, after)
	}

	server.run(t, "xdplb downgrade") // so that its maps are converted, and converted back, inside the sandbox
	for _, n := range []*node{server, bare} {
		n.run(t, "systemctl reload xdplb && systemctl stop xdplb")
		requireMentions(t, "the dataplane without an agent", n.run(t, "xdplb maps dump"), "10.0.0.10")
		labtest.Check(t, greet(conn))
		n.run(t, "systemctl start xdplb")
		n.await(t, "xdplb status")
		labtest.Check(t, greet(conn))
	}

	server.run(t, "grep 'ready for the last release' /var/log/xdplb.log")

	labtest.Check(t, bare.PowerOff())
	bare.powerOn(t)
	bare.await(t, greetFromBare)

	for _, n := range []*node{bare, server} {
		n.run(t, "xdplb uninstall")
		n.run(t, "! pidof xdplb && ! systemctl cat xdplb")
		requireCleanKernel(t, n)
	}
}

// serveGreetings answers each line that comes to the VIP's port on a node.
func serveGreetings(t *testing.T, n *node) {
	listener := labtest.Must(n.Listen(netip.AddrPortFrom(netip.Addr{}, defaultEndpoint.Port())))(t)
	t.Cleanup(func() { listener.Close() })
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			go func() {
				defer conn.Close()
				for lines := bufio.NewScanner(conn); lines.Scan(); {
					fmt.Fprintln(conn, "hello")
				}
			}()
		}
	}()
}

func greet(conn net.Conn) error {
	if err := conn.SetDeadline(time.Now().Add(dialTimeout)); err != nil {
		return err
	}
	fmt.Fprintln(conn) // a failure shows in the read
	_, err := bufio.NewReader(conn).ReadString('\n')
	return err
}
