package simulation

import (
	"fmt"
	"testing"
)

// BenchmarkStep times a round in which nothing happens, and one after which the table is made anew. It includes
// the model's share of the step, above all its echoes.
func BenchmarkStep(b *testing.B) {
	for _, size := range []struct{ members, vips, services int }{{3, 1, 1}, {32, 1, 64}, {32, 16, 64}} {
		for _, change := range []bool{false, true} {
			b.Run(fmt.Sprintf("members=%d/vips=%d/services=%d/change=%t", size.members, size.vips, size.services, change), func(b *testing.B) {
				w := frozenCluster(b, size.members, size.vips, size.services/size.vips)
				m := w.machines[0]
				b.ReportAllocs()
				for b.Loop() {
					w.now += probeInterval
					m.drained = m.drained != change
					m.agent.step(true)
					w.queue, w.published = w.queue[:0], w.published[:0]
				}
				if backends := m.service().Backends; len(backends) != size.members || w.failure != nil {
					b.Fatalf("%d backends, want %d: %v", len(backends), size.members, w.failure)
				}
			})
		}
	}
}

// frozenCluster returns a settled one, whose members need no further steps to seem alive.
func frozenCluster(b *testing.B, members, vips, servicesEach int) *world {
	w := newWorld(1)
	w.timeline, w.capacity = nil, 1
	err := w.play(fmt.Sprintf(`
		nodes m1..%[1]d vips=%[2]d ports=1-%[3]d
		dial 1
		boot m1..%[1]d
		serve m1..%[1]d
		wait 2s
		hang-up`, members, vips, servicesEach))
	if err != nil {
		b.Fatal(err)
	}
	for _, m := range w.machines {
		m.kernel.leaseEnds = 1 << 62
	}
	return w
}
