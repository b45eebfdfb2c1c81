package plan_test

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/loader/table"
)

const (
	leaseTime        = time.Second
	stopLimit        = 700 * time.Millisecond
	checkInterval    = 500 * time.Millisecond
	gossipInterval   = 200 * time.Millisecond
	surveyQuestions  = 4
	questionInterval = 150 * time.Millisecond
)

// An agent drives a planner and carries out its plans.
type agent struct {
	*machine
	planner   *plan.Planner
	startedAt moment
	seen      plan.Observations
	last      plan.Plan
	replies   []reply
	members   []plan.MemberView // as of the last step; nil until asked for
	// met has the instances that it has been told of, by a report or by the table that it adopted.
	met map[table.Instance]acquaintance

	stalledUntil moment
	backlog      []func()
}

// An acquaintance is what an agent has been told of another instance.
type acquaintance struct {
	since    moment
	revision plan.Revision
	ports    []uint16
}

// A reply is an echo's answer on its way back.
type reply struct {
	from      plan.Endpoint
	arrivesAt moment
	echo      plan.Echo
}

func (m *machine) startAgent() {
	if m.kernel == nil || m.agent != nil {
		return
	}
	w, k := m.world, m.kernel
	a := &agent{
		machine: m, startedAt: w.now, met: map[table.Instance]acquaintance{},
		planner: plan.New(w.clock(), m.config, plan.Identity{ID: m.id, Instance: k.instance, Hostname: m.name}, k.table, k.revision),
		seen: plan.Observations{
			Segments: map[netip.Addr]plan.Segment{}, Backends: map[netip.AddrPort]plan.Backend{},
			Occupants: map[netip.Addr][]plan.Occupant{}, Echoes: map[plan.Endpoint]plan.Echo{},
			Sockets: k.sockets, Rivals: k.rivals,
		},
	}
	if m.proxiesARP {
		a.seen.IdleAnswerers = map[netip.Addr][]table.MAC{vip: {m.mac}}
	}
	a.meetAdopted()
	m.agent = a
	a.every(0, probeInterval, a.round)
	a.every(w.upTo(5*probeInterval), checkInterval, a.check)
	a.survey()
}

func (a *agent) stalled() bool { return a.world.now < a.stalledUntil }

// do runs a task now, after a stall, or never if the agent has ended.
func (a *agent) do(task func()) {
	switch {
	case a.agent != a:
	case a.stalled():
		a.backlog = append(a.backlog, task)
	default:
		task()
	}
}

func (a *agent) every(first, interval time.Duration, task func()) {
	var due func()
	run := func() {
		task()
		a.world.after(interval, due)
	}
	due = func() { a.do(run) }
	a.world.after(first, due)
}

// stall freezes the agent. When it wakes, its goroutines run in any order.
func (a *agent) stall(duration time.Duration) {
	w := a.world
	a.stalledUntil = w.now + duration
	w.after(duration, func() {
		backlog := a.backlog
		a.backlog = nil
		for _, task := range backlog {
			w.after(w.upTo(time.Millisecond), func() { a.do(task) })
		}
	})
}

func (a *agent) stop() {
	a.do(func() {
		a.seen.Stopping = true
		a.world.after(stopLimit, func() { a.do(a.exit) })
		a.step(false)
	})
}

func (a *agent) reload() {
	a.do(func() {
		a.planner.Configure(a.world.clock(), a.config)
		a.step(false)
	})
}

func (a *agent) exit() {
	a.world.logf("%s's agent exits", a.name)
	a.agent = nil
}

func (a *agent) round() {
	w := a.world
	clear(a.seen.Echoes)
	a.replies = slices.DeleteFunc(a.replies, func(r reply) bool {
		if r.arrivesAt <= w.now {
			a.seen.Echoes[r.from] = r.echo
		}
		if r.arrivesAt <= w.now && r.from.TryPort == 0 { // A path probe says nothing of liveness.
			a.kernel.heardAt[r.echo.Instance] = w.now
		}
		return r.arrivesAt <= w.now
	})
	a.step(true)
	for _, endpoint := range a.last.Probes {
		peer, roundTrip := w.machineAt(endpoint.MAC), 2*w.delay()
		addressed := endpoint.Address == vip || endpoint.Address == peer.address()
		if echo, answers := peer.echo(roundTrip); answers && addressed && w.asks(a.host, peer.host) {
			a.replies = append(a.replies, reply{endpoint, w.now + roundTrip, echo})
		}
	}
}

