package loader

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"sync/atomic"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/xdplb/xdplb/loader/table"
)

func numbered(prefix string, n int) netip.Addr {
	return netip.MustParseAddr(fmt.Sprint(prefix, n+1))
}

// fullTable is at every limit. All its services have different backends, and so does each generation.
func fullTable(generation int) (t table.Table) {
	for i := range 16 {
		t.Links = append(t.Links, table.Link{Index: table.Ifindex(i + 1), MAC: mac(hostSelf), IPv4: numbered("10.1.0.", i)})
	}
	var stations []table.Station
	for i := range 127 {
		id := table.MemberID{Addr: numbered("10.2.0.", i)}
		t.Members = append(t.Members, table.Member{ID: id, Instance: table.Instance(i)})
		stations = append(stations, table.Station{Member: id, Address: id.Addr, MAC: mac(byte(i))})
	}
	t.Self = t.Members[126].ID
	for i := range 16 {
		vip := table.VIP{Address: numbered([]string{"10.3.0.", "fd00::"}[i/8], i), Link: 1, Holder: i%2 == 0, Stations: stations}
		for j := range 4 {
			vip.Services = append(vip.Services, table.Service{
				Name: fmt.Sprint("service-", j), Port: uint16(80 + j), Target: netip.AddrPortFrom(vip.Address, 8080),
				Accepting: j%2 == 0, Patient: j > 1,
				Backends: []table.Backend{{Member: t.Members[4*i+j].ID, Roles: ready}, {Member: t.Members[64+generation].ID, Roles: suspect}},
				Peers:    slices.Repeat([]netip.AddrPort{netip.AddrPortFrom(vip.Address.Next(), 1)}, 64),
			})
		}
		t.VIPs = append(t.VIPs, vip)
	}
	return t
}

func TestFullTablesSurviveTheWorstChurn(t *testing.T) {
	r := newRig(t, bpfProgXdplbXdp, ipv4)
	for generation := range 3 {
		full := fullTable(generation)
		check(t, r.Commit(full))
		check(t, r.readLive())
		equal(t, "table", r.Table(), full)
		equal(t, "row sets", len(rowSetsInUse(r.Dataplane)), 64)

		for i, vip := range full.VIPs {
			for j, service := range vip.Services {
				p := families[i/8].segment(20000, 0)
				p.to = netip.AddrPortFrom(vip.Address, service.Port)
				_, output, err := r.run(p.bytes())
				check(t, err)
				equal(t, p.to.String(), output, tried(p, byte(4*i+j), int(output[[]int{22, 21}[i/8]]%2)).Frame)
			}
		}
	}
}

func rowSetsInUse(d *Dataplane) map[uint32]bool {
	sets := map[uint32]bool{}
	for _, service := range d.live.Load().raw.Services {
		if service.Key != 0 {
			sets[service.RowSet] = true
		}
	}
	return sets
}

func TestBadTablesAreRefusedAndTheOldOneStays(t *testing.T) {
	d, good := create(t), ipv4.table(forwarded)
	check(t, d.Commit(good))
	stranger := member(hostStranger)
	for text, change := range map[string]func(*table.Table){
		"17 interfaces are more than the 16": func(t *table.Table) { t.Links = append(t.Links, table.Link{Index: 99}) },
		"128 members are more than the 127":  func(t *table.Table) { t.Members = append(t.Members, table.Member{ID: stranger}) },
		"17 VIPs are more than the 16":       func(t *table.Table) { t.VIPs = append(t.VIPs, table.VIP{Address: stranger.Addr}) },
		"65 services are more than the 64":   func(t *table.Table) { t.VIPs[0].Services = append(t.VIPs[0].Services, forwarded) },
		"one of the members is blank":        func(t *table.Table) { t.Members[3] = table.Member{} },
		"one of the interfaces is blank":     func(t *table.Table) { t.Links[3].Index = 0 },
		"10.3.0.1 is among the VIPs twice":   func(t *table.Table) { t.VIPs[1].Address = t.VIPs[0].Address },
		"is among the services twice":        func(t *table.Table) { t.VIPs[0].Services[1].Port = 80 },
		"is not a member":                    func(t *table.Table) { t.VIPs[0].Stations[0].Member = stranger },
		"has no station":                     func(t *table.Table) { t.VIPs[0].Stations = nil },
		"IPv4 in IPv6 form":                  func(t *table.Table) { t.VIPs[0].Address = netip.MustParseAddr("::ffff:10.9.9.9") },
		"has a zone":                         func(t *table.Table) { t.Members[100].ID.Addr = netip.MustParseAddr("fe80::1%eth0") },
		"which is IPv6":                      func(t *table.Table) { t.VIPs[0].Services[0].Peers[5] = ipv6.endpoint(hostSelf, 1) },
	} {
		bad := fullTable(0)
		change(&bad)
		expectError(t, d.Commit(bad), text)
		check(t, d.readLive())
		equal(t, "table", d.Table(), good)
	}
}

