package main

import (
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"
	"time"
	"unicode/utf8"

	"github.com/google/go-cmp/cmp"

	"github.com/xdplb/xdplb/control/admin"
	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/lab/labtest"
	"github.com/xdplb/xdplb/loader"
	"github.com/xdplb/xdplb/loader/table"
)

var (
	exampleTime  = time.Unix(1000, 0)
	standardPage = statusPage{screen: screen{columns: standardColumns, rows: standardRows}, now: exampleTime}
)

// exampleStatus has three healthy masters, whose addresses and hostnames come from the patterns.
func exampleStatus(address, hostname string, vips ...string) admin.Status {
	status := admin.Status{Agent: true, Role: config.RoleMember, Version: "v0.2.0", Config: "0123abcd", Key: "a1b2c3"}
	var members []plan.MemberView
	var backends []plan.BackendView
	status.Counters.Backends = map[table.MemberID]loader.BackendCounters{}
	for i := 1; i <= 3; i++ {
		id := table.MemberID{Addr: netip.MustParseAddr(fmt.Sprintf(address, i))}
		members = append(members, plan.MemberView{
			ID: id, Self: i == 1, Hostname: fmt.Sprintf(hostname, i), Version: status.Version, Config: status.Config, Attach: "native",
			Priority: 100, Live: true, Agent: true, Announced: true, RoundTrip: 120 * time.Microsecond, Connections: 30 + i,
		})
		backends = append(backends, plan.BackendView{Member: id, State: table.StateReady, Listening: true, Path: plan.PathDirect})
		status.Counters.Backends[id] = loader.BackendCounters{SYNs: 10, Packets: 900, Bytes: 800_000}
	}
	status.Self = members[0].ID
	for _, vip := range vips {
		view := plan.VIPView{
			Address: netip.MustParseAddr(vip), Forwarding: config.ForwardingAuto, Announce: true, AnnounceBy: config.AnnounceByARP, Holder: status.Self, Members: members,
			Services: []plan.ServiceView{{Name: "kube-apiserver", Port: 6443, Configured: true, Backends: slices.Clone(backends)}},
		}
		status.VIPs = append(status.VIPs, admin.VIP{
			VIPView: view, Interface: "eth0", HolderSince: exampleTime.Add(-time.Hour), Failovers: 1, Connections: map[uint16]int{6443: 31},
			Attachment: admin.Attachment{Mode: loader.Native, Reason: "the driver ixgbe has native XDP"},
		})
		for _, m := range members {
			status.Events = append(status.Events, admin.Event{Time: exampleTime.Add(-time.Hour), VIP: view.Address, Service: "kube-apiserver", Member: m.ID, Change: "backend Ready"})
		}
	}
	status.Judge()
	return status
}

// troubled adds routers, a rollout, a failing backend and warnings.
func troubled(status admin.Status, warnings int) admin.Status {
	status.Drained, status.PermanentlyDrained, status.AlsoKey = true, true, "d4e5f6"
	for i := range status.VIPs {
		vip := &status.VIPs[i]
		vip.Announce, vip.AnnounceBy, vip.Members[2].Version = false, config.AnnounceByBGP, "v0.1.0"
		last := &vip.Services[0].Backends[2]
		last.State, last.Cause, last.Reason, last.Since = table.StateDraining, plan.CauseCheckFailed, "/readyz: 500, etcd failed", exampleTime.Add(-time.Minute)
		status.BGP = append(status.BGP, admin.BGPSession{
			Router: vip.Address.Prev(), Established: true, Since: exampleTime.Add(-time.Hour), RemoteAS: 65000, Announced: []netip.Addr{vip.Address},
			BFD: &loader.BFDSession{State: loader.BFDUp, DetectionTime: 150 * time.Millisecond},
		})
	}
	for i := range warnings {
		status.Warnings = append(status.Warnings, fmt.Sprintf("member %s has no agent that this node hears from, and gets no new connections: "+
			"start xdplb there, or run `xdplb cleanup` there", status.VIPs[0].Members[i%3].ID))
	}
	status.Judge()
	return status
}

// asWorker is the view of a client that has learnt the masters.
func asWorker(status admin.Status) admin.Status {
	status.Role, status.Self, status.Key, status.AlsoKey, status.BGP, status.Events = config.RoleClient, table.MemberID{}, "", "", nil, nil
	for i := range status.VIPs {
		vip := &status.VIPs[i]
		var known []netip.Addr
		for j, m := range vip.Members {
			known, vip.Services[0].Backends[j].Path = append(known, m.ID.Addr), ""
		}
		status.Masters = append(status.Masters, admin.Masters{Service: vip.Services[0].PortID().On(vip.Address), Known: known, From: known})
		vip.Members, vip.Interface, vip.Attachment = nil, "", admin.Attachment{}
	}
	status.Judge()
	return status
}

func pageOf(t *testing.T, page statusPage, status admin.Status) string {
	t.Helper()
	var text strings.Builder
	labtest.Check(t, page.write(&text, status))
	return text.String()
}

