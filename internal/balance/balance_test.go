package balance

import (
	"fmt"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/xdplb/xdplb/loader/table"
)

func TestSkewIsMoreThanChance(t *testing.T) {
	for skewed, cases := range map[bool][][]int{
		true:  {{36, 24, 0}, {150, 150, 0}, {1300, 850, 850}},
		false: {{}, {0, 0, 0}, {5, 0, 0}, {14, 10, 6}, {115, 100, 85}, {1200, 900, 900}, {500}},
	} {
		for _, open := range cases {
			if loadOf(open...).Skewed() != skewed {
				t.Errorf("%v: want skewed to be %t", open, skewed)
			}
		}
	}
}

// burst has a thousand clients connect under `balance: load`, and returns the most that the last backend ever had of its share.
func (w *world) burst(perTick int) (fullest float64) {
	bounds := make([]Bound, len(w.passes))
	for tick, waiting := 0, 1000; tick < 200; tick++ {
		for i := range bounds {
			if (tick+i)%int(GrantInterval/Pace) == 0 {
				w.passes[i] = bounds[i].Grant(w.seen().Loads[0], len(bounds))
			}
		}
		for n := 0; tick >= 8 && n < perTick && waiting > 0; n, waiting = n+1, waiting-1 {
			w.connect()
		}
		w.tick()
		fullest = max(fullest, float64(w.open[len(w.open)-1]*len(w.open))/float64(sum(w.open)))
	}
	return fullest
}

func TestBoundNeitherHerdsNorSwings(t *testing.T) {
	for _, forwarders := range []int{1, 3} {
		for _, perTick := range []int{1000, 100, 10} {
			for seed := range uint64(20) {
				w := newWorld(seed, forwarders, 300, 300, 0)
				// By hash alone it would end at 633, 633 and 333.
				if fullest := w.burst(perTick); fullest > 1.25 || !loadOf(w.open...).Within(0.2) {
					t.Errorf("%d forwarders, %d a tick: the empty one reached %.2f of its share, and it ends at %v", forwarders, perTick, fullest, w.open)
				}
			}
		}
	}
}

func TestBoundIgnoresWhatIsEvenOrBrief(t *testing.T) {
	var bound Bound
	for _, open := range [][]int{{110, 100, 90}, {110, 100, 90}, {200, 100, 90}, {100, 200, 90}, {2, 0, 0}, {2, 0, 0}} {
		if passes := bound.Grant(loadOf(open...), 1); len(passes) > 0 {
			t.Errorf("%v: %v", open, passes)
		}
	}
}

func (w *world) rebalance(t *testing.T) (took time.Duration, err error) {
	t.Helper()
	start := w.now
	r, _, err := PlanRebalancing(w.seen(), api, 10)
	for done := err != nil || r.Total() == 0; !done && err == nil; w.tick() {
		var order Order
		order, _, done, err = r.Step(w.now, w.seen(), 1)
		w.obey(order)
		if w.now.Sub(start) > 10*time.Minute {
			t.Fatal("it does not end")
		}
	}
	return w.now.Sub(start), err
}

func TestRebalancingClosesTheLeastAndEndsEven(t *testing.T) {
	for _, c := range []struct {
		open  []int
		least int
	}{
		{[]int{150, 150, 0}, 100}, {[]int{200, 90, 10}, 100}, {[]int{300, 0, 0}, 200}, {[]int{36, 24, 0}, 20},
		{[]int{250, 100, 100, 50, 0}, 150}, {[]int{104, 100, 96}, 0}, {[]int{1, 0, 0}, 0},
	} {
		for seed := range uint64(20) {
			w := newWorld(seed, 1, c.open...)
			w.loss = float64(seed%2) * 0.3
			took, err := w.rebalance(t)
			if err != nil || sum(w.closed) != c.least || !loadOf(w.open...).Within(0.1) || took > time.Minute {
				t.Fatalf("%v became %v in %s by closing %v: %v", c.open, w.open, took, w.closed, err)
			}
			if took < time.Duration(c.least)*time.Second/10 {
				t.Fatalf("%v: closing %d took only %s", c.open, c.least, took)
			}
		}
	}
}

func TestRebalancingStops(t *testing.T) {
	for want, spoil := range map[string]func(*Snapshot){
		"10.0.0.13 is not healthy":  func(s *Snapshot) { s.Loads[0].Unhealthy = []table.MemberID{member(2)} },
		"10.0.0.13 tells no counts": func(s *Snapshot) { s.Loads[0].Uncounted = []table.MemberID{member(2)} },
		"backends have changed":     func(s *Snapshot) { s.Loads[0].Backends = s.Loads[0].Backends[:2] },
		"preferLocal":               func(s *Snapshot) { s.Loads[0].ByRouter = true },
		"no longer forwards":        func(s *Snapshot) { s.Loads = nil },
		"10.0.0.13 does not follow": func(s *Snapshot) { s.Notices[2].Avoiding = nil },
		"can't close connections":   func(s *Snapshot) { s.Notices[0].Failure = "no" },
		"is running on 10.0.0.12":   func(s *Snapshot) { s.Notices[1].Orders = []Order{{Command: 3, Avoid: []Target{{}}}} },
	} {
		w := newWorld(1, 1, 150, 150, 0)
		r, _, _ := PlanRebalancing(w.seen(), api, 10)
		for ; sum(w.closed) == 0; w.tick() {
			order, _, _, _ := r.Step(w.now, w.seen(), 1)
			w.obey(order)
		}
		snapshot := w.seen()
		spoil(&snapshot)
		if order, _, _, err := r.Step(w.now.Add(agreementLimit), snapshot, 1); !strings.Contains(fmt.Sprint(err), want) || len(order.Close) > 0 {
			t.Errorf("want %q and no closing: %v, %+v", want, err, order)
		}
	}
}