func (a *agent) check() {
	changed := false
	for _, service := range a.vipConfig().Services {
		verdict := plan.Backend{Checked: true, Reason: "failing"}
		if a.kernel.listens(service.Port) {
			verdict.Listener, verdict.Healthy = netip.IPv4Unspecified(), a.kernel.backends[service.Port].ready
		}
		key := netip.AddrPortFrom(vip, service.Port)
		changed = changed || a.seen.Backends[key] != verdict
		a.seen.Backends[key] = verdict
	}
	if changed {
		a.step(false)
	}
}

func (a *agent) survey() {
	w, asked := a.world, 0
	var occupants []plan.Occupant
	a.every(questionInterval, questionInterval, func() {
		if len(a.last.Passive) == 0 || a.unplugged {
			asked, occupants = 0, nil
			return
		}
		for _, h := range w.answerers() {
			if m := w.machineAt(h.mac); w.asks(a.host, h) {
				if occupant := (plan.Occupant{MAC: h.mac, Orphaned: m.entry() != nil && !m.leased()}); !slices.Contains(occupants, occupant) {
					occupants = append(occupants, occupant)
				}
			}
		}
		if asked++; asked == surveyQuestions {
			a.seen.Occupants[vip], asked, occupants = occupants, 0, nil
			a.step(false)
		}
	})
}

func (a *agent) step(round bool) {
	w := a.world
	a.seen.Round, a.seen.Drained = round, a.drained
	a.seen.Segments[vip] = plan.Segment{Link: table.Link{Index: 2, MAC: a.mac, IPv4: a.id.Addr}, Address: a.id.Addr, Carrier: !a.unplugged}
	a.last, a.members = a.planner.Step(w.clock(), a.seen), nil
	for _, id := range a.last.Sync {
		w.activity.syncs++
		a.sync(w.machineOf(id))
	}
	if a.last.Beacon {
		a.beacon()
	}
	if a.last.Settled {
		a.apply(&a.last)
	}
}

func (a *agent) apply(p *plan.Plan) {
	w, k := a.world, a.kernel
	changed := !p.Table.Equal(k.table)
	k.table, k.plannedAt, a.planned = p.Table, w.now, a
	clear(k.rivals)
	k.leaseEnds = w.now + leaseTime
	if a.seen.Stopping {
		k.leaseEnds = w.now
	}
	if p.Report.Revision != k.revision {
		a.publish(p.Report)
	}
	w.fail(a.checkPlan(p, changed))
	w.activity.deaths += len(p.Deaths)
	if len(p.Announce) > 0 {
		w.activity.announcements++
		w.announce(a.host)
	}
	if changed {
		w.activity.tables++
		w.logf("%s commits%s", a.name, a.describeTable())
		w.exerciseAll()
	}
	if a.seen.Stopping && p.HandedOver {
		a.exit()
	}
}

func (a *agent) publish(report plan.Report) {
	w, k := a.world, a.kernel
	k.revision, k.report = report.Revision, report
	w.published = append(w.published, report)
	w.activity.revisions++

	since := map[uint16]moment{}
	for _, service := range report.VIPs[0].Services {
		if service.Status != plan.StatusIdle {
			since[service.Port] = w.now
			if earlier, served := k.servingSince[service.Port]; served {
				since[service.Port] = earlier
			}
		}
	}
	k.servingSince = since

	for _, id := range a.last.Audience {
		a.tell(w.machineOf(id), report)
	}
	a.gossip(report)
}

func (m *machine) describeTable() string {
	entry := m.entry()
	if entry == nil {
		return " passive"
	}
	var text strings.Builder
	if entry.Holder {
		text.WriteString(" HOLDER")
	}
	for _, service := range entry.Services {
		fmt.Fprintf(&text, " :%d", service.Port)
		for _, backend := range service.Backends {
			text.WriteString(" " + m.world.machineOf(backend.Member).name + "=" + string(backend.Roles.State()))
		}
		if service.Patient {
			text.WriteString(" patient")
		}
	}
	return text.String()
}
