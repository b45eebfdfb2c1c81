package loader

import (
	"cmp"
	"encoding/binary"
	"math"
	"net/netip"
	"slices"

	"github.com/xdplb/xdplb/loader/table"
)

// The files named model_* are docs/development/wire.md in plain Go.
// They share no code with the dataplane or with table.Rows.

const (
	golden = 0x9e3779b97f4a7c15
	mix1   = 0xbf58476d1ce4e5b9
	mix2   = 0x94d049bb133111eb
)

func modelFold(address netip.Addr) uint64 {
	raw := address.AsSlice()
	if len(raw) == 4 {
		return uint64(binary.LittleEndian.Uint32(raw))
	}
	prefix := binary.LittleEndian.Uint64(raw) * golden
	return (prefix ^ prefix>>32) + binary.LittleEndian.Uint64(raw[8:])
}

func modelSlot(client, vip netip.AddrPort) int { return int(modelHash(client, vip) >> 50) }

func modelHash(client, vip netip.AddrPort) uint64 {
	var ports [8]byte
	binary.BigEndian.PutUint16(ports[4:], client.Port())
	binary.BigEndian.PutUint16(ports[6:], vip.Port())

	hash := ((modelFold(client.Addr()) ^ binary.LittleEndian.Uint64(ports[:])) + modelFold(vip.Addr())*golden) * mix1
	return (hash ^ hash>>32) * mix2
}

func modelScore(id table.MemberID, slot int) uint64 {
	mix := func(x uint64) uint64 {
		x = (x ^ x>>30) * mix1
		x = (x ^ x>>27) * mix2
		return x ^ x>>31
	}
	raw := id.As16()
	state, rank := mix(binary.BigEndian.Uint64(raw[:]))^binary.BigEndian.Uint64(raw[8:]), uint64(slot)
	for range 3 {
		state = mix(state + golden)
		rank = (rank ^ state) * (state>>32 | 1) & 0x3fff
		rank ^= rank >> 7
	}
	return rank<<50 | mix(state+golden)>>14
}

func overflows(service table.Service) bool { return len(service.Backends) > 8 }

// modelRow returns the hosts of a slot's row.
func modelRow(service table.Service, slot int) (row []byte) {
	backends, length := slices.Clone(service.Backends), 8
	if overflows(service) {
		wanted := table.Fallback
		if slices.ContainsFunc(backends, func(b table.Backend) bool { return b.Roles&table.Ready != 0 }) {
			wanted = table.Ready
		}
		backends, length = slices.DeleteFunc(backends, func(b table.Backend) bool { return b.Roles&wanted == 0 }), 7
	}
	cost := func(b table.Backend) float64 {
		return -math.Log((float64(modelScore(b.Member, slot)>>50)+0.5)/16384) / float64(cmp.Or(b.Weight, 100))
	}
	slices.SortFunc(backends, func(a, b table.Backend) int {
		return cmp.Or(cmp.Compare(cost(a), cost(b)), cmp.Compare(modelScore(b.Member, slot), modelScore(a.Member, slot)))
	})
	for _, backend := range backends[:min(len(backends), length)] {
		row = append(row, backend.Member.As4()[3])
	}
	return row
}
