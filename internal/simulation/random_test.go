package simulation

import (
	"flag"
	"fmt"
	"runtime"
	"runtime/debug"
	"sync"
	"sync/atomic"
	"testing"
)

var (
	onlySeed  = flag.Uint64("seed", 0, "run only this seed, and print its timeline")
	firstSeed = flag.Uint64("first-seed", 1, "where to begin")
	seeds     = flag.Uint64("seeds", 2000, "how many seeds to run; at most 50 under -short")
)

// TestMain trades memory for time: a world is small, and its agents make much garbage.
func TestMain(m *testing.M) {
	debug.SetGCPercent(1000)
	flag.Parse()
	if testing.Short() {
		*seeds = min(*seeds, 50)
	}
	m.Run()
}

// TestRandomFaults gives each seed a cluster, a few seconds of faults, and then time to recover.
func TestRandomFaults(t *testing.T) {
	if *onlySeed != 0 {
		w := newWorld(*onlySeed).simulate()
		t.Log(w.timeline)
		if w.failure != nil {
			t.Fatal(w.failure)
		}
		return
	}

	var (
		begun   atomic.Uint64
		workers sync.WaitGroup
		mutex   sync.Mutex
		excused = map[excuse]int{}
	)
	for range runtime.GOMAXPROCS(0) {
		workers.Go(func() {
			for count := begun.Add(1); count <= *seeds; count = begun.Add(1) {
				seed := *firstSeed + count - 1
				w := newWorld(seed)
				w.timeline = nil
				w.simulate()

				mutex.Lock()
				for why := range w.excused {
					excused[why]++
				}
				if w.failure != nil {
					t.Errorf("%v; see why with -v -run TestRandomFaults -seed %d", w.failure, seed)
				}
				mutex.Unlock()
			}
		})
	}
	workers.Wait()
	t.Logf("of %d seeds, those with an unavoidable reset: %v", *seeds, excused)
}

func TestSimulationIsDeterministic(t *testing.T) {
	for seed := range uint64(30) {
		first, second := newWorld(seed).simulate(), newWorld(seed).simulate()
		if first.timeline.String() != second.timeline.String() {
			t.Errorf("seed %d has two timelines", seed)
		}
	}
}

// simulate runs the schedule that the world's seed decides, and returns the world.
func (w *world) simulate() (after *world) {
	defer func() {
		if cause := recover(); cause != nil {
			w.fail(fmt.Errorf("panic: %v", cause))
		}
		after = w
	}()
	w.pace, w.capacity, w.tolerated = probeInterval, 16, allExcuses
	w.assemble()
	w.injectFaults()
	w.repair()
	w.settle()
	w.failOver(vip(w.random.IntN(int(w.vips))))
	return w
}
