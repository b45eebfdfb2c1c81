package loader

import (
	"fmt"
	"net/netip"
	"time"

	"github.com/xdplb/xdplb/loader/table"
)

// MaxCondemned is how many connections can be condemned at once.
const MaxCondemned = int(bpfLimitMAX_CONDEMNED)

// A Condemnation names a connection whose owner is Gone. Unless a live backend takes it, the dataplane resets it
// even while its service is Patient.
type Condemnation struct {
	Client    netip.AddrPort `json:"client"`
	Service   netip.AddrPort `json:"service"`
	Position  table.Position `json:"position"`
	ExpiresIn time.Duration  `json:"expiresInNanoseconds"`
}

// SetCondemned replaces the condemned connections by the first MaxCondemned of these. Only one goroutine may call it.
func (d *Dataplane) SetCondemned(connections []Condemnation) error {
	now := Now()
	wanted := map[bpfFlowKey]bpfCondemnation{}
	for _, c := range connections[:min(len(connections), MaxCondemned)] {
		key := bpfFlowKey{
			Remote: encodeAddress(c.Client.Addr()), RemotePort: swapPort(c.Client.Port()),
			Local: encodeAddress(c.Service.Addr()), LocalPort: swapPort(c.Service.Port()),
		}
		wanted[key] = bpfCondemnation{
			ExpiresAt: uint64(now + KernelTime(c.ExpiresIn)), ClientSequence: c.Position.Client, BackendSequence: c.Position.Backend,
		}
	}

	err := visitEntries(d.maps.Condemned, func(key bpfFlowKey, _ bpfCondemnation) {
		if _, stays := wanted[key]; !stays {
			_ = d.maps.Condemned.Delete(&key) // It can only be missing.
		}
	})
	if err != nil {
		return fmt.Errorf("read the condemned connections: %w", err)
	}
	for key, entry := range wanted {
		if err := d.maps.Condemned.Put(&key, &entry); err != nil {
			return fmt.Errorf("condemn a connection: %w", err)
		}
	}
	return nil
}

func (d *Dataplane) dumpCondemned() ([]Condemnation, error) {
	now, dump := Now(), []Condemnation{}
	err := visitEntries(d.maps.Condemned, func(key bpfFlowKey, entry bpfCondemnation) {
		position := table.Position{Client: entry.ClientSequence, Backend: entry.BackendSequence}
		dump = append(dump, Condemnation{key.remote(), key.local(), position, time.Duration(KernelTime(entry.ExpiresAt) - now)})
	})
	return dump, err
}
