package main

import (
	"encoding/json"
	"errors"
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"golang.org/x/sys/unix"

	"github.com/xdplb/xdplb/lab/labtest"
	"github.com/xdplb/xdplb/loader"
	"github.com/xdplb/xdplb/loader/table"
)

// pinExample moves the test's thread to namespaces that end with it, and leaves a dataplane there.
func pinExample(t *testing.T) loader.Pins {
	t.Helper()
	labtest.RequireRoot(t)
	runtime.LockOSThread()
	directory := t.TempDir()
	if err := unix.Unshare(unix.CLONE_NEWNS | unix.CLONE_NEWNET); err != nil {
		t.Fatal(err)
	}
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
		t.Fatal(err)
	}
	if err := unix.Mount("bpf", directory, "bpf", 0, ""); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = unix.Unmount(directory, unix.MNT_DETACH) })

	dataplane, err := loader.Create()
	if err != nil {
		t.Fatal(err)
	}
	pins := loader.Pins(filepath.Join(directory, "xdplb"))
	if err := errors.Join(dataplane.Commit(exampleMapsTable()), dataplane.Pin(pins), dataplane.Close()); err != nil {
		t.Fatal(err)
	}
	return pins
}

func exampleMapsTable() table.Table {
	first, second := table.MemberID{Addr: netip.MustParseAddr("10.0.0.11")}, table.MemberID{Addr: netip.MustParseAddr("10.0.0.12")}
	stations := []table.Station{{Member: first, Address: first.Addr, MAC: table.MAC{2, 5: 1}}, {Member: second, Address: second.Addr, MAC: table.MAC{2, 5: 2}}}
	api := table.Service{
		Name: "api", Port: 6443, Target: netip.MustParseAddrPort("10.0.0.10:6443"), Peers: []netip.AddrPort{netip.MustParseAddrPort("10.0.0.12:6443")},
		Backends: []table.Backend{{Member: first, Roles: table.Live | table.MayOwn}, {Member: second, Roles: table.Ready | table.Live | table.MayOwn}},
	}
	return table.Table{
		Self:    first,
		Links:   []table.Link{{Index: 1, MAC: stations[0].MAC, IPv4: first.Addr}},
		Members: []table.Member{{ID: first, Instance: 1}, {ID: second, Instance: 2}},
		VIPs: []table.VIP{
			{Address: netip.MustParseAddr("10.0.0.10"), Link: 1, Holder: true, Stations: stations, Services: []table.Service{api}},
			{Address: netip.MustParseAddr("fd00::10"), Services: []table.Service{{Name: "web\x1b[2J\n\t", Port: 80, Patient: true}}},
		},
	}
}

func dumpMaps(pins loader.Pins, args ...string) (string, error) {
	var output strings.Builder
	cmd := newMapsDumpCommand(process{stdout: &output}, pins)
	cmd.SilenceUsage, cmd.SilenceErrors = true, true
	cmd.SetArgs(append([]string{}, args...))
	err := cmd.Execute()
	return output.String(), err
}

func TestMapsDumpTable(t *testing.T) {
	got, err := dumpMaps(pinExample(t), "tables")
	want := `links: interfaces that run the dataplane
  INTERFACE  MODE          MAC                IPV4       IPV6
  lo         not attached  02:00:00:00:00:01  10.0.0.11  -

members: nodes that run one
  MEMBER     INSTANCE
  10.0.0.11  0000000000000001  this node
  10.0.0.12  0000000000000002

vips: addresses, and where members are on their segments
  10.0.0.10 on lo: this node is the holder
    MEMBER     ADDRESS    MAC
    10.0.0.11  10.0.0.11  02:00:00:00:00:01
    10.0.0.12  10.0.0.12  02:00:00:00:00:02
  fd00::10: for this node's own clients only

services: backends and their shares of the slots (hash buckets)
  10.0.0.10:6443 api
    this node's backend: 10.0.0.10:6443, not Ready
    peers for its own clients: 10.0.0.12:6443
    a packet that nobody takes: is answered with a reset
    BACKEND    STATE     SLOTS                             NEW CONNECTIONS
    10.0.0.11  Draining   50.0%  ############............    0.0%
    10.0.0.12  Ready      50.0%  ############............  100.0%

  [fd00::10]:80 web\x1b[2J\n\t
    peers for its own clients: none
    a packet that nobody takes: is dropped, as its backend may return
`
	if diff := cmp.Diff(want, got); err != nil || diff != "" {
		t.Errorf("error %v, and (-want +got):\n%s", err, diff)
	}
}

