package loader

import (
	"cmp"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/xdplb/xdplb/loader/table"
)

// A Sighting is what the dataplane has noted of one client's handshakes with this node.
type Sighting struct {
	Service netip.AddrPort `json:"service"`
	Client  netip.Addr     `json:"client"`
	// SYNs counts those since its last completed handshake, and Completions the handshakes.
	SYNs        uint32 `json:"syns"`
	Completions uint32 `json:"completions"`
}

// Sightings returns a sample of the clients whose SYNs this node has taken, by service and address.
func (d *Dataplane) Sightings() ([]Sighting, error) {
	var raw bpfSightingTable
	if err := accessEntry(unix.BPF_MAP_LOOKUP_ELEM, d.maps.Sightings, firstEntry, &raw); err != nil {
		return nil, err
	}
	live := d.live.Load()
	services := make(map[uint32]netip.AddrPort, len(live.services))
	for _, i := range sortedEntries(live.services, table.ServiceID.Compare) {
		services[live.raw.Services[i].Key] = live.services[i].AddrPort()
	}

	sightings := []Sighting{}
	for _, entries := range [][]bpfSighting{raw.Known[:], raw.Strangers[:]} {
		for _, entry := range entries {
			if service, listed := services[entry.ServiceKey]; listed {
				sightings = append(sightings, Sighting{service, entry.client(), entry.Syns, entry.Completions})
			}
		}
	}
	slices.SortFunc(sightings, func(a, b Sighting) int { return cmp.Or(a.Service.Compare(b.Service), a.Client.Compare(b.Client)) })
	return sightings, nil
}

func (raw bpfSighting) client() netip.Addr {
	head, tail := raw.Client[0], raw.Client[1]
	return bpfAddress{Word: [4]uint32{uint32(head), uint32(head >> 32), uint32(tail), uint32(tail >> 32)}}.decode()
}