func TestServicesShareRowsUntilTheirBackendsDiffer(t *testing.T) {
	d := create(t)
	commit := func(second ...table.Roles) map[uint32]bool {
		check(t, d.Commit(ipv4.table(ipv4.service(80, ready, ready), ipv4.service(443, second...))))
		return rowSetsInUse(d)
	}
	shared := commit(ready, ready)
	equal(t, "sets of equal services", len(shared), 1)
	equal(t, "sets after a change of state", commit(draining, suspect), shared)
	equal(t, "sets after a backend joins", len(commit(ready, ready, ready)), 2)
	equal(t, "sets after it leaves", commit(ready, ready), shared)
}

func TestRecordsStayWithTheirMemberAndVIP(t *testing.T) {
	r := newRig(t, bpfProgXdplbXdp, ipv4)
	r.serve(t, forwarded)
	r.observe(t, r.segment(20000, forwarded.Port).bytes())
	r.observe(t, r.claim(hostStranger))
	counted := must(r.Counters()).Backends[member(hostSelf+1)]
	equal(t, "packets", counted.Packets, 1)

	view := r.table(forwarded)
	view.Members = append([]table.Member{{ID: member(1)}}, view.Members...)
	view.VIPs = append([]table.VIP{{Address: r.address(2)}}, view.VIPs...)
	check(t, r.Commit(view))
	equal(t, "counters", must(r.Counters()).Backends[member(hostSelf+1)], counted)
	equal(t, "rival", must(r.Rivals())[r.address(hostVIP)].MAC, mac(hostStranger))

	check(t, r.Commit(table.Table{
		Members: []table.Member{{ID: member(3)}, {ID: member(4)}, {ID: member(5)}},
		VIPs:    []table.VIP{{Address: r.address(6)}},
	}))
	equal(t, "successors' counters", must(r.Counters()).Backends, map[table.MemberID]BackendCounters{member(3): {}, member(4): {}, member(5): {}})
	equal(t, "successor's rivals", must(r.Rivals()), nil)
}

// Each table has a different backend, and knows no other. A packet that mixed one table's rows, roles
// or stations with another's would find no backend, or one with no MAC.
func TestCommitIsAtomicUnderTraffic(t *testing.T) {
	r := newRig(t, bpfProgXdplbXdp, ipv4)
	commit := func(generation int) {
		backend := 1 + generation%5
		view := r.table(r.service(6443, append(make([]table.Roles, backend), ready)...))
		view.VIPs[0].Stations = view.VIPs[0].Stations[backend:][:1]
		check(t, r.Commit(view))
	}
	commit(0)

	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	traffic, ctx := errgroup.WithContext(ctx)
	var seen atomic.Uint32
	traffic.Go(func() error {
		frame := r.segment(20000, 6443).bytes()
		for ctx.Err() == nil {
			v, output, err := r.run(frame)
			if err != nil {
				return err
			}
			if v != transmit || output[0] != 2 {
				return fmt.Errorf("%s of %x", v, output)
			}
			seen.Or(1 << (output[5] - hostSelf - 1))
		}
		return nil
	})
	for generation := 1; (generation < 100 || seen.Load() != 0b11111) && ctx.Err() == nil; generation++ {
		commit(generation)
	}
	stop()
	check(t, traffic.Wait())
}
