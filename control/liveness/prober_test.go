package liveness

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/xdplb/xdplb/control/frame"
	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/lab"
	"github.com/xdplb/xdplb/lab/labtest"
	"github.com/xdplb/xdplb/loader"
	"github.com/xdplb/xdplb/loader/table"
)

func TestMain(m *testing.M) {
	lab.Main()
	os.Exit(m.Run())
}

var service = netip.MustParseAddrPort("10.0.0.100:6443")

// A node is a host with a real dataplane and no agent.
type node struct {
	*lab.Host
	*Prober
	t    *testing.T
	link table.Link
}

func newPair(t *testing.T) (a, b *node) {
	t.Parallel()
	lan := labtest.Must(labtest.New(t).AddSwitch())(t)
	a, b = newNode(t, lan, 1), newNode(t, lan, 2)
	a.attach(b)
	b.attach(a)
	return a, b
}

func newNode(t *testing.T, lan *lab.Switch, number int) *node {
	ipv4, ipv6 := fmt.Sprint("10.0.0.", number), fmt.Sprint("fd00::", number)
	n := &node{t: t, Host: labtest.Must(lan.AddHost(fmt.Sprint("node", number), ipv4+"/24", ipv6+"/64"))(t)}
	labtest.Check(t, n.Do(func() error {
		nic, err := net.InterfaceByName(n.NIC(0).Name())
		if err != nil {
			return err
		}
		n.link = table.Link{Index: table.Ifindex(nic.Index), MAC: table.MAC(nic.HardwareAddr), IPv4: netip.MustParseAddr(ipv4), IPv6: netip.MustParseAddr(ipv6)}
		dataplane, err := loader.Create()
		if err != nil {
			return err
		}
		t.Cleanup(func() { _ = n.Do(dataplane.Close) })
		sender, err := frame.NewSender()
		if err != nil {
			return err
		}
		t.Cleanup(func() { sender.Close() })
		n.Prober = NewProber(dataplane, sender)
		return dataplane.SetLease(loader.Lease{EchoToken: n.Token()})
	}))
	return n
}

func (n *node) attach(peer *node) {
	vip := table.VIP{Address: service.Addr(), Link: n.link.Index, Services: []table.Service{{Port: service.Port(), Target: service}}}
	contents := table.Table{Self: table.MemberID{Addr: n.link.IPv4}, Links: []table.Link{n.link}}
	for _, member := range []*node{n, peer} {
		id := table.MemberID{Addr: member.link.IPv4}
		contents.Members = append(contents.Members, table.Member{ID: id, Instance: member.dataplane.Instance()})
		vip.Stations = append(vip.Stations, table.Station{Member: id, Address: id.Addr, MAC: member.link.MAC})
	}
	contents.VIPs = []table.VIP{vip}
	labtest.Check(n.t, n.Do(func() error {
		if err := n.dataplane.Commit(contents); err != nil {
			return err
		}
		_, err := n.dataplane.Attach(n.link.Index, loader.TC)
		return err
	}))
}

func (n *node) endpoint(peer *node, address netip.Addr) plan.Endpoint {
	return plan.Endpoint{Link: n.link.Index, Address: address, MAC: peer.link.MAC}
}

func (n *node) send(endpoints ...plan.Endpoint) { n.Send([]table.Link{n.link}, endpoints) }

func (n *node) collect() map[plan.Endpoint]plan.Echo { return labtest.Must(n.Collect())(n.t) }

// await collects until the endpoint has answered, and returns all that has arrived.
func (n *node) await(endpoint plan.Endpoint) map[plan.Endpoint]plan.Echo {
	n.t.Helper()
	all := map[plan.Endpoint]plan.Echo{}
	labtest.Eventually(n.t, func() error {
		for from, echo := range n.collect() {
			all[from] = echo
		}
		if _, answered := all[endpoint]; !answered {
			return fmt.Errorf("%v has not answered", endpoint)
		}
		return nil
	})
	return all
}

func TestAnEchoBringsBackThePeersLeaseOnce(t *testing.T) {
	a, b := newPair(t)
	for i, address := range []netip.Addr{b.link.IPv4, b.link.IPv4, b.link.IPv6} {
		want := plan.Echo{Instance: b.dataplane.Instance(), Revision: plan.Revision(10 + i), AgentPresent: i > 0, Connections: 20 + i}
		lease := loader.Lease{Revision: uint64(want.Revision), Connections: uint32(want.Connections)}
		if want.AgentPresent {
			lease.ExpiresAt = loader.Now() + loader.KernelTime(time.Hour)
		}
		labtest.Check(t, b.dataplane.SetLease(lease))

		endpoint := a.endpoint(b, address)
		a.send(endpoint)
		got := a.await(endpoint)[endpoint]
		want.RoundTrip = got.RoundTrip
		if got != want || got.RoundTrip <= 0 {
			t.Errorf("from %s: got %+v, want %+v", address, got, want)
		}
		if again := a.collect(); len(again) > 0 {
			t.Errorf("the reply was counted again: %v", again)
		}
	}
}

func TestAPathProbeReturnsOnlyWhereForeignSourcesPass(t *testing.T) {
	a, b := newPair(t)
	plain, try := a.endpoint(b, b.link.IPv4), a.endpoint(b, service.Addr())
	try.TryPort = service.Port()
	a.send(try)
	a.await(try)

	labtest.Must(a.NIC(0).RestrictSources(a.link.IPv4))(t)
	a.send(try, plain)
	if echoes := a.await(plain); len(echoes) != 1 {
		t.Errorf("got %v, want only the plain echo", echoes)
	}
}

