package fleet_test

import (
	"context"
	"net/netip"
	"os"
	"testing"
	"time"

	"github.com/xdplb/xdplb/lab"
	"github.com/xdplb/xdplb/lab/fleet"
	"github.com/xdplb/xdplb/lab/labtest"
)

func TestMain(m *testing.M) {
	lab.Main()
	os.Exit(m.Run())
}

const settings = "vips: [{address: 10.0.0.10, services: [{port: 443, targetPort: 6443, check: {type: tcp, port: 9345}}]}]"

func TestNodesAdmitOnlyTheDocumentedPorts(t *testing.T) {
	t.Parallel()
	c := labtest.Must(fleet.New(labtest.New(t), "", settings))(t)
	node := labtest.Must(c.AddNode(c.NextHost()))(t)
	for _, own := range node.NIC(0).Addrs() {
		for port, open := range map[uint16]bool{443: true, 6443: true, 9345: true, 7460: true, 22: false, 7461: false, 7462: false} {
			expectConnect(t, open, c.Client, node.Host, netip.AddrPortFrom(own.Addr(), port))
		}
	}
}

func TestNodesHaveAWorkingDefaultRoute(t *testing.T) {
	t.Parallel()
	c := labtest.Must(fleet.New(labtest.New(t), "", settings))(t)
	node := labtest.Must(c.AddNode(c.NextHost()))(t)
	far := labtest.Must(c.Switch.AddHost("far", "10.0.0.200/24", "fd00::200/64", "192.0.2.1/32", "2001:db8::1/128"))(t)
	addrs := far.NIC(0).Addrs()
	for family, beyond := range addrs[2:] {
		target := netip.AddrPortFrom(beyond.Addr(), 80)
		expectConnect(t, false, node.Host, far, target)
		labtest.Check(t, c.Gateway.SetRoute(beyond, addrs[family].Addr()))
		expectConnect(t, true, node.Host, far, target)
	}
}

func TestABareClustersNodesHaveNoFirewall(t *testing.T) {
	t.Parallel()
	c := labtest.Must(fleet.NewBare(labtest.New(t), "", settings))(t)
	node := labtest.Must(c.AddNode(c.NextHost()))(t)
	expectConnect(t, true, c.Client, node.Host, netip.AddrPortFrom(node.Addr(), 22))
}

// expectConnect checks whether a connection comes about or times out.
func expectConnect(t *testing.T, want bool, from, to *lab.Host, at netip.AddrPort) {
	t.Helper()
	defer labtest.Must(to.Listen(at))(t).Close()
	patience := 200 * time.Millisecond
	if want {
		patience = 20 * time.Second
	}
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	conn, err := from.Dial(ctx, "tcp", at)
	if err == nil {
		defer conn.Close()
	}
	if want != (err == nil) || !want && !os.IsTimeout(err) {
		t.Errorf("%s: want a connection %t, got error %v", at, want, err)
	}
}
