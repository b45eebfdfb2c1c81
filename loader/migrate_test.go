package loader

import (
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"sync"
	"syscall"
	"testing"

	"github.com/cilium/ebpf"

	"github.com/xdplb/xdplb/lab/labtest"
	"github.com/xdplb/xdplb/loader/table"
)

// rearrangedSchema is a release from which this build differs in every way that a conversion knows: nearly every
// field lies elsewhere, an array is shorter, one map is missing and another is extra.
func rearrangedSchema() schema {
	s := currentSchema()
	s.Version = 77
	for _, name := range []string{bpfMapTables, bpfMapLease, bpfMapMemo, bpfMapBackends, bpfMapEchoReplies, bpfMapRivals} {
		m := s.Maps[name]
		m.Value = rearranged(m.Value)
		s.Maps[name] = m
	}
	flows := s.Maps[bpfMapFlows].Inner
	flows.Key, flows.Value = rearranged(flows.Key), rearranged(flows.Value)

	reasons := s.Maps[bpfMapReasons]
	reasons.MaxEntries = uint32(len(reasonNames))
	s.Maps[bpfMapReasons] = reasons
	s.Maps["retired"] = s.Maps[bpfMapHeirs]
	delete(s.Maps, bpfMapHeirs)
	return s
}

// rearranged puts the fields in the order of their names, each with all its elements together.
func rearranged(r record) record {
	moved := record{Size: 8, Fields: map[string]field{}}
	for _, name := range slices.Sorted(maps.Keys(r.Fields)) {
		f := r.Fields[name]
		f.Offset, f.Strides = moved.Size, slices.Clone(f.Strides)
		size := f.Size
		for i, length := range slices.Backward(f.Lengths) {
			f.Strides[i] = size
			size *= length
		}
		moved.Fields[name] = f
		moved.Size += (size + 7) &^ 7
	}
	return moved
}

func pretendReleased(t *testing.T, released schema) {
	actual := releasedSchema
	releasedSchema = func() schema { return released }
	t.Cleanup(func() { releasedSchema = actual })
}

// A migratingNode is a node with the connect hook, and something in every map that outlasts an agent.
type migratingNode struct {
	*node
	cgroup string
	state  lastingState
	sent   BackendCounters
}

type lastingState struct {
	Instance  table.Instance
	Table     table.Table
	Memo      Memo
	Lease     Lease
	Rival     Rival
	NATOpened uint64
	Flows     []string
	Steerings ebpf.MapID
}

func lastingStateOf(t *testing.T, d *Dataplane) lastingState {
	t.Helper()
	state := lastingState{
		Instance: d.Instance(), Table: d.Table(), Memo: must(d.Memo()), Lease: must(d.Lease()),
		Rival: must(d.Rivals())[ipv4.address(hostVIP)], NATOpened: must(d.Counters()).Reasons["nat_opened"],
		Steerings: mapID(d.maps.Steerings),
	}
	check(t, d.VisitFlows(func(flow Flow) {
		state.Flows = append(state.Flows, fmt.Sprint(flow.Client, flow.Service, flow.Source, flow.Backend, flow.State))
	}))
	return state
}

func mapID(m *ebpf.Map) ebpf.MapID {
	id, _ := must(m.Info()).ID()
	return id
}

// startMigratingNode returns a node in this build's layout, without an agent.
func startMigratingNode(t *testing.T, h attachKind) *migratingNode {
	t.Helper()
	m := &migratingNode{node: startNode(t, h), cgroup: newCgroup(t)}
	t.Cleanup(func() { check(t, Remove(m.directory)) })
	must(m.AttachConnectHook(m.cgroup))

	m.maxFlows = 16
	translating := m.table(ipv4, ipv4.natService(0, underNAT), forwarded)
	translating.NATPorts = usualNATPorts
	check(t, m.Commit(translating))
	m.send(t, ipv4.segment(freshPort(), natPort).asSYN().bytes())
	eventually(t, "a flow is open", func() bool { return must(m.Counters()).Reasons["nat_opened"] == 1 })
	check(t, errors.Join(
		m.SetMemo(Memo{Drained: true, Sysctls: map[table.Ifindex]ARPSysctls{2: {0, 1}, 7: {3, 2}}}),
		m.SetLease(Lease{1, 2, 3, 4}),
		m.maps.Rivals.Put(firstEntry, &bpfRival{Mac: encodeMAC(mac(hostClient)), Seen: 1}),
	))

	m.state, m.sent = lastingStateOf(t, m.Dataplane), m.node.sent()
	equal(t, "flows", len(m.state.Flows), 1)
	check(t, m.Close())
	return m
}

