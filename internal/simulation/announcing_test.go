package simulation

import (
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/internal/agent"
)

// announcer is internal/advertise's Routes and Notify. For the planner, bgp is no different from route.
type announcer struct {
	wantedRoutes [config.MaxVIPs]config.Priority
	// asserted has the serial of each VIP's latest call that reached the provider.
	asserted [config.MaxVIPs]uint64
}

// A provider sends a floating address to the machine that last asked for it, by way of the router.
type provider struct {
	target *machine
	calls  []string // the callers' names
}

func (p *process) Set(advertised []plan.Advertisement) error {
	var routes [config.MaxVIPs]config.Priority
	for _, a := range advertised {
		v := vipAt(a.VIP)
		switch {
		case a.By.IsRouted():
			routes[v] = a.Priority
			begins := p.wantedRoutes[v] == 0 && p.kernel.exported[v] == 0
			// Until its next inspection, an agent can't know that other software has detached the programs.
			if begins && p.kernel.attached && (p.entry(v) == nil || !p.kernel.routes[v] && p.routed) {
				p.world.fail(fmt.Errorf("%s announces %s before it can serve it", p.name, v))
			}
		case a.By == config.AnnounceByNotify && a.Serial != p.asserted[v] && !p.sessionsDown && p.talksWith(p.world.router):
			p.checkAnnouncement(v)
			p.asserted[v] = a.Serial
			p.world.callProvider(p.machine, v)
			p.noteMoved(v, true)
		}
	}
	for v := range p.world.vips {
		if entry := p.entry(v); p.world.announceBy[v] == config.AnnounceByNotify && (entry == nil || !entry.Holder) {
			p.noteMoved(v, false)
		}
	}
	if routes != p.wantedRoutes || routes != p.kernel.exported {
		p.wantedRoutes = routes
		if p.facts.Stopping {
			p.kernel.exported = routes // It does so before it exits.
		}
		p.viaNetlink(p.exportRoutes)
	}
	return nil
}

func (p *process) noteMoved(v vip, moved bool) {
	announced := without(p.facts.Announced, v.address())
	if moved {
		announced = with(announced, v.address(), config.AnnounceByNotify)
	}
	if len(announced) != len(p.facts.Announced) {
		p.post(func(facts *agent.Facts) { facts.Announced = announced })
	}
}

func (p *process) exportRoutes() {
	if p.kernel.exported != p.wantedRoutes {
		p.kernel.exported = p.wantedRoutes
		p.world.logf("%s exports routes with the priorities %v", p.name, p.wantedRoutes[:p.world.vips])
	}
	announced := p.facts.Announced
	for v := range p.world.vips {
		announced = without(announced, v.address())
		if p.wantedRoutes[v] > 0 {
			announced = with(announced, v.address(), p.vipConfig(v).AnnounceBy)
		}
	}
	if p.sessionsDown {
		announced = nil
	}
	p.post(func(facts *agent.Facts) { facts.Announced = announced })
}

func (m *machine) setSessions(up bool) {
	m.sessionsDown = !up
	if m.agent != nil {
		m.agent.viaNetlink(m.agent.exportRoutes)
	}
}

func (w *world) callProvider(from *machine, v vip) {
	w.logf("%s has the provider move %s", from.name, v)
	w.providers[v] = provider{from, append(w.providers[v].calls, from.name)}
}

// announcers are the machines from which the router has a route to the VIP. It notices a dead link at once.
func (w *world) announcers(v vip) []*machine {
	return those(w.machines, func(m *machine) bool {
		return m.kernel != nil && m.kernel.exported[v] > 0 && !m.unplugged && !m.sessionsDown
	})
}

// routesTo reports whether the router would use a machine: any for a static route, and else the most preferred.
func (w *world) routesTo(m *machine, v vip) bool {
	if !w.announceBy[v].IsRouted() {
		return true
	}
	all := w.announcers(v)
	return slices.Contains(all, m) && !slices.ContainsFunc(all, func(other *machine) bool { return other.kernel.exported[v] > m.kernel.exported[v] })
}

