package plan_test

import (
	"errors"
	"flag"
	"fmt"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/xdplb/xdplb/control/config"
)

var (
	onlySeed = flag.Uint64("seed", 0, "run only this seed, and print its timeline")
	seeds    = flag.Uint64("seeds", defaultSeeds, "how many seeds to run")
)

// TestRandomFaults gives each seed a cluster, a few seconds of faults, and then time to recover.
func TestRandomFaults(t *testing.T) {
	if *onlySeed != 0 {
		w := simulate(*onlySeed)
		t.Log("\n" + w.history())
		if w.failure != nil {
			t.Fatal(w.failure)
		}
		return
	}

	var (
		next    atomic.Uint64
		workers sync.WaitGroup
		mutex   sync.Mutex
		excused = map[excuse]int{}
	)
	for range runtime.GOMAXPROCS(0) {
		workers.Go(func() {
			for seed := next.Add(1); seed <= *seeds; seed = next.Add(1) {
				w := simulate(seed)
				mutex.Lock()
				for why := range w.excused {
					excused[why]++
				}
				if w.failure != nil {
					if !t.Failed() {
						t.Log("\n" + w.history())
					}
					t.Errorf("%v; rerun with -run TestRandomFaults -seed %d", w.failure, seed)
				}
				mutex.Unlock()
			}
		})
	}
	workers.Wait()
	t.Logf("of %d seeds, those with an unavoidable reset: %v", *seeds, excused)
}

func TestSimulationIsDeterministic(t *testing.T) {
	for seed := range uint64(10) {
		if first, second := simulate(seed), simulate(seed); first.history() != second.history() {
			t.Errorf("seed %d has two timelines", seed)
		}
	}
}

func simulate(seed uint64) (w *world) {
	w = newWorld(seed)
	defer func() {
		if cause := recover(); cause != nil {
			w.fail(fmt.Errorf("panic: %v", cause))
		}
	}()
	w.pace, w.capacity, w.tolerated = probeInterval, 16, allExcuses
	w.assemble()
	for range 2 + w.random.IntN(10) {
		w.injectFault()
		w.wait(w.upTo(pick(w, 5*time.Millisecond, 100*time.Millisecond, 600*time.Millisecond, 2500*time.Millisecond)))
	}
	w.repair()
	w.settle()
	w.failOver()
	return w
}

func pick[T any](w *world, choices ...T) T { return choices[w.random.IntN(len(choices))] }

func (w *world) assemble() {
	mode := pick(w, "", "", "", "", "forwarding=none", "announce=false", "onConflict=claim")
	mixed := w.chance(0.3)
	for _, name := range strings.Fields("a b c d e")[:pick(w, 2, 3, 3, 3, 4, 5)] {
		priority := 100
		if mixed {
			priority = pick(w, 0, 50, 100, 100, 150)
		}
		w.run("nodes %s priority=%d %s", name, priority, mode)
	}
	w.run("dial 6443,6443,80")
	for _, m := range w.machines {
		if w.chance(0.85) {
			w.bootAndServe(m)
			w.wait(w.upTo(100 * time.Millisecond))
		}
	}
	w.wait(pick(w, 0, time.Second, time.Second, time.Second))
	w.run("network %d%% %dms", pick(w, 0, 0, 2, 10, 25), pick(w, 0, 0, 5, 30))
}

func (w *world) bootAndServe(m *machine) {
	w.run("boot %s", m.name)
	w.run("serve %s", m.name)
}

func (w *world) injectFault() {
	m := pick(w, w.machines...)
	if answerers := w.answerers(); len(answerers) > 0 && answerers[0] != w.stranger && w.chance(0.3) {
		m = w.machineAt(answerers[0].mac)
	}
	switch {
	case m.kernel == nil && w.chance(0.7):
		w.bootAndServe(m)
		return
	case m.kernel != nil && m.agent == nil && w.chance(0.6):
		w.run("start %s", m.name)
		return
	case m.unplugged && w.chance(0.6):
		w.run("plug %s", m.name)
		return
	}
	switch fault := pick(w, "power-off", "power-off", "reboot", "kill", "kill", "stop", "restart", "stall", "unplug", "partition", "partition",
		"heal", "heal", "crash", "unready", "unlisten", "serve", "serve", "drain", "undrain", "reload", "stranger", "replay", "listen", "readdress"); fault {
	case "reboot":
		w.run("power-off %s", m.name)
		w.bootAndServe(m)
	case "restart":
		w.run("kill %s", m.name)
		w.run("start %s", m.name)
	case "stall":
		w.run("stall %s %dms", m.name, pick(w, 70, 400, 1200, 3000))
	case "partition":
		w.splitOff(m)
	case "reload":
		w.run("configure %s %s", m.name, pick(w, "ports=6443,80", "ports=80", "ports=6443", "priority=0", "priority=100", "priority=150"))
		w.run("serve %s", m.name)
	case "stranger":
		w.run("stranger %s", pick(w, "arrives", "leaves"))
	case "heal", "replay":
		w.run("%s", fault)
	default:
		w.run("%s %s", fault, m.name)
	}
}