// expectServing checks what must hold at every moment, and returns the layout that is pinned.
func (m *migratingNode) expectServing(t *testing.T) (layout uint32) {
	t.Helper()
	m.expectForwarding(t)
	equal(t, "programs of the connect hook", len(cgroupPrograms(m.cgroup)), len(connectPrograms))

	pins := listPins(m.directory)
	d, err := Open(m.directory)
	check(t, err)
	defer d.Close()
	equal(t, "state", lastingStateOf(t, d), m.state)
	equal(t, "pins after a look", listPins(m.directory), pins)
	if sent := must(d.Counters()).Backends[member(hostSelf+1)]; sent.Packets < m.sent.Packets || sent.SYNs != m.sent.SYNs {
		t.Fatalf("the counters went from %+v to %+v", m.sent, sent)
	}

	if d.pinnedLayout == currentLayout {
		m.expectProgramsUse(t, d.maps.set())
	} else {
		// This is all that the release's Open does.
		must(openPinnedMaps(releasedSchema().specs(), m.directory.maps())).close()
	}
	return d.pinnedLayout
}

// expectProgramsUse asks the kernel whether an attached program has a map of a known name that is not in the set.
func (m *migratingNode) expectProgramsUse(t *testing.T, set mapSet) {
	t.Helper()
	on := m.hooks()
	for _, id := range slices.Concat(on.TC, cgroupPrograms(m.cgroup), []ebpf.ProgramID{on.XDP}) {
		if id == 0 {
			continue
		}
		program := must(ebpf.NewProgramFromID(id))
		used, _ := must(program.Info()).MapIDs()
		check(t, program.Close())
		for _, usedID := range used {
			usedMap := must(ebpf.NewMapFromID(usedID))
			name := must(usedMap.Info()).Name
			check(t, usedMap.Close())
			if pinned := set[name]; pinned != nil && mapID(pinned) != usedID {
				t.Fatalf("%s uses another %s than the pinned one", programName(id), name)
			}
		}
	}
}

// A direction is one way of a migration.
type direction string

const (
	upgrading   direction = "up"
	downgrading direction = "down"
)

func (way direction) target() schema {
	if way == upgrading {
		return currentSchema()
	}
	return releasedSchema()
}

// take goes the way as a new process would, with a function that is called before each step.
func (way direction) take(pins Pins, clsact bool, beforeStep func() error) error {
	d, err := Open(pins)
	if err != nil {
		return err
	}
	defer d.Close()
	d.withoutTCX, d.beforeStep = clsact, beforeStep
	if way == upgrading {
		return d.Pin(pins)
	}
	return d.downgrade()
}

// arrive goes the whole way, and checks that nothing is left of the other layout or of the journey.
func (m *migratingNode) arrive(t *testing.T, way direction) {
	t.Helper()
	check(t, way.take(m.directory, m.withoutTCX, func() error { return nil }))
	equal(t, "layout", m.expectServing(t), way.target().Version)
	equal(t, "pinned maps", must(listNames(m.directory.maps())), slices.Sorted(maps.Keys(way.target().Maps)))
	equal(t, "directories", must(listNames(string(m.directory))), []string{"links", "maps"})
}

func TestMigrationCarriesEverythingBothWays(t *testing.T) {
	pretendReleased(t, rearrangedSchema())
	eachAttachKind(t, func(t *testing.T, h attachKind) {
		m := startMigratingNode(t, h)
		m.arrive(t, downgrading)

		memo := must(ebpf.LoadPinnedMap(filepath.Join(m.directory.maps(), bpfMapMemo), nil))
		defer memo.Close()
		drainedAt := releasedSchema().Maps[bpfMapMemo].Value.Fields["drained"].Offset
		equal(t, "the drain in its new place", must(memo.LookupBytes(firstEntry))[:drainedAt+1], append(make([]byte, drainedAt), 1))

		m.arrive(t, upgrading)
		equal(t, "programs", m.hooks().names(), programsOf[h.Mode])
	})
}

func TestMigrationKeepsTheMapsThatAreTheSame(t *testing.T) {
	released := currentSchema()
	released.Version = 77
	tables := released.Maps[bpfMapTables]
	tables.Value = rearranged(tables.Value)
	released.Maps[bpfMapTables] = tables
	pretendReleased(t, released)

	m := startMigratingNode(t, attachKind{Mode: TC})
	ids := func() map[string]ebpf.MapID {
		ids := map[string]ebpf.MapID{}
		for name := range released.Maps {
			pinned := must(ebpf.LoadPinnedMap(filepath.Join(m.directory.maps(), name), nil))
			ids[name] = mapID(pinned)
			check(t, pinned.Close())
		}
		return ids
	}
	for _, way := range []direction{downgrading, upgrading} {
		before := ids()
		m.arrive(t, way)
		replaced := ids()
		maps.DeleteFunc(replaced, func(name string, id ebpf.MapID) bool { return id == before[name] })
		equal(t, "replaced maps", slices.Sorted(maps.Keys(replaced)), []string{bpfMapActiveTable, bpfMapTables})
	}
}

