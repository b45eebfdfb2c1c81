package loader

import (
	"cmp"
	"encoding/binary"
	"net/netip"
	"slices"

	"github.com/xdplb/xdplb/loader/table"
)

// The files named model_* are docs/wire.md in plain Go. They share no code with the dataplane or with table.Rows.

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

func modelSlot(client, vip netip.AddrPort) int {
	var ports [8]byte
	binary.BigEndian.PutUint16(ports[4:], client.Port())
	binary.BigEndian.PutUint16(ports[6:], vip.Port())

	hash := ((modelFold(client.Addr()) ^ binary.LittleEndian.Uint64(ports[:])) + modelFold(vip.Addr())*golden) * mix1
	return int((hash ^ hash>>32) * mix2 >> 50)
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

// modelRow returns the hosts of a slot's row.
func modelRow(service table.Service, slot int) (row []byte) {
	for _, backend := range service.Backends {
		row = append(row, backend.Member.As4()[3])
	}
	slices.SortFunc(row, func(a, b byte) int { return cmp.Compare(modelScore(member(b), slot), modelScore(member(a), slot)) })
	return row[:min(len(row), 8)]
}