func TestMapsDumpRecords(t *testing.T) {
	vip, id := netip.MustParseAddr("10.0.0.10"), table.MemberID{Addr: netip.MustParseAddr("10.0.0.12")}
	heir := netip.AddrPortFrom(id.Addr, 6443)
	dump := loader.Dump{
		Identity: &loader.IdentityDump{Layout: 1, Instance: 0xabc},
		Lease:    &loader.LeaseDump{Revision: 7, ExpiresIn: -90 * time.Second},
		Counters: &loader.Counters{
			Reasons:  map[loader.Reason]uint64{"reset": 2, "accepted": 1},
			Backends: map[table.MemberID]loader.BackendCounters{id: {Packets: 1, Bytes: 2, SYNs: 3, Misses: 4}},
		},
		Echoes:    []loader.EchoDump{{Probe: 3, Member: id, Instance: 2, Revision: 5, AgentPresent: true, RoundTrip: 41200, Age: time.Second}},
		Rivals:    []loader.RivalDump{{VIP: vip, Rival: loader.Rival{MAC: table.MAC{2}, Yielded: true}}},
		Heirs:     []loader.HeirDump{{VIP: vip, Port: 443, Endpoint: heir, Age: time.Millisecond, InUse: true}},
		Steerings: []loader.SteeringDump{{Client: netip.MustParseAddrPort("10.0.0.11:40000"), Dialled: netip.AddrPortFrom(vip, 443), Actual: heir}},
		Memo:      &loader.MemoDump{Drained: true, Sysctls: []loader.SysctlsDump{{Interface: loader.Interface{Index: 9}, ARPSysctls: loader.ARPSysctls{Announce: 2}}}},
	}
	want := `identity: which dataplane this is
  instance 0000000000000abc, layout 1, table 0 in use

lease: whether an agent is present
  no agent for 1m30s; the last was at revision 7

links: interfaces that run the dataplane
  none

members: nodes that run one
  none

vips: addresses, and where members are on their segments
  none

services: backends and their shares of the slots (hash buckets)
  none

hints: where connections were last found, if not where the hash puts them
  none

counters: packets by backend and by reason
  BACKEND    PACKETS  BYTES  SYNS  SENT BACK
  10.0.0.12  1        2      3     4

  REASON    COUNT
  accepted  1
  reset     2

echoes: latest replies of other dataplanes
  PROBE  MEMBER     INSTANCE          AGENT    REVISION  ROUND TRIP  AGE
  3      10.0.0.12  0000000000000002  present  5         41µs        1s

rivals: other machines' claims to a VIP
  VIP        MAC                YIELDED
  10.0.0.10  02:00:00:00:00:00  yes

heirs: backends heard of while no agent was present
  SERVICE        HEIR            AGE  IN USE
  10.0.0.10:443  10.0.0.12:6443  1ms  yes

steerings: this node's own redirected connections
  CLIENT           DIALLED        REACHED
  10.0.0.11:40000  10.0.0.10:443  10.0.0.12:6443

flows: connections under NAT
  none

condemned: connections of members that are Gone
  none

sightings: a sample of the clients whose handshakes came to this node
  none

bfd: sessions with routers that the dataplane answers
  none

memo: what one agent leaves for the next
  this node is drained
  interface 9 (gone) had arp_ignore 0 and arp_announce 2
`
	var got strings.Builder
	err := writeMaps(&got, mapSections(), dump)
	if diff := cmp.Diff(want, got.String()); err != nil || diff != "" {
		t.Errorf("error %v, and (-want +got):\n%s", err, diff)
	}
}

func TestMapsDumpSummarizesUnlessAskedForMore(t *testing.T) {
	pins := pinExample(t)
	for args, wantSummary := range map[string]bool{"": true, "--vip 10.0.0.10": true, "--all": false, "--rows": false, "counters": false} {
		got, err := dumpMaps(pins, strings.Fields(args)...)
		// No packet has been counted.
		if err != nil || strings.Contains(got, "This is a summary") != wantSummary || strings.Contains(got, "accepted") == wantSummary {
			t.Errorf("%q: error %v, and:\n%.3000s", args, err, got)
		}
	}
}

