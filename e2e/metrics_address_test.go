package e2e

import (
	"net"
	"net/netip"
	"testing"

	"github.com/xdplb/xdplb/control/admin"
	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/lab"
	"github.com/xdplb/xdplb/lab/fleet"
	"github.com/xdplb/xdplb/lab/labtest"
)

func TestMetricsMoveLiveAndProbesStayWhereTheKubeletAsks(t *testing.T) {
	t.Parallel()
	probed := netip.MustParseAddrPort("127.0.0.1:7462")
	d := newDeployment(t, nativeConfig)
	master := d.addNodes(1)[0]
	d.openPort(9462, master)
	d.openPort(7462, master)
	labtest.Must(master.Host.Start(lab.Command{Path: binary, Args: []string{"run"}, Env: []string{admin.ProbeVariable + "=" + probed.String()}}))(t)
	d.awaitStatus(master, "an agent", func(admin.Status) bool { return true })

	expect := func(from *lab.Host, address netip.AddrPort, path string, served bool) {
		t.Helper()
		if _, err := fleet.Get(t.Context(), from, address, path); (err == nil) != served {
			t.Errorf("%s%s from %s: served should be %v, and the error is %v", address, path, from.Name(), served, err)
		}
	}
	usual, other := netip.AddrPortFrom(master.Addr(), 7462), netip.AddrPortFrom(master.Addr(), 9462)
	expect(d.Client, usual, "/metrics", false)

	d.reconfigure(master, "metricsAddress: 0.0.0.0:7462\n"+nativeConfig)
	expect(d.Client, usual, "/metrics", true)
	expect(master.Host, probed, "/livez", true)

	d.reconfigure(master, "metricsAddress: "+other.String()+"\n"+nativeConfig)
	expect(d.Client, other, "/metrics", true)
	expect(d.Client, usual, "/metrics", false)
	expect(master.Host, probed, "/livez", true)

	var rival net.Listener
	labtest.Check(t, master.Do(func() (err error) {
		rival, err = net.Listen("tcp", "127.0.0.1:9463")
		return err
	}))
	defer rival.Close()
	for address, cause := range map[string]string{"127.0.0.1:9463": "address already in use", "10.0.0.99:7462": "cannot assign requested address"} {
		labtest.Check(t, master.WriteFile(config.DefaultPath, []byte("metricsAddress: "+address+"\n"+nativeConfig), 0o644))
		d.awaitWarning(master, cause)
		labtest.Eventually(t, func() error {
			_, err := fleet.Get(t.Context(), d.Client, other, "/metrics")
			return err
		})
	}

	d.reconfigure(master, nativeConfig)
	expect(master.Host, probed, "/metrics", true)
	expect(d.Client, other, "/metrics", false)
}
