package loader

import (
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/cilium/ebpf"

	"github.com/xdplb/xdplb/loader/table"
)

// MaxFlows is how many connections can be under NAT at once, the recently closed among them.
const MaxFlows = int(bpfLimitMAX_FLOWS)

// A Flow is a connection under NAT.
type Flow struct {
	Client  netip.AddrPort `json:"client"`
	Service netip.AddrPort `json:"service"`
	// Source is where the backend sees the connection come from.
	Source    netip.AddrPort `json:"source"`
	Backend   netip.AddrPort `json:"backend"`
	State     FlowState      `json:"state"`
	ExpiresIn time.Duration  `json:"expiresInNanoseconds"`
}

// A FlowState is how far a connection under NAT has come.
type FlowState string

// The states, in the order of a connection's life.
const (
	FlowOpening FlowState = "opening"
	FlowOpen    FlowState = "open"
	FlowClosed  FlowState = "closed"
)

func decodeFlow(key bpfFlowKey, client bpfFlowEntry, now KernelTime) Flow {
	flow := Flow{
		Client: key.remote(), Service: key.local(), Source: client.Twin.local(), Backend: client.Twin.remote(),
		State: FlowOpen, ExpiresIn: time.Duration(KernelTime(client.ExpiresAt) - now),
	}
	switch {
	case client.Reset != 0 || client.ClientClosed != 0 && client.BackendClosed != 0:
		flow.State = FlowClosed
	case client.Established == 0:
		flow.State = FlowOpening
	}
	return flow
}

func (k bpfFlowKey) remote() netip.AddrPort {
	return netip.AddrPortFrom(k.Remote.decode(), swapPort(k.RemotePort))
}

func (k bpfFlowKey) local() netip.AddrPort {
	return netip.AddrPortFrom(k.Local.decode(), swapPort(k.LocalPort))
}

// flowTable opens the table, or returns ebpf.ErrKeyNotExist if NAT was never needed.
func (d *Dataplane) flowTable() (flows *ebpf.Map, err error) {
	err = d.maps.Flows.Lookup(firstEntry, &flows)
	return flows, err
}

// prepareNAT makes the flow table when a backend first needs it.
func (c *committer) prepareNAT(t table.Table, next *bpfTable) error {
	next.Translating = c.live.Load().raw.Translating
	if next.Translating || !t.Translates() {
		return nil
	}
	spec := c.spec.Maps[bpfMapFlows].InnerMap.Copy()
	spec.MaxEntries = 2 * uint32(c.maxFlows)
	flows, err := ebpf.NewMap(spec)
	if err == nil {
		defer flows.Close()
		err = c.maps.Flows.Put(firstEntry, flows)
	}
	if err != nil {
		return fmt.Errorf("make the NAT table: %w", err)
	}
	next.Translating = true
	return nil
}

// VisitFlows calls visit for every flow.
func (d *Dataplane) VisitFlows(visit func(Flow)) error {
	now := Now()
	return d.withFlowTable(func(flows *ebpf.Map) error {
		return visitEntries(flows, func(key bpfFlowKey, entry bpfFlowEntry) {
			if entry.FromClient != 0 {
				visit(decodeFlow(key, entry, now))
			}
		})
	})
}

// SweepFlows deletes the flows that have expired, and of the others those that keep refuses.
// The dataplane reuses expired flows' ports by itself, but frees no memory.
func (d *Dataplane) SweepFlows(keep func(Flow) bool) error {
	now := Now()
	return d.withFlowTable(func(flows *ebpf.Map) error {
		surplus := 0
		err := visitEntries(flows, func(key bpfFlowKey, entry bpfFlowEntry) {
			if entry.FromClient == 0 {
				surplus++
				return
			}
			surplus--
			flow := decodeFlow(key, entry, now)
			if expired := flow.ExpiresIn <= 0; expired || !keep(flow) {
				deleteFlow(flows, key, entry, expired)
			}
		})
		if err != nil || surplus <= 0 {
			return err
		}
		return deleteUnpairedEntries(flows, now)
	})
}

func (d *Dataplane) withFlowTable(use func(*ebpf.Map) error) error {
	flows, err := d.flowTable()
	if errors.Is(err, ebpf.ErrKeyNotExist) {
		return nil
	}
	if err == nil {
		defer flows.Close()
		err = use(flows)
	}
	if err != nil {
		return fmt.Errorf("read the NAT table: %w", err)
	}
	return nil
}

// visitEntries reads by bucket, so entries may be deleted meanwhile.
func visitEntries[Key, Entry any](flows *ebpf.Map, visit func(Key, Entry)) error {
	batch := min(512, flows.MaxEntries())
	keys, entries := make([]Key, batch), make([]Entry, batch)
	var cursor ebpf.MapBatchCursor
	for {
		count, err := flows.BatchLookup(&cursor, keys, entries, nil)
		for i := range count {
			visit(keys[i], entries[i])
		}
		if errors.Is(err, ebpf.ErrKeyNotExist) {
			return nil
		}
		if err != nil {
			return err
		}
	}
}

// deleteFlow looks again first: since the entry was read, its client may have prolonged or replaced it.
func deleteFlow(flows *ebpf.Map, key bpfFlowKey, seen bpfFlowEntry, expired bool) {
	var current bpfFlowEntry
	if flows.Lookup(&key, &current) != nil || current.Twin != seen.Twin || expired && current.ExpiresAt != seen.ExpiresAt {
		return
	}
	if flows.Delete(&key) == nil {
		_ = flows.Delete(&seen.Twin) // If it is gone, so much the better.
	}
}

// deleteUnpairedEntries frees the ports of backend entries whose twin is gone, as when an agent died between two deletions.
func deleteUnpairedEntries(flows *ebpf.Map, now KernelTime) error {
	return visitEntries(flows, func(key bpfFlowKey, entry bpfFlowEntry) {
		if entry.FromClient != 0 || KernelTime(entry.ExpiresAt) > now {
			return
		}
		var twin, current bpfFlowEntry
		err := flows.Lookup(&entry.Twin, &twin)
		unpaired := errors.Is(err, ebpf.ErrKeyNotExist) || err == nil && twin.Twin != key
		if unpaired && flows.Lookup(&key, &current) == nil && current == entry {
			_ = flows.Delete(&key)
		}
	})
}