func TestMapsSummaryOfTheLargestDataplaneIsUnder100Lines(t *testing.T) {
	const many = 64
	dump := loader.Dump{
		Identity: &loader.IdentityDump{}, Lease: &loader.LeaseDump{}, Memo: &loader.MemoDump{Sysctls: make([]loader.SysctlsDump, many)},
		Counters: &loader.Counters{Reasons: map[loader.Reason]uint64{"accepted": 1, "reset": 0}},
		Links:    make([]loader.LinkDump, many), Members: make([]loader.MemberDump, many), VIPs: make([]loader.VIPDump, many),
		Services: make([]loader.ServiceDump, many), Hints: make([]loader.Hint, many), Rivals: make([]loader.RivalDump, many),
		Heirs: make([]loader.HeirDump, many), Steerings: make([]loader.SteeringDump, many), Flows: make([]loader.Flow, 100_000),
		Condemned: make([]loader.Condemnation, many), Sightings: make([]loader.Sighting, many), BFD: make([]loader.BFDSession, many),
	}
	for i := range 3000 {
		member := table.MemberID{Addr: netip.AddrFrom4([4]byte{10, 0, 0, byte(11 + i%2)})}
		dump.Echoes = append(dump.Echoes, loader.EchoDump{Member: member, Age: time.Duration(3000-i) * time.Millisecond})
	}

	var summary strings.Builder
	labtest.Check(t, writeMapsSummary(&summary, mapSections(), dump))
	got := summary.String()
	if lines := strings.Count(got, "\n"); lines >= 100 || strings.Contains(got, "reset ") {
		t.Errorf("%d lines, or a count of zero, in:\n%s", lines, got)
	}
	for _, want := range []string{`entries: 100000`, `accepted +1`, `10\.0\.0\.11 .* 2ms\n.* 10\.0\.0\.12 .* 1ms\n\n`, `and \d+ more lines in .xdplb maps dump members`} {
		if !regexp.MustCompile(want).MatchString(got) {
			t.Errorf("no %s in:\n%s", want, got)
		}
	}
}

func TestMapsDumpCoversEveryPinnedMap(t *testing.T) {
	pins := pinExample(t)
	pinned, err := os.ReadDir(filepath.Join(string(pins), "maps"))
	if err != nil || len(pinned) == 0 {
		t.Fatalf("%d maps are pinned: %v", len(pinned), err)
	}
	for _, entry := range pinned {
		if _, err := dumpMaps(pins, entry.Name()); err != nil {
			t.Error(err)
		}
	}
	for _, section := range mapSections() {
		var fields map[string]json.RawMessage
		output, err := dumpMaps(pins, section.name, "-o", "json")
		err = errors.Join(err, json.Unmarshal([]byte(output), &fields))
		if got := slices.Collect(maps.Keys(fields)); err != nil || !slices.Equal(got, []string{section.name}) {
			t.Errorf("%s has fields %v: %v", section.name, got, err)
		}
	}
}

func TestMapsDumpFilters(t *testing.T) {
	pins := pinExample(t)
	for args, want := range map[string]string{
		"":                                     "10.0.0.10 fd00::10 6443 80",
		"--vip FD00::10":                       "fd00::10 80",
		"--service api":                        "10.0.0.10 6443",
		"--service 80":                         "fd00::10 80",
		"--vip 10.0.0.10 --service api --rows": "10.0.0.10 6443 16384",
		"--vip 10.0.0.9":                       "the dataplane has no VIP 10.0.0.9; it has: 10.0.0.10, fd00::10",
		"--vip 10.0.0.10 --service 80":         `the dataplane has no service "80"; it has: api (6443)`,
		"flows\x1b": `there is no map "flows\x1b": use one of identity, lease, links, members, vips, services, hints, counters, ` +
			"echoes, rivals, heirs, steerings, flows, condemned, sightings, bfd, memo",
	} {
		if got := summariseMaps(dumpMaps(pins, strings.Fields(args+" -o json")...)); got != want {
			t.Errorf("%q: got %q, want %q", args, got, want)
		}
	}
}

// summariseMaps lists a dump's VIPs, and its services' ports and numbers of rows.
func summariseMaps(output string, err error) string {
	var dump loader.Dump
	if err == nil {
		err = json.Unmarshal([]byte(output), &dump)
	}
	if err != nil {
		return err.Error()
	}
	var words []string
	for _, vip := range dump.VIPs {
		words = append(words, vip.Address.String())
	}
	for _, service := range dump.Services {
		if words = append(words, strconv.Itoa(int(service.Port))); service.Rows != nil {
			words = append(words, strconv.Itoa(len(service.Rows)))
		}
	}
	return strings.Join(words, " ")
}

func TestMapsDumpWithoutADataplane(t *testing.T) {
	labtest.RequireRoot(t)
	if _, err := dumpMaps(loader.Pins(t.TempDir())); !errors.Is(err, loader.ErrNoDataplane) {
		t.Errorf("got %v", err)
	}
}
