package simulation

import (
	"net/netip"
	"slices"
	"time"

	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/loader/table"
)

const (
	gossipInterval = 200 * time.Millisecond
	// joinInterval is how often a member turns to those of its peers that are not live.
	joinInterval = time.Second
)

// gossip is the state behind a process's methods for agent.Members.
type gossip struct {
	inbox, known []plan.Report
	audience     []table.MemberID
	// met has the instances that it has been told of, by a report or by the table that it adopted.
	met map[table.Instance]acquaintance
}

// An acquaintance is what an agent has been told of another instance.
type acquaintance struct {
	address  netip.Addr
	since    moment
	revision plan.Revision
	services []table.ServiceID
}

// gossiper returns the machine's agent, if that listens to other members.
func (m *machine) gossiper() *process {
	if m.agent == nil || m.agent.isClient() {
		return nil
	}
	return m.agent
}

func (*process) Arrived() <-chan struct{} { return nil }

func (p *process) SetKnown(reports []plan.Report) { p.known = reports }

func (p *process) TakeReports() []plan.Report {
	reports := p.inbox
	p.inbox = nil
	return reports
}

func (p *process) Publish(report plan.Report, audience []table.MemberID) {
	w := p.world
	w.published = append(w.published, report)
	w.activity.revisions++
	p.checkReport(report)
	p.kernel.noteReport(report)

	p.audience = audience
	for _, id := range audience {
		p.tell(id, report)
	}
	p.Relay(report)
}

func (k *kernel) noteReport(report plan.Report) {
	since := map[table.ServiceID]moment{}
	for _, part := range report.VIPs {
		for _, service := range part.Services {
			key := service.PortID().On(part.VIP)
			earlier, served := k.servingSince[key]
			switch {
			case service.Status == plan.StatusIdle:
			case served:
				since[key] = earlier
			default:
				since[key] = k.world.now
			}
		}
	}
	k.report, k.servingSince = report, since
}

func (p *process) tell(id table.MemberID, report plan.Report) {
	to := p.world.machineOf(id.Addr)
	p.world.send(p.host, to.host, func() {
		peer := to.gossiper()
		if peer == nil || p.muted || to.muted {
			return
		}
		// It takes longer than a bare frame, having a socket and a cipher to pass.
		peer.after(wireDelay, func() { peer.receive(report) })
	})
}

// Relay passes a report on to one member, a little later.
func (p *process) Relay(report plan.Report) {
	if len(p.audience) > 0 {
		to := pick(p.world, p.audience...)
		p.after(p.world.upTo(gossipInterval), func() { p.tell(to, report) })
	}
}

func (p *process) receive(reports ...plan.Report) {
	for _, report := range reports {
		p.meet(report)
	}
	p.inbox = append(p.inbox, reports...)
	p.step(false)
}

// Sync exchanges all reports over TCP, where loss means delay more often than failure.
func (p *process) Sync(address netip.Addr) {
	w, other := p.world, p.world.machineOf(address)
	peer := other.gossiper()
	stream := func(to *process, task func()) {
		delay := w.delay()
		if w.chance(w.loss) {
			delay += w.upTo(time.Second)
		}
		if p.talksWith(other.host) && !w.chance(w.loss/2) {
			to.after(delay, task)
		}
	}
	if peer == nil || p.muted || other.muted {
		return
	}
	w.activity.syncs++
	ours := p.known
	stream(peer, func() {
		theirs := peer.known
		stream(p, func() { p.receive(theirs...) })
		peer.receive(ours...)
	})
}

func (p *process) Beacon() {
	for _, m := range p.world.machines {
		peer := m.gossiper()
		if peer != nil && peer != p && p.sharesSwitch(m.host) {
			p.world.send(p.host, m.host, func() { peer.do(func() { peer.invite(p.machine) }) })
		}
	}
}

func (p *process) joinPeers() {
	for _, peer := range p.resolve(p.settings().Peers) {
		if peer != p.machine {
			p.invite(peer)
		}
	}
}

// invite syncs with a machine, unless that is a live member already.
func (p *process) invite(m *machine) {
	isLive := func(member plan.MemberView) bool { return member.ID == m.id() && member.Live }
	if !slices.ContainsFunc(p.state.Views, func(view plan.VIPView) bool { return slices.ContainsFunc(view.Members, isLive) }) {
		p.Sync(m.address)
	}
}

// meetAdopted notes the members that an earlier agent left in the table.
func (p *process) meetAdopted() {
	adopted := p.kernel.table
	p.met = map[table.Instance]acquaintance{}
	instances := map[table.MemberID]table.Instance{}
	for _, member := range adopted.Members {
		instances[member.ID] = member.Instance
	}
	for _, entry := range adopted.VIPs {
		for _, station := range entry.Stations {
			known := p.met[instances[station.Member]]
			known.address, known.since = station.Member.Addr, p.world.now
			p.met[instances[station.Member]] = known
		}
		for _, service := range entry.Services {
			for _, backend := range service.Backends {
				known := p.met[instances[backend.Member]]
				known.services = append(known.services, service.PortID().On(entry.Address))
				p.met[instances[backend.Member]] = known
			}
		}
	}
}

func (p *process) meet(report plan.Report) {
	known, met := p.met[report.Instance]
	if !met {
		known.since = p.world.now
	} else if report.Revision <= known.revision {
		return
	}
	known.address, known.revision, known.services = report.ID.Addr, report.Revision, nil
	for _, part := range report.VIPs {
		for _, service := range part.Services {
			if part.Active {
				known.services = append(known.services, service.PortID().On(part.VIP))
			}
		}
	}
	p.met[report.Instance] = known
	if _, heard := p.kernel.heardAt[report.Instance]; !heard {
		p.kernel.heardAt[report.Instance] = p.world.now
	}
}
