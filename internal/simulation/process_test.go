package simulation

import (
	"maps"
	"net/netip"
	"time"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/internal/advertise"
	"github.com/xdplb/xdplb/internal/agent"
	"github.com/xdplb/xdplb/loader"
	"github.com/xdplb/xdplb/loader/table"
)

// A process is a running agent: the real step, and a model of the loop and the goroutines around it.
type process struct {
	*machine
	logic *agent.Agent
	maps  *kernelMaps
	facts agent.Facts
	state *agent.State // the latest that the followers were given

	gossip
	sources
	reconcilers
	evidence
	announcer

	ticker       ticker
	startedAt    moment
	stalledUntil moment
	backlog      []func()
}

// startAgent is control/wiring.go.
func (m *machine) startAgent() {
	w, k := m.world, m.kernel
	if k == nil || m.agent != nil || m.agentless {
		return
	}
	m.starting = w.now < k.blockedUntil
	if m.starting {
		return
	}
	p := &process{machine: m, state: new(agent.State), startedAt: w.now}
	p.maps, p.facts.Settings = &kernelMaps{process: p}, &agent.Settings{Config: m.config}
	m.agent = p
	if k.inherited.heardAt == nil {
		k.inherited = hearsay{maps.Clone(k.heardAt), maps.Clone(k.provenAt)}
	}

	parts := agent.Parts{Kernel: p.maps, Followers: []agent.Follower{p}, Journal: agent.NewJournal(w.log)}
	p.startSources()
	if p.isClient() {
		k.leaveCluster()
	} else {
		parts.Prober, parts.Members, parts.Watchdog = &prober{machine: m}, p, &watchdog{process: p}
		parts.Advertisers = []agent.Advertiser{advertise.NewNeighbours(p.claim), p}
		p.meetAdopted()
		p.startReconcilers()
	}

	start := agent.Start{
		Identity: plan.Identity{ID: p.facts.ID, Instance: k.instance, Hostname: m.name},
		Settings: p.facts.Settings,
		Table:    k.table,
		Lease:    loader.Lease{ExpiresAt: k.timeAt(k.leaseEnds), Revision: uint64(k.revision)},
	}
	w.defect.spoilStart(&start)
	var err error
	p.logic, err = agent.New(w.clock(), start, parts)
	w.fail(err)
	p.after(0, func() { p.step(false) })
}

func (p *process) settings() *config.Config { return &p.facts.Settings.Config }

// post is agent.Board, and the loop that it wakes.
func (p *process) post(change func(*agent.Facts)) {
	change(&p.facts)
	p.facts.Edition++
	p.step(false)
}

func (p *process) step(round bool) {
	if round {
		p.noteEvidence()
	}
	if p.facts.Drained != p.drained {
		p.facts.Drained = p.drained
		p.facts.Edition++
	}
	done, err := p.logic.Step(p.world.clock(), p.facts, round)
	p.world.fail(err)
	p.maps.finishStep()
	p.setTicker(round)
	if done {
		p.exit()
	}
}

// setDrained wakes the loop, as the admin socket does.
func (m *machine) setDrained(drained bool) {
	m.drained = drained
	if p := m.agent; p != nil {
		p.after(0, func() { p.step(false) })
	}
}

func (p *process) claim(_ table.Link, address netip.Addr) error {
	p.world.activity.announcements++
	p.checkAnnouncement(vipAt(address))
	p.world.announce(p.host, vipAt(address))
	return nil
}

func (p *process) stop() {
	p.do(func() {
		p.after(agent.HandoverLimit, p.exit)
		p.post(func(facts *agent.Facts) { facts.Stopping = true })
	})
}

func (p *process) exit() {
	p.world.logf("%s's agent exits", p.name)
	p.agent = nil
}

func (p *process) isClient() bool { return p.settings().Role == config.RoleClient }

func (p *process) stalled() bool { return p.world.now < p.stalledUntil }

// do runs a task now, after a stall, or never if the agent has ended.
func (p *process) do(task func()) {
	switch {
	case p.agent != p:
	case p.stalled():
		p.backlog = append(p.backlog, task)
	default:
		task()
	}
}

func (p *process) after(delay time.Duration, task func()) {
	p.world.after(delay, func() { p.do(task) })
}

func (p *process) every(first, interval time.Duration, task func()) {
	var due func()
	run := func() {
		task()
		p.world.after(interval, due)
	}
	due = func() { p.do(run) }
	p.world.after(first, due)
}

// viaNetlink runs a task once the kernel has answered.
func (p *process) viaNetlink(task func()) {
	p.after(p.world.upTo(netlinkTime), func() {
		if p.world.now < p.kernel.blockedUntil {
			p.after(probeInterval, func() { p.viaNetlink(task) })
		} else {
			task()
		}
	})
}

// block makes netlink and the verifier keep every caller waiting.
func (m *machine) block(duration time.Duration) {
	if m.kernel != nil {
		m.kernel.blockedUntil = m.world.now + duration
	}
	m.world.after(duration, func() {
		if m.starting {
			m.startAgent()
		}
	})
}

// stall freezes the agent. When it wakes, its goroutines run in any order.
func (m *machine) stall(duration time.Duration) {
	w, p := m.world, m.agent
	if p == nil {
		return
	}
	p.stalledUntil = w.now + duration
	w.after(duration, func() {
		backlog := p.backlog
		p.backlog = nil
		for _, task := range backlog {
			p.after(w.upTo(time.Millisecond), task)
		}
	})
}