func machineNames(machines ...*machine) (names []string) {
	for _, m := range machines {
		if m != nil {
			names = append(names, m.name)
		}
	}
	return names
}

// expectCalls compares those who have called the provider since it was last asked, in order.
func (w *world) expectCalls(want []string) error {
	got := w.providers[w.focus].calls
	w.providers[w.focus].calls = nil
	want = those(want, func(word string) bool { return word != "nobody" })
	return errorUnless(slices.Equal(got, want), fmt.Sprintf("the provider was called by %v, want %v", got, want))
}

// TestRandomFaultsWithoutARP checks that, whatever has happened, the right nodes come to draw each VIP.
func TestRandomFaultsWithoutARP(t *testing.T) {
	const share = 20 // of the seeds, for each of the two
	for _, by := range []config.AnnounceBy{config.AnnounceByRoute, config.AnnounceByNotify} {
		t.Run(string(by), func(t *testing.T) {
			t.Parallel()
			first, count := *firstSeed, *seeds/share+1
			if *onlySeed != 0 {
				first, count = *onlySeed, 1
			}
			for seed := first; seed < first+count; seed++ {
				w := newWorld(seed)
				w.simulateAnnouncing(by)
				if *onlySeed != 0 {
					t.Log(w.timeline)
				}
				if w.failure != nil {
					t.Errorf("%v; see why with -v -run %s -seed %d", w.failure, t.Name(), seed)
				}
			}
		})
	}
}

func (w *world) simulateAnnouncing(by config.AnnounceBy) {
	w.pace, w.capacity, w.tolerated = probeInterval, 16, allExcuses
	w.settings = fmt.Sprintf("vips=1 announceBy=%s forwarding=%s", by, pick(w, "auto", "auto", "nat"))
	for _, name := range []string{"a", "b", "c", "d"}[:pick(w, 2, 3, 3, 4)] {
		w.run("nodes %s priority=%d peers=a,b,c,d %s", name, pick(w, 50, 100, 100), w.settings)
		w.bootAndServe(w.machines[len(w.machines)-1])
	}
	w.wait(pick(w, 0, 2*time.Second, 2*time.Second))
	w.run("network %d%% %dms", pick(w, 0, 0, 10, 25), pick(w, 0, 5, 30))
	w.injectFaults()

	w.run("network 0%% 0ms")
	w.run("heal")
	w.run("stranger leaves")
	for _, m := range w.machines {
		w.mend(m)
		w.run("start %s", m.name)
	}
	w.wait(8 * time.Second)
	// It may have called and died without ever meeting the holder, which only the next reassertion mends.
	if last := w.providers[0].target; last != nil && last.kernel == nil {
		w.wait(time.Minute)
	}
	w.fail(w.checkDrawn(by))
}

func (w *world) checkDrawn(by config.AnnounceBy) error {
	able := those(w.machines, func(m *machine) bool { return m.member() && m.config.Priority > 0 })
	if len(able) == 0 || slices.ContainsFunc(w.machines, (*machine).abandoned) {
		return nil
	}
	if by == config.AnnounceByNotify {
		holders := those(able, func(m *machine) bool { return m.entry(0).Holder })
		return errors.Join(errorUnless(len(holders) == 1, fmt.Sprintf("the holders are %v", machineNames(holders...))),
			same("the provider points to", machineNames(w.providers[0].target), machineNames(holders...)))
	}
	got, undrained := w.announcers(0), those(able, func(m *machine) bool { return !m.drained })
	if len(undrained) == 0 {
		return errorUnless(len(got) == 1, fmt.Sprintf("all are drained, and %v announce", machineNames(got...)))
	}
	return same("the VIP is announced by", machineNames(got...), machineNames(undrained...))
}
