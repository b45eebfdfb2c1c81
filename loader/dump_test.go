package loader

import (
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/xdplb/xdplb/loader/table"
)

func TestDumpDecodesTheTable(t *testing.T) {
	n := startNode(t, attachKind{Mode: Generic})
	service := ipv4.service(6443, ready, draining, ready)
	view := n.table(ipv4, service)
	check(t, n.Commit(view))
	check(t, n.SetMemo(Memo{Drained: true, Sysctls: map[table.Ifindex]ARPSysctls{999: {1, 2}, n.ifindex: {}}}))
	n.restart(t)
	dump, eth0 := must(n.Dump(true)), Interface{n.ifindex, "eth0"}

	equal(t, "links", dump.Links, []LinkDump{{eth0, Generic, mac(hostSelf), ipv4.address(hostSelf), ipv6.address(hostSelf)}})
	equal(t, "members", dump.Members[:2], []MemberDump{{member(hostSelf), hostSelf, true}, {member(hostSelf + 1), hostSelf + 1, false}})
	equal(t, "station", dump.VIPs[0].Stations[1], StationDump(view.VIPs[0].Stations[1]))
	equal(t, "memo", *dump.Memo, MemoDump{true, []SysctlsDump{{eth0, ARPSysctls{}}, {Interface{Index: 999}, ARPSysctls{1, 2}}}})
	equal(t, "lease", *dump.Lease, LeaseDump{})

	want := []BackendDump{{Member: member(hostSelf), State: "Ready"}, {Member: member(hostSelf + 1), State: "Draining"}, {Member: member(hostSelf + 2), State: "Ready"}}
	for slot, got := range dump.Services[0].Rows {
		row := modelRow(service, slot)
		if !slices.Equal(got, each(row, member)) {
			t.Fatalf("slot %d has row %v, want %v", slot, got, row)
		}
		want[row[0]-hostSelf].Slots++
		want[slices.DeleteFunc(row, func(host byte) bool { return host == hostSelf+1 })[0]-hostSelf].SYNSlots++
	}
	equal(t, "backends", dump.Services[0].Backends, want)

	// The shares come from the kernel's rows, and are not computed anew.
	check(t, n.writeRowSet(n.live.Load().raw.Services[0].RowSet, &rowSet{{1}}))
	equal(t, "slots", each(must(n.Dump(false)).Services[0].Backends, func(b BackendDump) int { return b.Slots }), []int{1, 0, 0})
}

func TestDumpDecodesWhatTheDataplaneRecorded(t *testing.T) {
	r := newRig(t, bpfProgXdplbXdp, ipv6)
	r.serve(t, r.service(443, ready), r.service(80, ready))
	check(t, r.SetLease(Lease{ExpiresAt: Now()}))
	r.observe(t, r.claim(hostStranger))
	offer := r.datagram(255, beacon(r.endpoint(hostVIP, 443), 6443))
	offer.toMAC = broadcast
	r.observe(t, offer.bytes())
	r.observe(t, r.datagram(hostSelf, echo{Kind: 2, Probe: 9, SentAt: Now(), Instance: hostSelf + 1, Revision: 4}.bytes()).bytes())
	dump, vip := must(r.Dump(false)), r.address(hostVIP)

	equal(t, "rivals", dump.Rivals, []RivalDump{{vip, Rival{mac(hostStranger), true}}})
	equal(t, "yielded", dump.VIPs[0].Yielded, true)
	equal(t, "agent", dump.Lease.AgentPresent, false)
	equal(t, "heirs", dump.Heirs, []HeirDump{{vip, 443, r.endpoint(hostSelf+1, 6443), dump.Heirs[0].Age, true}})
	equal(t, "echoes", dump.Echoes, []EchoDump{{9, member(hostSelf + 1), hostSelf + 1, 4, false, dump.Echoes[0].RoundTrip, dump.Echoes[0].Age}})
	equal(t, "counter", dump.Counters.Reasons["rival_claim"], 1)
}

func TestDumpListsSteeredSockets(t *testing.T) {
	d, cgroup := create(t), newCgroup(t)
	must(d.AttachConnectHook(cgroup))
	enter := func(cgroup string) {
		check(t, os.WriteFile(filepath.Join(cgroup, "cgroup.procs"), fmt.Append(nil, os.Getpid()), 0))
	}
	enter(cgroup)
	defer enter(filepath.Dir(cgroup))

	for _, f := range families {
		service := f.service(freshPort())
		service.Peers = []netip.AddrPort{f.endpoint(hostSelf+1, freshPort())}
		listen(t, service.Peers[0])
		check(t, d.Commit(f.table(service)))

		client := must(net.Dial("tcp", service.Target.String()))
		from := netip.MustParseAddrPort(client.LocalAddr().String())
		got := slices.DeleteFunc(must(d.Dump(false)).Steerings, func(s SteeringDump) bool { return s.Dialled.Addr().Is4() != (f == ipv4) })
		check(t, client.Close())
		equal(t, "steerings", got, []SteeringDump{{from, service.Target, table.TCP, service.Peers[0]}})
	}
}