// splitOff parts a machine from another. Each other host joins one side, or goes on reaching both.
func (w *world) splitOff(m *machine) {
	other := pick(w, slices.DeleteFunc(slices.Clone(w.machines), func(other *machine) bool { return other == m })...)
	sides := [3][]string{{m.name}, {other.name}}
	for _, h := range w.hosts {
		if side := pick(w, 0, 1, 1, 2); h != m.host && h != other.host && h != w.stranger {
			sides[side] = append(sides[side], h.name)
		}
	}
	w.run("partition %s %s %s", strings.Join(sides[0], " "), pick(w, "|", "|", ">"), strings.Join(sides[1], " "))
}

// repair mends the network and some of the agents. Within 2 s there has to be one known holder.
func (w *world) repair() {
	w.run("network 0%% 0ms")
	w.run("heal")
	w.run("stranger leaves")
	for _, m := range w.machines {
		if m.unplugged {
			w.run("plug %s", m.name)
		}
		if m.agent != nil && m.agent.stalled() {
			w.run("stall %s 0s", m.name)
		}
		if m.kernel != nil && m.agent == nil && w.chance(0.7) {
			w.run("start %s", m.name)
		}
	}
	w.wait(time.Millisecond)
	due := slices.ContainsFunc(w.machines, func(m *machine) bool { return w.eligible(m) && m.candidate() })
	w.wait(1900 * time.Millisecond)
	w.remindEarly()
	if due {
		w.within(80*time.Millisecond, func() error { _, err := w.soleHolder(); return err })
	}
}

func (w *world) eligible(m *machine) bool {
	return m.running() && m.config.Priority > 0 && m.vipConfig().Announce
}

// settle waits until the right member holds the VIP and nothing happens any more.
func (w *world) settle() {
	w.within(10*time.Second, func() error {
		if err := w.checkSettled(); err != nil {
			return err
		}
		return errors.Join(w.quietFor(time.Second), w.checkSettled())
	})
	w.tolerated = []excuse{excuseFrozen, excuseOrphan, excuseMoved}
	if slices.ContainsFunc(w.machines, func(m *machine) bool { return m.kernel != nil && m.agent == nil }) {
		w.tolerated = allExcuses // A table without an agent stays as it was.
	}
	w.exerciseAll()
}

func (w *world) checkSettled() error {
	if !slices.ContainsFunc(w.machines, w.eligible) {
		return nil
	}
	holder, err := w.soleHolder()
	if err != nil {
		return err
	}
	for _, m := range w.machines {
		if !w.eligible(m) {
			continue
		}
		if !m.candidate() {
			return fmt.Errorf("%s has not joined", m.name)
		}
		// Where the holder serves everything, its backends count for more, and it outlasts its agent.
		outranks := !holder.running() || !m.drained && holder.drained || m.drained == holder.drained && m.config.Priority > holder.config.Priority
		if outranks && m.vipConfig().Forwarding != config.ForwardingNone {
			return fmt.Errorf("%s holds the VIP instead of %s", holder.name, m.name)
		}
	}
	return nil
}

// failOver cuts the holder's power, if another member could both hold and serve.
func (w *world) failOver() {
	holder, err := w.soleHolder()
	serves := func(m *machine) bool {
		_, serving := m.kernel.servingSince[apiPort]
		configured := slices.ContainsFunc(m.vipConfig().Services, func(s config.Service) bool { return s.Port == apiPort })
		return serving && configured && m.kernel.listens(apiPort)
	}
	heirs := slices.DeleteFunc(slices.Clone(w.machines), func(m *machine) bool { return m == holder || !m.candidate() })
	enough := slices.ContainsFunc(heirs, serves)
	if w.machines[0].vipConfig().Forwarding == config.ForwardingNone {
		enough = enough && len(slices.DeleteFunc(heirs, serves)) == 0
	}
	if err != nil || !enough {
		return
	}
	w.pace = time.Millisecond
	w.run("dial %d", apiPort)
	w.wait(probeInterval)
	w.run("measure")
	w.run("power-off %s", holder.name)
	w.run("wait 200ms")
	w.run("expect outage under 100ms")
}
