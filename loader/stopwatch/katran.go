package stopwatch

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"
)

// Katran's global counters follow those of its VIPs.
const (
	katranLookups     uint32 = 0 // packets for a VIP, and those of them that were hashed
	katranNewFlowRate uint32 = 2
)

// KatranFlows is the size given to Katran's connection table, whose object has only a placeholder.
const KatranFlows = 1 << 21

// A Katran is the balancer of github.com/facebookincubator/katran, loaded from the user's own build
// and attached nowhere.
type Katran struct {
	Program *ebpf.Program

	collection     *ebpf.Collection
	vips, backends uint32
}

// KatranCounters say which way packets went.
type KatranCounters struct {
	Forwarded uint64
	Hashed    uint64 // forwarded without help from the connection table
}

// LoadKatran loads a compiled balancer, with a connection table and no VIPs.
func LoadKatran(object string) (*Katran, error) {
	spec, err := ebpf.LoadCollectionSpec(object)
	if err != nil {
		return nil, fmt.Errorf("read Katran's balancer: %w", err)
	}
	for _, name := range []string{"vip_map", "ch_rings", "reals", "stats", "lru_mapping"} {
		if spec.Maps[name] == nil {
			return nil, fmt.Errorf("%q has no map %s: name the object compiled from Katran's balancer.bpf.c", object, name)
		}
	}
	const entry = "balancer_ingress"
	flows := spec.Maps["lru_mapping"].InnerMap
	if flows == nil || spec.Programs[entry] == nil {
		return nil, fmt.Errorf("%q lacks %s or its connection table: use a newer Katran", object, entry)
	}
	flows.MaxEntries = KatranFlows

	collection, err := ebpf.NewCollection(spec)
	if err != nil {
		return nil, fmt.Errorf("load Katran's balancer: %w", err)
	}
	k := &Katran{Program: collection.Programs[entry], collection: collection}
	if err := k.addConnectionTable(flows); err != nil {
		k.Close()
		return nil, fmt.Errorf("make Katran's connection table: %w", err)
	}
	return k, nil
}

// addConnectionTable gives every core the same table, since the one timing thread may move between them.
func (k *Katran) addConnectionTable(spec *ebpf.MapSpec) error {
	flows, err := ebpf.NewMap(spec)
	if err != nil {
		return err
	}
	defer flows.Close()
	cores, err := ebpf.PossibleCPU()
	for core := 0; core < cores && err == nil; core++ {
		err = k.collection.Maps["lru_mapping"].Put(uint32(core), flows)
	}
	return err
}

// Close unloads the balancer.
func (k *Katran) Close() { k.collection.Close() }

// AddVIP spreads a TCP service evenly over backends.
func (k *Katran) AddVIP(service netip.AddrPort, backends []netip.Addr) error {
	maps := k.collection.Maps
	first := k.backends + 1 // 0 is nobody
	for _, backend := range backends {
		var value [20]byte
		copy(value[:], backend.AsSlice())
		if backend.Is6() {
			value[16] = 1
		}
		k.backends++
		if err := maps["reals"].Put(k.backends, value); err != nil {
			return fmt.Errorf("add a backend to Katran: %w", err)
		}
	}

	size := maps["ch_rings"].MaxEntries() / maps["vip_map"].MaxEntries()
	slots, choices := make([]uint32, size), make([]uint32, size)
	for i := range size {
		slots[i], choices[i] = k.vips*size+i, first+i%uint32(len(backends))
	}
	_, err := maps["ch_rings"].BatchUpdate(slots, choices, nil)

	var key [20]byte
	copy(key[:], service.Addr().AsSlice())
	binary.BigEndian.PutUint16(key[16:], service.Port())
	key[18] = unix.IPPROTO_TCP
	if err := errors.Join(err, maps["vip_map"].Put(key, [2]uint32{0, k.vips})); err != nil {
		return fmt.Errorf("add a VIP to Katran: %w", err)
	}
	k.vips++
	return nil
}

// ForgetFlood restarts the count of new flows, above which Katran stops remembering them for a second.
func (k *Katran) ForgetFlood() error {
	return k.collection.Maps["stats"].Put(k.globalCounter(katranNewFlowRate), [][2]uint64{})
}

// Counters returns the totals over all cores.
func (k *Katran) Counters() (counters KatranCounters, err error) {
	lookups, err := k.sum(k.globalCounter(katranLookups))
	counters.Hashed = lookups[1]
	for vip := uint32(0); vip < k.vips && err == nil; vip++ {
		var sent [2]uint64
		sent, err = k.sum(vip)
		counters.Forwarded += sent[0]
	}
	return counters, err
}

func (k *Katran) globalCounter(offset uint32) uint32 {
	return k.collection.Maps["vip_map"].MaxEntries() + offset
}

func (k *Katran) sum(counter uint32) (total [2]uint64, err error) {
	var cores [][2]uint64
	err = k.collection.Maps["stats"].Lookup(counter, &cores)
	for _, pair := range cores {
		total[0], total[1] = total[0]+pair[0], total[1]+pair[1]
	}
	return total, err
}

// LoadKatranDecap loads the program by which Katran's backends unwrap its packets. The caller must close it.
func LoadKatranDecap(object string) (*ebpf.Program, error) {
	const entry = "xdpdecap"
	collection, err := ebpf.LoadCollection(object)
	if err != nil {
		return nil, fmt.Errorf("load Katran's decapsulation: %w", err)
	}
	defer collection.Close()
	if collection.Programs[entry] == nil {
		return nil, fmt.Errorf("%q has no program %s: name the object compiled from Katran's decap.bpf.c", object, entry)
	}
	return collection.DetachProgram(entry), nil
}