func TestAnEndpointThatCannotBeReachedCostsTheOthersNothing(t *testing.T) {
	a, b := newPair(t)
	live := a.endpoint(b, b.link.IPv4)
	absent, unlinked := live, live
	absent.Address, absent.MAC = netip.MustParseAddr("10.0.0.3"), table.MAC{2, 0, 0, 0, 0, 3}
	unlinked.Link += 100
	a.send(absent, unlinked, live, live)
	if echoes := a.await(live); len(echoes) != 1 {
		t.Errorf("got %v, want only the live one", echoes)
	}
}

func TestEndpointsThatComeAndGoNeitherLackAProbeNorInheritAReply(t *testing.T) {
	a, b := newPair(t)
	live := a.endpoint(b, b.link.IPv4)
	// These are on no link, so nothing is sent to them.
	others := make([]plan.Endpoint, loader.MaxProbes+1)
	for i := range others {
		others[i].TryPort = uint16(i)
	}

	for range 3 {
		a.send(live, live)
		a.await(live)
		a.send()
		a.send(others...)
		if echoes := a.collect(); len(echoes) > 0 {
			t.Fatalf("endpoints that were sent nothing have answered: %v", echoes)
		}
	}
}

func TestAnEndpointGetsAnEchoForEachListingInOneSeries(t *testing.T) {
	const listings = 10
	a, b := newPair(t)
	endpoint, spare := a.endpoint(b, b.link.IPv4), len(a.unused)
	a.send(slices.Repeat([]plan.Endpoint{endpoint}, listings)...)
	labtest.Eventually(t, func() error {
		counters, err := b.dataplane.Counters()
		if answered := counters.Reasons[loader.ReasonEchoAnswered]; err == nil && answered != listings {
			return fmt.Errorf("%d echoes were answered", answered)
		}
		return err
	})
	if echoes := a.await(endpoint); len(echoes) != 1 || len(a.unused) != spare-1 {
		t.Errorf("they took %d probes, and gave %v", spare-len(a.unused), echoes)
	}
}

func TestARoundIsRepeatedOnlyWhileNothingChanges(t *testing.T) {
	a, b := newPair(t)
	live, try := a.endpoint(b, b.link.IPv4), a.endpoint(b, service.Addr())
	try.TryPort = service.Port()
	repeats := func() bool { return labtest.Must(a.Repeat([]plan.Endpoint{live}))(t) }
	awaitRepeat := func() {
		t.Helper()
		labtest.Eventually(t, func() error {
			if !repeats() {
				return errors.New("the round is not repeated")
			}
			return nil
		})
	}

	a.send(live)
	a.await(live)
	a.send(live, try)
	awaitRepeat()
	awaitRepeat()
	a.await(try)

	for what, lease := range map[string]loader.Lease{"a new report": {Revision: 1}, "a new agent": {ExpiresAt: loader.Now() + loader.KernelTime(time.Hour)}} {
		labtest.Check(t, b.dataplane.SetLease(loader.Lease{}))
		a.send(live)
		a.await(live)
		labtest.Check(t, b.dataplane.SetLease(lease))
		a.send(live)
		labtest.Eventually(t, func() error {
			if reply := labtest.Must(a.dataplane.EchoReply(a.series[live].probe))(t); reply.SentAt < a.series[live].sentAt {
				return errors.New("no reply")
			}
			return nil
		})
		if repeats() || len(a.collect()) != 1 {
			t.Errorf("%s was passed over", what)
		}
	}

	a.send(live)
	labtest.Check(t, b.Do(func() error { return b.dataplane.DetachExcept(nil) }))
	a.await(live)
	a.send(live)
	if repeats() {
		t.Error("a missed echo was passed over")
	}
}

func TestTheWatchdogSoundsWhenItsMembersHeartbeatsStirOrStop(t *testing.T) {
	const patience = time.Second
	a, b := newPair(t)
	watchdog := labtest.Must(b.dataplane.NewWatchdog())(t)
	t.Cleanup(func() { labtest.Check(t, watchdog.Close()) })
	holder, endpoint := a.dataplane.Instance(), a.endpoint(b, b.link.IPv4)
	echo := func(signature Signature) {
		a.Sign(signature)
		a.send(endpoint)
		a.await(endpoint)
	}
	expect := func(what string, want loader.Heartbeat) {
		t.Helper()
		if got := watchdog.Watch(holder, patience, true); got != want {
			t.Fatalf("%s: got %v, want %v", what, got, want)
		}
	}
	awaitAlarm := func(meanwhile Signature) {
		t.Helper()
		labtest.Eventually(t, func() error {
			echo(meanwhile)
			select {
			case <-watchdog.Alarms():
				return nil
			default:
				return errors.New("no alarm")
			}
		})
	}

	expect("at first", loader.NoHeartbeat)
	echo(Signature{})
	echo(Signature{holder + 2, true})
	expect("after a plain echo and another member's heartbeat", loader.NoHeartbeat)

	echo(Signature{holder, true})
	expect("after a calm heartbeat", loader.CalmHeartbeat)
	for start := time.Now(); time.Since(start) < patience*3/2; time.Sleep(patience / 20) {
		echo(Signature{holder, true})
	}
	if len(watchdog.Alarms()) > 0 {
		t.Fatal("there is an alarm while the heartbeats are calm")
	}
	awaitAlarm(Signature{holder, false})
	awaitAlarm(Signature{})
	expect("after the last alarm", loader.NoHeartbeat)
}
