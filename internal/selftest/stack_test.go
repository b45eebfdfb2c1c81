package selftest

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/google/nftables"
	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/xdplb/xdplb/control/host"
	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/internal/netfilter"
	"github.com/xdplb/xdplb/lab"
	"github.com/xdplb/xdplb/lab/labtest"
	"github.com/xdplb/xdplb/loader/table"
)

func TestMain(m *testing.M) {
	lab.Main()
	m.Run()
}

func TestKernelAnswersProbesAsItWouldClients(t *testing.T) {
	for name, tt := range map[string]struct{ own, gateway, dead, far, everywhere string }{
		"IPv4": {"10.0.0.11/24", "10.0.0.1/24", "10.0.0.77", "203.0.113.9", "0.0.0.0/0"},
		"IPv6": {"fd00::11/64", "fd00::1/64", "fd00::77", "2001:db8::9", "::/0"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			m := newMaster(t, tt.own, tt.gateway)
			gateway, far, everywhere := m.neighbour.Addr(), netip.MustParseAddr(tt.far), netip.MustParsePrefix(tt.everywhere)
			m.expectError(gateway, "table is not in place")

			m.keepTable()
			m.expect(gateway, outcome{route: routeOnLink})
			m.expect(far, outcome{obstacle: plan.ObstacleNoRoute})
			labtest.Check(t, m.SetRoute(everywhere, gateway))
			m.expect(far, outcome{route: plan.Route("via " + gateway.String())})
			labtest.Check(t, m.SetRoute(everywhere, netip.MustParseAddr(tt.dead)))
			m.expect(far, outcome{plan.ObstacleDeadGateway, plan.Route("via " + tt.dead)})
			m.expectNoTrace()

			// The listener accepts nothing, and has room for one.
			conn := labtest.Must(m.neighbour.Dial(t.Context(), "tcp", m.service))(t)
			defer conn.Close()
			m.expectError(gateway, "queue is full")

			labtest.Check(t, m.Do(dropAllInput))
			m.expect(gateway, outcome{obstacle: plan.ObstacleFirewall})
		})
	}
}

// A master is a host with a listener, and a neighbour.
type master struct {
	*lab.Host
	t         *testing.T
	neighbour *lab.Host
	service   netip.AddrPort
	site      host.Site
	stack     *hostStack
}

func newMaster(t *testing.T, own, neighbour string) *master {
	l := labtest.New(t)
	lan := labtest.Must(l.AddSwitch())(t)
	add := func(name, address string) *lab.Host {
		return labtest.Must(l.AddHost(lab.HostConfig{Name: name, NICs: []lab.NICConfig{lan.NIC(address)}, Profile: lab.BareHost}))(t)
	}
	m := &master{Host: add("master", own), t: t, neighbour: add("neighbour", neighbour), stack: newHostStack(nil)}
	t.Cleanup(m.stack.close)

	m.service = netip.AddrPortFrom(m.Addr(), 6443)
	listener := labtest.Must(m.Listen(m.service))(t)
	t.Cleanup(func() { _ = listener.Close() })
	raw := labtest.Must(listener.(syscall.Conn).SyscallConn())(t)
	labtest.Check(t, raw.Control(func(fd uintptr) { labtest.Check(t, unix.Listen(int(fd), 0)) }))

	labtest.Check(t, m.Do(func() error {
		network, err := host.ReadNetwork()
		for _, nic := range network {
			if nic.Name == m.NIC(0).Name() {
				m.site = host.Site{Interface: nic, Link: table.Link{Index: nic.Index, MAC: nic.MAC}}
			}
		}
		return err
	}))
	return m
}

func (m *master) keepTable() {
	keeper := netfilter.NewKeeper(zap.NewNop(), func(string) {})
	keeper.VIPs.Put([]netfilter.VIP{{Address: m.Addr()}})
	ctx, stop := context.WithCancel(m.t.Context())
	stopped := make(chan error)
	go func() { stopped <- m.Do(func() error { return keeper.Run(ctx) }) }()
	labtest.Eventually(m.t, func() error { return m.Do(m.stack.answers.Verify) })
	stop()
	labtest.Check(m.t, <-stopped)
}

func (m *master) put(from netip.Addr) (result outcome, err error) {
	probe := plan.Probe{From: from, To: table.TCP.At(m.service)}
	err = m.Do(func() error {
		found, err := m.stack.put(m.t.Context(), map[plan.Probe]host.Site{probe: m.site})
		result = found[probe]
		return err
	})
	return result, err
}

func (m *master) expect(from netip.Addr, want outcome) {
	m.t.Helper()
	if got, err := m.put(from); got != want || err != nil {
		m.t.Errorf("a probe from %s comes to %+v with error %v, want %+v", from, got, err, want)
	}
}

func (m *master) expectError(from netip.Addr, want string) {
	m.t.Helper()
	if got, err := m.put(from); err == nil || !strings.Contains(err.Error(), want) {
		m.t.Errorf("a probe from %s comes to %+v with error %v, want %q", from, got, err, want)
	}
}

// expectNoTrace checks that the listener is the only socket left, and that the neighbour has received no segment.
func (m *master) expectNoTrace() {
	m.t.Helper()
	read := func(node *lab.Host, name string) string {
		return string(labtest.Must(node.ReadFile("/proc/thread-self/net/" + name))(m.t))
	}
	if sockets := read(m.Host, "tcp") + read(m.Host, "tcp6"); strings.Count(sockets, fmt.Sprintf(":%04X ", m.service.Port())) != 1 {
		m.t.Errorf("the master has the sockets\n%s", sockets)
	}
	_, counters, _ := strings.Cut(read(m.neighbour, "snmp"), "\nTcp: ")
	lines := strings.Split(counters, "\nTcp: ")
	if received := strings.Fields(lines[1])[slices.Index(strings.Fields(lines[0]), "InSegs")]; received != "0" {
		m.t.Errorf("the neighbour has received %s segments", received)
	}
}

// dropAllInput gives the calling thread's namespace a firewall that admits nothing.
func dropAllInput() error {
	var conn nftables.Conn
	conn.AddChain(&nftables.Chain{
		Table: conn.AddTable(&nftables.Table{Family: nftables.TableFamilyINet, Name: "closed"}), Name: "input",
		Type: nftables.ChainTypeFilter, Hooknum: nftables.ChainHookInput, Priority: nftables.ChainPriorityFilter, Policy: new(nftables.ChainPolicyDrop),
	})
	return conn.Flush()
}