func TestNothingIsClosedBeforeAllAvoidTheBackend(t *testing.T) {
	w := newWorld(1, 1, 150, 150, 0)
	r, _, _ := PlanRebalancing(w.seen(), api, 1000)
	for range 20 {
		if order, _, done, err := r.Step(w.now, w.seen(), 1); len(order.Close) > 0 || done || err != nil {
			t.Fatalf("%+v, %t, %v", order, done, err)
		}
		w.tick()
	}
}

func TestEmptyingSpreadsItsClosings(t *testing.T) {
	w := newWorld(1, 1, 120, 100, 100)
	start := w.now
	emptying := NewEmptying(start, 30*time.Second)
	for done := false; !done; w.tick() {
		order, _, finished, err := emptying.Step(w.now, drained(w.seen()), 1)
		order.Avoid, done = []Target{{api, member(0)}}, finished // As the drain does.
		w.obey(order)
		due := min(120, int(4*w.now.Sub(start).Seconds()))
		if err != nil || w.closed[0] > due || w.closed[0] < due-5 {
			t.Fatalf("after %s, %d are closed: %v", w.now.Sub(start), w.closed[0], err)
		}
	}
	if !slices.Equal(w.closed, []int{120, 0, 0}) {
		t.Errorf("closed %v", w.closed)
	}
}

func drained(s Snapshot) Snapshot {
	s.Loads = slices.Clone(s.Loads)
	s.Loads[0].Backends = s.Loads[0].Backends[1:]
	return s
}

func TestEmptyingClosesNothingThatWouldComeBack(t *testing.T) {
	before, last, holder := newWorld(1, 1, 120, 0).seen(), newWorld(1, 1, 120).seen(), drained(newWorld(1, 1, 0, 0).seen())
	last.Loads[0].ReadyElsewhere = false
	holder.Loads[0].Drawn, holder.Notices[0].Counts = true, []Count{{Target: Target{api, member(1)}, Open: 50}}

	for want, snapshot := range map[string]Snapshot{"knows of the drain": before, "no other backend": last, "let another member take it": holder} {
		start := time.Unix(1, 0)
		emptying := NewEmptying(start, 0)
		order, _, _, _ := emptying.Step(start, snapshot, 1)
		if _, _, _, err := emptying.Step(start.Add(time.Minute), snapshot, 1); !strings.Contains(fmt.Sprint(err), want) || len(order.Close) > 0 {
			t.Errorf("want %q and no closing: %+v, %v", want, order, err)
		}
	}
}

func TestAnOrderClosesOnlyOnce(t *testing.T) {
	const self, second = 7, Stamp(time.Second)
	ledger, now := NewLedger(self, 100*second), 100*second
	expect := func(what string, closing Closing, want int) {
		t.Helper()
		now += second / 10
		closing.Count = 1
		ledger.Note(Notice{Instance: 8, Stamp: now, Orders: []Order{{Close: []Closing{closing}}}}, now)
		if got := len(ledger.Due(now)); got != want {
			t.Errorf("%s: %d are due, not %d", what, got, want)
		}
	}
	expect("for an earlier agent", Closing{By: self, Basis: 99 * second}, 0)
	expect("for another", Closing{By: 9, Basis: now}, 0)
	fresh := Closing{By: self, Basis: now}
	expect("fresh", fresh, 1)
	expect("repeated", fresh, 0)
	expect("from the future", Closing{By: self, Basis: now + second}, 0)
	late := Closing{By: self, Basis: now}
	now += 4 * second
	expect("late", late, 0)
	expect("the next", Closing{By: self, Basis: now}, 1)

	if notices := ledger.Notices(now + 4*second); len(notices) != 1 || notices[0].Orders != nil {
		t.Errorf("want a notice whose order has run out: %+v", notices)
	}
	if notices := ledger.Notices(now + 8*second); len(notices) != 0 {
		t.Errorf("want none: %+v", notices)
	}
}

func FuzzNotices(f *testing.F) {
	f.Add(newWorld(1, 1, 3, 4).seen().Notices[0].Encode())
	f.Add([]byte(`{"counts":[{"open":-1}]}`))
	f.Add([]byte(`{"failure":"\u001b[2J","orders":[{"close":[{"count":3}]}]}`))
	f.Fuzz(func(t *testing.T, body []byte) {
		notice, err := DecodeNotice(body)
		if err != nil {
			return
		}
		if strings.ContainsAny(notice.Failure, "\x1b\n") || slices.ContainsFunc(notice.Counts, func(c Count) bool { return c.Open < 0 }) {
			t.Errorf("%+v is not safe", notice)
		}
		if again, err := DecodeNotice(notice.Encode()); err != nil || len(notice.Counts) > 0 && !reflect.DeepEqual(again.Counts, notice.Counts) {
			t.Errorf("%+v became %+v: %v", notice, again, err)
		}
	})
}
