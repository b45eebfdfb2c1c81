package simulation

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"sort"
	"strings"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/loader/table"
)

const (
	probeInterval = 20 * time.Millisecond
	goneAfter     = 2 * time.Second
	apiPort       = 6443

	never = -time.Hour
)

func tcp(port uint16) table.PortID { return table.PortID{Number: port} }

var epoch = time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC)

// A moment is the virtual time since the epoch.
type moment = time.Duration

type event struct {
	at  moment
	run func()
}

// A world is a cluster with all that surrounds it. Its seed decides everything that happens by chance.
type world struct {
	seed   uint64
	random *rand.Rand
	now    moment
	queue  []event // the next one last

	network
	traffic
	machines []*machine
	// vips is how many the machine with the most has had, and focus the one that a script is talking about.
	vips, focus vip

	// settings are those that a random cluster began with.
	settings string

	// published has every report ever sent, to be replayed.
	published   []plan.Report
	activity    activity
	pathsProbed bool
	// log is every agent's, and keeps their warnings.
	log      *zap.Logger
	warnings *observer.ObservedLogs

	// excused counts the resets of live owners' connections, and the moves of healthy ones' flows, by why they could not be avoided.
	excused map[excuse]int
	// tolerated lists the excuses that are good enough at present.
	tolerated []excuse
	// forbidden has expectations that must never be met.
	forbidden [][]string
	defect    defect

	// timeline is nil in a run that nobody will read.
	timeline *strings.Builder
	failure  error
}

// activity counts what a quiet cluster does not do.
type activity struct{ revisions, syncs, tables, deaths, announcements int }

func newWorld(seed uint64) *world {
	w := &world{seed: seed, random: rand.New(rand.NewPCG(seed, 0)), vips: 1, excused: map[excuse]int{}, timeline: new(strings.Builder)}
	core, warnings := observer.New(zap.WarnLevel)
	w.log, w.warnings = zap.New(core), warnings
	w.startNetwork()
	w.startTraffic()
	return w
}

func (w *world) clock() time.Time { return epoch.Add(w.now) }

func (w *world) after(delay time.Duration, run func()) {
	at := w.now + delay
	i := sort.Search(len(w.queue), func(i int) bool { return w.queue[i].at <= at })
	w.queue = slices.Insert(w.queue, i, event{at, run})
}

// wait lets time pass, up to the first failure.
func (w *world) wait(duration time.Duration) {
	end := w.now + duration
	for w.failure == nil && w.queue[len(w.queue)-1].at <= end {
		next := w.queue[len(w.queue)-1]
		w.queue, w.now = w.queue[:len(w.queue)-1], next.at
		next.run()
	}
	if w.failure == nil {
		w.now = end
	}
}

// within waits until check passes, and fails with its last error if that takes too long.
func (w *world) within(limit time.Duration, check func() error) {
	for deadline := w.now + limit; w.failure == nil; w.wait(probeInterval) {
		err := check()
		if err == nil {
			return
		}
		if w.now >= deadline {
			w.fail(err)
		}
	}
}

func (w *world) logf(format string, args ...any) {
	if w.timeline != nil {
		fmt.Fprintf(w.timeline, "\n%9.4f  %s", w.now.Seconds(), fmt.Sprintf(format, args...))
	}
}

func (w *world) fail(err error) {
	if w.failure == nil && err != nil {
		w.failure = err
		w.logf("FAILED: %v", err)
	}
}

func (w *world) chance(probability float64) bool {
	return probability > 0 && w.random.Float64() < probability
}

func (w *world) upTo(limit time.Duration) time.Duration {
	return time.Duration(w.random.Int64N(int64(limit)))
}

func pick[T any](w *world, choices ...T) T { return choices[w.random.IntN(len(choices))] }

// those returns the items that meet a condition.
func those[T any](items []T, meets func(T) bool) []T {
	return slices.DeleteFunc(slices.Clone(items), func(item T) bool { return !meets(item) })
}
