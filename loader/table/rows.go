package table

import (
	"cmp"
	"encoding/binary"
	"maps"
	"math"
	"slices"
)

// The shape of a service's rows, which all versions share.
const (
	SlotBits  = 14
	Slots     = 1 << SlotBits
	RowLength = 8
)

// A Row lists a slot's backends, first choice first, by their positions in the list that it was made from.
type Row []uint8

// A Weight is a backend's size. Its share of the first choices is its share of all the weights.
type Weight uint16

// DefaultWeight is what zero stands for.
const DefaultWeight Weight = 100

// OrDefault returns the weight that counts.
func (w Weight) OrDefault() Weight { return cmp.Or(w, DefaultWeight) }

// Weighted is a backend with its weight.
type Weighted struct {
	Member MemberID
	Weight Weight
}

// Rows is WeightedRows for backends of one size.
func Rows(backends []MemberID, visit func(slot int, row Row)) {
	weighted := make([]Weighted, len(backends))
	for i, id := range backends {
		weighted[i].Member = id
	}
	WeightedRows(weighted, visit)
}

// WeightedRows calls visit with the row of each slot in turn. The row is valid only during the call.
//
// It is rendezvous hashing: every backend has a rank in every slot, which depends on nothing but
// the two. Adding, removing or reweighting a backend therefore never changes the order of the others.
func WeightedRows(backends []Weighted, visit func(slot int, row Row)) {
	classes := classesOf(backends)

	// Going from the best rank down fills each row in order, so nothing is sorted, and ends once all are full.
	// A row has a spare place for those that come too late, which saves a branch that could not be predicted.
	rows := new([Slots]struct {
		backends [RowLength + 1]uint8
		length   uint8
	})
	length := min(len(backends), RowLength)
	for vacant := Slots * length; vacant > 0; {
		rankings, rank := classes.next()
		for i := range rankings {
			row := &rows[rankings[i].slotWith(rank)]
			room := 1 - row.length/RowLength
			row.backends[row.length] = rankings[i].backend
			row.length += room
			vacant -= int(room)
		}
	}
	for slot := range rows {
		visit(slot, rows[slot].backends[:length])
	}
}

// A class is the backends of one weight, among which ranks compare as they are.
type class struct {
	weight   Weight
	rankings []ranking
	// ranksLeft counts those yet to be placed, and cost is that of the best of them.
	ranksLeft uint32
	cost      float64
}

// price makes a rank exponentially distributed, at the rate of the weight. The cheapest of several then
// belongs to each class in proportion to that.
func (c *class) price() {
	c.cost = math.Inf(1)
	if c.ranksLeft > 0 {
		c.cost = -math.Log((float64(c.ranksLeft)-0.5)/Slots) / float64(c.weight)
	}
}

type classes []*class

func classesOf(backends []Weighted) (all classes) {
	byWeight := map[Weight][]ranking{}
	for i, backend := range backends {
		weight := backend.Weight.OrDefault()
		byWeight[weight] = append(byWeight[weight], newRanking(uint8(i), backend.Member))
	}
	for _, weight := range slices.Sorted(maps.Keys(byWeight)) {
		c := &class{weight: weight, rankings: byWeight[weight], ranksLeft: Slots}
		slices.SortStableFunc(c.rankings, func(a, b ranking) int { return cmp.Compare(b.tiebreaker, a.tiebreaker) })
		c.price()
		all = append(all, c)
	}
	return all
}

// next takes the cheapest rank that is left, and returns it with its backends.
func (all classes) next() (rankings []ranking, rank uint32) {
	cheapest := slices.MinFunc(all, func(a, b *class) int { return cmp.Compare(a.cost, b.cost) })
	cheapest.ranksLeft--
	if len(all) > 1 {
		cheapest.price()
	}
	return cheapest.rankings, cheapest.ranksLeft
}

// A ranking is one backend's rank in each slot. It is a permutation of the slots rather than a hash of
// them. Every backend then has exactly as many high ranks as any other, which evens out the shares
// without a larger table.
type ranking struct {
	backend uint8
	// rounds undo the permutation that docs/development/wire.md describes.
	rounds     [3]struct{ inverse, xor uint32 }
	tiebreaker uint64
}

func newRanking(backend uint8, id MemberID) ranking {
	address := id.As16()
	state := mix(binary.BigEndian.Uint64(address[:8])) ^ binary.BigEndian.Uint64(address[8:])
	next := func() uint64 {
		state = mix(state + 0x9e3779b97f4a7c15)
		return state
	}

	r := ranking{backend: backend}
	for i := range slices.Backward(r.rounds[:]) {
		random := next()
		r.rounds[i].xor, r.rounds[i].inverse = uint32(random), inverse(uint32(random>>32)|1)
	}
	r.tiebreaker = next() >> SlotBits
	return r
}

// slotWith returns the slot in which the backend has that rank.
func (r *ranking) slotWith(rank uint32) uint32 {
	for _, round := range &r.rounds {
		rank ^= rank >> (SlotBits / 2) // This step is its own inverse.
		rank = (rank*round.inverse ^ round.xor) % Slots
	}
	return rank % Slots
}

// inverse returns an odd number's reciprocal modulo Slots. Each step of Newton's method doubles the
// bits that are right, and the number itself starts with three.
func inverse(odd uint32) uint32 {
	x := odd
	for right := 3; right < SlotBits; right *= 2 {
		x *= 2 - odd*x
	}
	return x
}

// mix is the finaliser of the SplitMix64 generator.
func mix(x uint64) uint64 {
	x = (x ^ x>>30) * 0xbf58476d1ce4e5b9
	x = (x ^ x>>27) * 0x94d049bb133111eb
	return x ^ x>>31
}