func TestStatusPagesAreThoseOfTheDocs(t *testing.T) {
	const path = "../../docs/status.md"
	docs := string(labtest.Must(os.ReadFile(path))(t))
	for _, status := range []admin.Status{
		exampleStatus("10.0.0.1%d", "cp%d", "10.0.0.10"),
		asWorker(exampleStatus("10.0.0.1%d", "cp%d", "10.0.0.10")),
		troubled(exampleStatus("2001:db8:0:1::1%d", "production-frankfurt-control-plane-%d.k8s.example.com", "2001:db8:ffff::10", "10.9.0.10"), 1),
	} {
		if page := pageOf(t, standardPage, status); !strings.Contains(docs, "```\n"+page+"```") {
			t.Errorf("%s lacks:\n%s", path, page)
		}
	}
}

func TestStatusOfAnOrdinaryClusterFits80By24(t *testing.T) {
	for _, address := range []string{"10.0.0.1%d", "192.168.100.10%d", "2001:db8:1234:5678::1%d", "2001:db8:1234:5678:9abc:deff:fe12:345%d"} {
		for _, hostname := range []string{"cp%d", "ip-192-168-100-10%d.eu-central-1.compute.internal", strings.Repeat("long-", 12) + "%d", strings.Repeat("主", 20) + "%d"} {
			for _, vips := range [][]string{{"10.0.0.10"}, {"192.168.100.100", "2001:db8:1234:5678::100"}} {
				expectFit(t, exampleStatus(address, hostname, vips...))
				for warnings := range 4 {
					expectFit(t, troubled(exampleStatus(address, hostname, vips...), warnings))
					expectFit(t, asWorker(troubled(exampleStatus(address, hostname, vips...), warnings)))
				}
			}
		}
	}
}

func expectFit(t *testing.T, status admin.Status) {
	t.Helper()
	page := pageOf(t, standardPage, status)
	expectWidth(t, page, standardColumns)
	flowed := strings.Join(strings.Fields(page), " ")
	lost := slices.ContainsFunc(status.Warnings, func(warning string) bool { return !strings.Contains(flowed, warning) })
	if failing := status.Condition != admin.Serving; strings.Count(page, "\n") >= standardRows || lost || strings.Contains(flowed, "etcd failed") != failing {
		t.Errorf("this is too long, or lacks a warning or a cause:\n%s", page)
	}
}

func expectWidth(t *testing.T, page string, columns int) {
	t.Helper()
	for line := range strings.SplitSeq(page, "\n") {
		if len(line) > columns || !utf8.ValidString(line) {
			t.Errorf("%q does not fit %d columns", line, columns)
		}
	}
}

func TestAllLeavesNothingOutAndStillWraps(t *testing.T) {
	status := troubled(exampleStatus("2001:db8::1%d", strings.Repeat("long-", 12)+"%d", "10.0.0.10", "10.0.0.20"), 3)
	status.Warnings = append(status.Warnings, strings.Repeat("主", 100), strings.Repeat("/directory", 20), "\x1b[2J")
	whole := standardPage
	whole.all = true
	page := pageOf(t, whole, status)
	expectWidth(t, page, standardColumns)
	for _, want := range []string{status.VIPs[0].Members[1].Hostname, "attach native", "forwarding auto", "ixgbe", "AS 65000", "Last changes", `\x1b[2J`} {
		if !strings.Contains(page, want) {
			t.Errorf("no %q in:\n%s", want, page)
		}
	}
}

func TestAWatchKeepsItsVerdictOnAnyScreen(t *testing.T) {
	status := troubled(exampleStatus("2001:db8::1%d", "cp%d", "10.0.0.10", "10.0.0.20"), 20)
	for _, size := range [][2]int{{80, 24}, {80, 5}, {40, 12}, {fewestColumns, 1}} {
		page := statusPage{screen: screen{terminal: true, columns: size[0], rows: size[1]}, now: exampleTime, earlier: &reading{at: exampleTime.Add(-time.Second)}}
		var output strings.Builder
		labtest.Check(t, page.rewrite(&output, status))
		text, cleared := strings.CutPrefix(output.String(), "\x1b[H\x1b[2J")
		expectWidth(t, text, size[0])
		if !cleared || !strings.HasPrefix(text, "DEGRADED") || strings.Count(text, "\n") >= size[1] {
			t.Errorf("on %v, this scrolls:\n%s", size, text)
		}
	}
}

func TestABackendThatIsDrainingIsShownByItsCause(t *testing.T) {
	var got []string
	for _, backend := range []plan.BackendView{
		{Cause: plan.CausePassive, Reason: "passive"},
		{Cause: plan.CauseAgentStopped, Reason: "no agent"},
		{Cause: plan.CauseCheckFailed, Reason: "connection refused"},
		{Reason: "drained"}, // from a member of the first release
		{},                  // from a dataplane without an agent
	} {
		backend.State = table.StateDraining
		got = append(got, stateOf(backend).String())
	}
	want := []string{"passive", "no agent (crashed or stopped)", "failing its check (connection refused)", "drained", "not Ready"}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Error(diff)
	}
}
