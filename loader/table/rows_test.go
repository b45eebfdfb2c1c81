package table

import (
	"hash/crc32"
	"math"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"
)

func members(first netip.Addr, count int) []MemberID {
	ids := make([]MemberID, count)
	for i := range ids {
		ids[i] = MemberID{first}
		first = first.Next()
	}
	return ids
}

func allRows(backends []MemberID) [][]MemberID {
	rows := make([][]MemberID, Slots)
	Rows(backends, func(slot int, row Row) {
		for _, backend := range row {
			rows[slot] = append(rows[slot], backends[backend])
		}
	})
	return rows
}

func TestThreeBackendsShareEvenly(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	worst := 0.0
	for range 300 {
		backends := members(netip.AddrFrom4([4]byte{10, byte(random.Uint32()), byte(random.Uint32()), byte(random.Uint32())}), 3)
		var firsts [3]float64
		Rows(backends, func(_ int, row Row) { firsts[row[0]]++ })
		for i, count := range firsts {
			deviation := math.Abs(count/(Slots/3.0) - 1)
			worst = max(worst, deviation)
			if deviation > 0.03 {
				t.Errorf("%v is first in %.0f slots, %.1f%% off a third", backends[i], count, deviation*100)
			}
		}
	}
	t.Logf("worst share: %.2f%% off a third", worst*100)
}

func TestRemovingABackendKeepsTheOthersInOrder(t *testing.T) {
	for _, count := range []int{3, RowLength, 20} {
		backends := members(netip.MustParseAddr("fd00::11"), count)
		before, after := allRows(backends), allRows(backends[1:])
		for slot := range Slots {
			kept := slices.DeleteFunc(before[slot], func(id MemberID) bool { return id == backends[0] })
			if len(after[slot]) != min(count-1, RowLength) || !slices.Equal(kept, after[slot][:len(kept)]) {
				t.Fatalf("%d backends, slot %d: %v became %v", count, slot, kept, after[slot])
			}
		}
	}
}

func TestRowsIgnoreTheOrderOfTheList(t *testing.T) {
	backends := members(netip.MustParseAddr("10.0.0.11"), 12)
	want := allRows(backends)
	slices.Reverse(backends)
	if !slices.EqualFunc(allRows(backends), want, slices.Equal) {
		t.Error("the rows changed with the order of the backends")
	}
}

// Nodes of different versions must agree on the rows.
func TestRowsAreAWireFormat(t *testing.T) {
	digest := crc32.NewIEEE()
	backends := append(members(netip.MustParseAddr("10.0.0.11"), 6), members(netip.MustParseAddr("fd00::11"), 6)...)
	Rows(backends, func(_ int, row Row) { digest.Write(row) })
	if got, want := digest.Sum32(), uint32(0xe35132ea); got != want {
		t.Errorf("digest of the rows is %#x, want %#x", got, want)
	}
}

func weighted(first netip.Addr, weights ...Weight) (backends []Weighted) {
	for i, id := range members(first, len(weights)) {
		backends = append(backends, Weighted{id, weights[i]})
	}
	return backends
}

func TestSharesFollowTheWeights(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 4))
	for _, weights := range [][]Weight{{0, 0, 200}, {50, 100, 150}, {300, 100}, {1000, 500, 500, 1000}, {1, 2, 2}} {
		worst, worstPoints, total := 0.0, 0.0, 0.0
		for _, weight := range weights {
			total += float64(weight.OrDefault())
		}
		for range 40 {
			firsts := make([]float64, len(weights))
			first := netip.AddrFrom4([4]byte{10, byte(random.Uint32()), byte(random.Uint32()), byte(random.Uint32())})
			WeightedRows(weighted(first, weights...), func(_ int, row Row) { firsts[row[0]]++ })
			for i, count := range firsts {
				share := float64(weights[i].OrDefault()) / total
				points := math.Abs(count/Slots - share)
				worst, worstPoints = max(worst, points/share), max(worstPoints, points)
			}
		}
		t.Logf("weights %v: at worst a share is off by %.2f points, or %.2f%% of itself", weights, worstPoints*100, worst*100)
		if worstPoints > 0.01 {
			t.Error("that is too much")
		}
	}
}

func TestAWeightMovesOnlyItsOwnBackend(t *testing.T) {
	var before [Slots][]uint8
	others := func(row Row) []uint8 {
		return slices.DeleteFunc(slices.Clone(row), func(backend uint8) bool { return backend == 0 })
	}
	first := netip.MustParseAddr("10.0.0.11")
	WeightedRows(weighted(first, 0, 0, 0, 30), func(slot int, row Row) { before[slot] = others(row) })
	WeightedRows(weighted(first, 1000, 100, 0, 30), func(slot int, row Row) {
		if len(row) != 4 || !slices.Equal(others(row), before[slot]) {
			t.Fatalf("slot %d: %v became %v", slot, before[slot], row)
		}
	})
}
