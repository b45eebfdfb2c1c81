package loader

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"weak"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"

	"github.com/xdplb/xdplb/loader/table"
)

// firstEntry is the key of a map with one entry.
const firstEntry uint32 = 0

// A Dataplane is a handle on the maps and attachments in the kernel. It is not safe for concurrent
// use, except for the methods that say so.
type Dataplane struct {
	spec  *ebpf.CollectionSpec // without its programs
	stock stock

	maps        bpfMaps
	instance    table.Instance
	netnsCookie uint64

	live    *bpfTable
	layout  layout
	active  uint32
	rowSets map[uint32]*ebpf.Map // those opened so far
	writer  bool                 // see becomeWriter
	settled <-chan error         // nil unless the spare table may still have readers

	pins         Pins   // empty until pinned
	pinnedLayout uint32 // which is not that of the maps above until Pin has migrated them
	interfaces   map[table.Ifindex]*attachment
	cgroup       *cgroupHooks

	// Tests use these to fail each step of an upgrade, to attach as on an older kernel, and to fill the NAT table.
	beforeStep func() error
	withoutTCX bool
	maxFlows   int
}

// Create makes a dataplane with empty tables. Until it is pinned, closing it leaves no trace.
func Create() (*Dataplane, error) {
	d, err := newDataplane()
	if err != nil {
		return nil, err
	}
	if err := d.spec.LoadAndAssign(&d.maps, nil); err != nil {
		return nil, explainLoad("create maps", err)
	}
	if err := d.initialise(); err != nil {
		return nil, errors.Join(err, d.Close())
	}
	return d, nil
}

func newDataplane() (*Dataplane, error) {
	spec, err := loadBpf()
	if err != nil {
		return nil, err
	}
	mapsOnly := *spec
	mapsOnly.Programs = nil
	cookie, err := netnsCookie()
	if err != nil {
		return nil, err
	}
	return &Dataplane{
		spec:         &mapsOnly,
		stock:        stock{programs: map[variant]*ebpf.Program{}, spec: weak.Make(spec)},
		netnsCookie:  cookie,
		pinnedLayout: currentLayout,
		rowSets:      map[uint32]*ebpf.Map{},
		interfaces:   map[table.Ifindex]*attachment{},
		maxFlows:     MaxFlows,
		beforeStep:   func() error { return nil },
	}, nil
}

func (d *Dataplane) initialise() error {
	d.instance = table.Instance(rand.Uint64() | 1)
	if err := d.setPinnedLayout(currentLayout); err != nil {
		return err
	}
	if err := d.readLive(); err != nil {
		return err
	}
	return d.Commit(table.Table{})
}

// Instance identifies this life of the dataplane.
func (d *Dataplane) Instance() table.Instance { return d.instance }

// Close lets go of the dataplane. What is pinned goes on working.
func (d *Dataplane) Close() error {
	var err error
	if d.settled != nil {
		err = <-d.settled
		d.settled = nil
	}
	for _, attached := range d.interfaces {
		attached.close()
	}
	if d.cgroup != nil {
		d.cgroup.close()
	}
	d.stock.close()
	for _, set := range d.rowSets {
		_ = set.Close()
	}
	return errors.Join(err, d.maps.Close())
}

// byName returns the address of each map's field, by the map's name in C and among the pins.
func (m *bpfMaps) byName() map[string]**ebpf.Map {
	return map[string]**ebpf.Map{
		bpfMapActiveTable: &m.ActiveTable,
		bpfMapBackends:    &m.Backends,
		bpfMapEchoReplies: &m.EchoReplies,
		bpfMapFlows:       &m.Flows,
		bpfMapHeirs:       &m.Heirs,
		bpfMapIdentity:    &m.Identity,
		bpfMapLease:       &m.Lease,
		bpfMapMemo:        &m.Memo,
		bpfMapOpenings:    &m.Openings,
		bpfMapReasons:     &m.Reasons,
		bpfMapRivals:      &m.Rivals,
		bpfMapRowSets:     &m.RowSets,
		bpfMapSteerings:   &m.Steerings,
		bpfMapTables:      &m.Tables,
		bpfMapWalkedSyns:  &m.WalkedSyns,
	}
}

// netnsCookie identifies this network namespace, so that the connect hook can tell it from a pod's.
func netnsCookie() (uint64, error) {
	socket, err := unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return 0, fmt.Errorf("open socket: %w", err)
	}
	defer unix.Close(socket)

	cookie, err := unix.GetsockoptUint64(socket, unix.SOL_SOCKET, unix.SO_NETNS_COOKIE)
	if err != nil {
		return 0, fmt.Errorf("this kernel lacks SO_NETNS_COOKIE: %s: %w", kernelRemedy, err)
	}
	return cookie, nil
}
