package signs

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/netip"
	"os"
	"testing"
	"time"

	"github.com/vishvananda/netlink"

	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/lab"
	"github.com/xdplb/xdplb/lab/labtest"
	"github.com/xdplb/xdplb/loader/table"
)

// An Asker starts goroutines, so only a process of its own keeps it inside a lab's host.
const orderVariable = "XDPLB_TEST_SIGNS_ORDER"

const goneAfter = 2 * time.Second

// An order is what that process is to ask.
type order struct {
	Request
	Clients []netip.Addr
}

func TestMain(m *testing.M) {
	lab.Main()
	if encoded := os.Getenv(orderVariable); encoded != "" {
		panic(carryOut(encoded, os.Stdout))
	}
	os.Exit(m.Run())
}

func carryOut(encoded string, out io.Writer) error {
	var wanted order
	if err := json.Unmarshal([]byte(encoded), &wanted); err != nil {
		return err
	}
	asker := NewAsker(Hints{Clients: func(table.Ifindex) []netip.Addr { return wanted.Clients }})
	asker.Wanted.Put(wanted.Request)
	go func() { _ = asker.Run(context.Background()) }()
	for {
		found := <-asker.Found
		if found.Err != nil {
			return found.Err
		}
		if err := json.NewEncoder(out).Encode(found); err != nil {
			return err
		}
	}
}

// A family numbers the hosts of a lab.
type family struct {
	name, format string
	bits         int
}

var ipv4Family, ipv6Family = family{"IPv4", "10.0.%d.%d", 24}, family{"IPv6", "fd00:%d::%d", 64}

func (f family) address(subnet, host int) netip.Addr {
	return netip.MustParseAddr(fmt.Sprintf(f.format, subnet, host))
}

// A rig is a segment, subnet 0, with a node that asks.
type rig struct {
	family
	t    *testing.T
	lab  *lab.Lab
	lan  *lab.Switch
	node *lab.Host
}

func inBothFamilies(t *testing.T, test func(*testing.T, *rig)) {
	t.Parallel()
	for _, f := range []family{ipv4Family, ipv6Family} {
		t.Run(f.name, func(t *testing.T) {
			t.Parallel()
			r := &rig{family: f, t: t, lab: labtest.New(t)}
			r.lan = labtest.Must(r.lab.AddSwitch())(t)
			r.node = r.addHost(r.lan, 0, 10)
			test(t, r)
		})
	}
}

func (r *rig) nic(on *lab.Switch, subnet, host int) lab.NICConfig {
	return on.NIC(netip.PrefixFrom(r.address(subnet, host), r.bits).String())
}

// addHost adds one whose firewall admits nothing but neighbour discovery.
func (r *rig) addHost(on *lab.Switch, subnet, host int) *lab.Host {
	return labtest.Must(r.lab.AddHost(lab.HostConfig{
		Name: fmt.Sprintf("host-%d-%d", subnet, host), NICs: []lab.NICConfig{r.nic(on, subnet, host)}, Profile: lab.KubernetesNode,
	}))(r.t)
}

// addRouted adds the node's default gateway, and a host behind it in subnet 1.
func (r *rig) addRouted() (router, host *lab.Host) {
	far := labtest.Must(r.lab.AddSwitch())(r.t)
	router = labtest.Must(r.lab.AddHost(lab.HostConfig{Name: "router", Router: true, NICs: []lab.NICConfig{r.nic(r.lan, 0, 1), r.nic(far, 1, 1)}}))(r.t)
	host = r.addHost(far, 1, 20)
	everywhere := netip.PrefixFrom(router.Addr(), 0).Masked()
	labtest.Check(r.t, r.node.SetRoute(everywhere, router.Addr()))
	labtest.Check(r.t, host.SetRoute(everywhere, r.address(1, 1)))
	return router, host
}

func (r *rig) netlink(host *lab.Host) *netlink.Handle {
	handle := labtest.Must(host.Netlink())(r.t)
	r.t.Cleanup(handle.Close)
	return handle
}

func (r *rig) link(host *lab.Host, name string) table.Ifindex {
	return table.Ifindex(labtest.Must(r.netlink(host).LinkByName(name))(r.t).Attrs().Index)
}

func (r *rig) member(host *lab.Host) plan.LifeQuery {
	return plan.LifeQuery{Address: host.Addr(), Link: r.link(r.node, "eth0"), MAC: table.MAC(host.MAC())}
}

func agentless(host *lab.Host) plan.LifeQuery {
	return plan.LifeQuery{Address: host.Addr(), Target: netip.AddrPortFrom(host.Addr(), 6443)}
}

// An inquiry is an Asker at work on the node.
type inquiry struct {
	*lab.Process
	t *testing.T
}

func (r *rig) ask(queries ...plan.LifeQuery) inquiry {
	return r.start(order{Request: Request{Queries: queries}})
}

func (r *rig) start(wanted order) inquiry {
	wanted.GoneAfter, wanted.ProbeInterval = goneAfter, 20*time.Millisecond
	wanted.Insiders = map[netip.Addr]table.MAC{}
	for _, query := range wanted.Queries {
		wanted.Insiders[query.Address] = query.MAC
	}
	encoded := labtest.Must(json.Marshal(wanted))(r.t)
	process := labtest.Must(r.node.Start(lab.Command{Path: lab.Self, Env: []string{orderVariable + "=" + string(encoded)}}))(r.t)
	return inquiry{process, r.t}
}

func (i inquiry) latest() (found Findings) {
	i.t.Helper()
	if lines := i.Lines(); len(lines) > 0 {
		if err := json.Unmarshal([]byte(lines[len(lines)-1].Text), &found); err != nil {
			i.t.Fatalf("%v in:\n%s", err, i.Output())
		}
	}
	return found
}

// A reading picks one time from the findings.
type reading func(Findings) time.Time

func signOf(host *lab.Host) reading {
	return func(found Findings) time.Time { return found.Signs[host.Addr()].At }
}

func witnessOn(link table.Ifindex) reading {
	return func(found Findings) time.Time { return found.Witnessed[link] }
}

// expectAnswers waits for several in a row.
func (i inquiry) expectAnswers(read reading) {
	i.t.Helper()
	for range 3 {
		start := time.Now()
		labtest.Eventually(i.t, func() error {
			if at := read(i.latest()); !at.After(start) {
				return fmt.Errorf("the latest answer is from %v", at)
			}
			return nil
		})
	}
}

// expectSilence watches for twice as long as a proxy is distrusted, and more.
func (i inquiry) expectSilence(read reading) {
	i.t.Helper()
	start := time.Now().Add(50 * time.Millisecond) // Frames may be on their way.
	time.Sleep(goneAfter + distrustTime/2)
	if at := read(i.latest()); at.After(start) {
		i.t.Errorf("an answer came %v into the silence", at.Sub(start))
	}
}
