package balance

import (
	"math/rand/v2"
	"net/netip"
	"slices"
	"time"

	"github.com/xdplb/xdplb/loader/table"
)

var api = table.TCP.At(netip.MustParseAddrPort("10.0.0.10:6443"))

func member(i int) table.MemberID {
	return table.MemberID{Addr: netip.AddrFrom4([4]byte{10, 0, 0, 11 + byte(i)})}
}

func loadOf(open ...int) Load {
	load := Load{Service: api, ReadyElsewhere: true}
	for i, count := range open {
		load.Backends = append(load.Backends, Backend{Member: member(i), Weight: table.DefaultWeight, Open: count})
	}
	load.share()
	return load
}

// A world is backends whose clients always come back, seen through counts that are two paces old.
type world struct {
	random *rand.Rand
	now    time.Time
	open   []int
	closed []int
	// returns has the times at which closed clients connect again.
	returns []time.Time
	// passes are each forwarder's.
	passes   []Passes
	avoiding []Target
	ledgers  []*Ledger
	history  []Snapshot
	// loss is the chance that an order does not arrive.
	loss float64
}

func newWorld(seed uint64, forwarders int, open ...int) *world {
	w := &world{random: rand.New(rand.NewPCG(seed, 0)), now: time.Unix(1000, 0), open: slices.Clone(open), closed: make([]int, len(open))}
	for range forwarders {
		w.passes = append(w.passes, Passes{})
	}
	for i := range open {
		w.ledgers = append(w.ledgers, NewLedger(table.Instance(i+1), w.stamp()))
	}
	for range 3 {
		w.tick()
	}
	return w
}

func (w *world) stamp() Stamp { return Stamp(w.now.UnixNano()) }

// connect is bpf/passes.h.
func (w *world) connect() {
	row, passes := w.random.Perm(len(w.open)), w.passes[w.random.IntN(len(w.passes))]
	for ; len(row) > 1 && passes[member(row[0])] > 0; row = row[1:] {
		passes[member(row[0])]--
	}
	w.open[row[0]]++
}

func (w *world) tick() {
	w.now = w.now.Add(Pace)
	w.returns = slices.DeleteFunc(w.returns, func(at time.Time) bool {
		if at.Before(w.now) {
			w.connect()
		}
		return at.Before(w.now)
	})
	snapshot := Snapshot{Self: member(0), Loads: []Load{loadOf(w.open...)}}
	for i, open := range w.open {
		snapshot.Notices = append(snapshot.Notices, Notice{
			Member: member(i), Instance: table.Instance(i + 1), Stamp: w.stamp(), Avoiding: w.avoiding,
			Counts: []Count{{Target: Target{api, member(i)}, Open: open, Closed: w.closed[i]}},
		})
	}
	w.history = append(w.history, snapshot)
}

func (w *world) seen() Snapshot { return w.history[len(w.history)-3] }

func (w *world) obey(order Order) {
	w.avoiding, w.passes[0] = order.Avoid, Passes{}
	for _, target := range order.Avoid {
		w.passes[0][target.Backend] = Always
	}
	for i, ledger := range w.ledgers {
		if w.random.Float64() >= w.loss {
			ledger.Note(Notice{Instance: 99, Stamp: w.stamp(), Orders: []Order{order}}, w.stamp())
		}
		for _, closing := range ledger.Due(w.stamp()) {
			for range min(closing.Count, w.open[i]) {
				w.open[i]--
				w.closed[i]++
				// This is the backoff of client-go's informers.
				w.returns = append(w.returns, w.now.Add(800*time.Millisecond+time.Duration(w.random.Int64N(int64(800*time.Millisecond)))))
			}
		}
	}
}

func sum(counts []int) (total int) {
	for _, count := range counts {
		total += count
	}
	return total
}