func TestMigrationDownLeavesNothingOfUDP(t *testing.T) {
	pretendReleased(t, fewDifferences())
	m := startMigratingNode(t, attachKind{Mode: TC})
	m.restart(t)
	both := m.Table()
	both.VIPs[0].Services = append(both.VIPs[0].Services, ipv4.udpService(forwarded.Port, taker), ipv4.udpService(53, taker))
	check(t, m.Commit(both))
	must(m.AttachDatagramHook(m.cgroup))
	check(t, m.Close())
	equal(t, "programs of both hooks", len(cgroupPrograms(m.cgroup)), len(connectPrograms)+len(datagramPrograms))

	// That expects the earlier table, and only the connect hook.
	m.arrive(t, downgrading)
}

func TestMigrationDetachesWhatItsTableDoesNotList(t *testing.T) {
	pretendReleased(t, fewDifferences())
	m, unlisted := startMigratingNode(t, attachKind{Mode: TC}), newWire(t, "eth1")
	m.restart(t)
	listing := m.Table()
	listing.Links = append(listing.Links, table.Link{Index: unlisted.ifindex, MAC: mac(hostSelf)})
	check(t, m.Commit(listing))
	must(m.Attach(unlisted.ifindex, Native))
	check(t, errors.Join(m.Commit(m.state.Table), m.Close()))

	m.arrive(t, downgrading)
	m.arrive(t, upgrading)
	equal(t, "hooks of the unlisted interface", unlisted.hooks(), hooks{})
}

// An interruption ends a migration before a step, and reports false if the migration had no such step.
type interruption func(t *testing.T, m *migratingNode, way direction, step int) bool

func interruptByError(t *testing.T, m *migratingNode, way direction, step int) bool {
	err := way.take(m.directory, m.withoutTCX, func() error {
		if step--; step == -1 {
			return errInjected
		}
		return nil
	})
	if !errors.Is(err, errInjected) {
		check(t, err)
	}
	return step < 0
}

const killedVariable = "XDPLB_LOADER_TEST_KILLED"

// A killedMigration is the order for a process that kills itself on the way.
type killedMigration struct {
	Pins Pins
	Way  direction
	Step int
}

func interruptByDeath(t *testing.T, m *migratingNode, way direction, step int) bool {
	cmd := exec.CommandContext(t.Context(), "/proc/self/exe")
	order := must(json.Marshal(killedMigration{m.directory, way, step}))
	cmd.Env = append(os.Environ(), killedVariable+"="+string(order))
	output, err := cmd.CombinedOutput()
	if err != nil && (cmd.ProcessState == nil || cmd.ProcessState.Sys().(syscall.WaitStatus).Signal() != syscall.SIGKILL) {
		t.Fatalf("%v: %s", err, output)
	}
	return err != nil
}

// That process must stay in its parent's namespaces, so it never gets to TestMain.
func init() {
	var order killedMigration
	if json.Unmarshal([]byte(os.Getenv(killedVariable)), &order) != nil {
		return
	}
	releasedSchema = sync.OnceValue(fewDifferences)
	err := order.Way.take(order.Pins, false, func() error {
		if order.Step--; order.Step == -1 {
			return syscall.Kill(os.Getpid(), syscall.SIGKILL)
		}
		return nil
	})
	if err != nil {
		log.Fatal(err)
	}
	os.Exit(0)
}

// fewDifferences has one of each kind of step, where rearrangedSchema would repeat some for every map.
func fewDifferences() schema {
	s, all := currentSchema(), rearrangedSchema()
	s.Version, s.Maps[bpfMapTables], s.Maps["retired"] = all.Version, all.Maps[bpfMapTables], all.Maps["retired"]
	delete(s.Maps, bpfMapHeirs)
	return s
}

func TestMigrationSurvivesAnInterruptionAtAnyStep(t *testing.T) {
	pretendReleased(t, fewDifferences())
	// Both leave the same pins at a given step, so between them each such state is left in either direction.
	for name, row := range map[string]struct {
		interrupt interruption
		goesOn    bool
	}{"error": {interruptByError, false}, "death": {interruptByDeath, true}} {
		for _, ways := range labtest.Variants(t, [2]direction{upgrading, downgrading}, [2]direction{downgrading, upgrading}) {
			way, back := ways[0], ways[1]
			t.Run(fmt.Sprint(name, " ", way), func(t *testing.T) {
				m := startMigratingNode(t, attachKind{Mode: Native})
				m.arrive(t, back)
				left := map[uint32]int{}
				for step := 0; row.interrupt(t, m, way, step); step++ {
					left[m.expectServing(t)]++
					if row.goesOn {
						m.arrive(t, way)
					}
					m.arrive(t, back)
				}
				t.Logf("interruptions by the layout that they left: %v", left)
				equal(t, "layouts that were left", len(left), 2)
			})
		}
	}
}
