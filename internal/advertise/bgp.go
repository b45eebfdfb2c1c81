package advertise

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/xdplb/xdplb/control/admin"
	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/control/mailbox"
	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/internal/agent"
	"github.com/xdplb/xdplb/internal/bgp"
	"github.com/xdplb/xdplb/loader"
	"github.com/xdplb/xdplb/loader/table"
)

// startingTime is how long a new agent may take to draw a VIP that the last one did.
const startingTime = 3 * time.Second

// BGP announces the VIPs with announceBy: bgp, through one speaker for each of this node's neighbours.
type BGP struct {
	board   *agent.Board
	journal *agent.Journal
	bfd     *bfdSessions
	wake    mailbox.Mailbox[struct{}]

	// Run's own.
	neighbours []*neighbour
	completeAt time.Time
	posted     []netip.Addr

	mutex    sync.Mutex
	state    *agent.State // the latest that is Settled
	sessions []admin.BGPSession
	problem  error
}

// A neighbour is a Choice in force.
type neighbour struct {
	bgp.Choice
	speaker *bgp.Speaker // nil while there is an Obstacle
	stop    func()
	// bfdLastUp is when the router was last seen to follow this node by BFD.
	bfdLastUp time.Time
	// shown is as of the last pass.
	shown admin.BGPSession
}

// NewBGP returns an advertiser that dials nobody until a plan is Settled.
func NewBGP(board *agent.Board, journal *agent.Journal, dataplane BFDResponder) *BGP {
	return &BGP{board: board, journal: journal, bfd: &bfdSessions{dataplane: dataplane}, wake: mailbox.New[struct{}]()}
}

// Follow passes the state on to Run.
func (b *BGP) Follow(state *agent.State) {
	b.mutex.Lock()
	defer b.mutex.Unlock()
	if state.Plan.Settled {
		b.state = state
		b.wake.Put(struct{}{})
	}
}

// Run works until ctx ends, and then carries out the last plan, which may be a withdrawal.
func (b *BGP) Run(ctx context.Context) error {
	for last := false; !last; {
		select {
		case <-ctx.Done():
			last = true
		case <-b.wake:
		}
		b.mutex.Lock()
		state := b.state
		b.mutex.Unlock()
		if state != nil {
			b.pass(time.Now(), state)
		}
	}
	stopAll(b.neighbours)
	return nil
}

func (b *BGP) pass(now time.Time, state *agent.State) {
	cfg := state.Settings.Config
	if b.completeAt.IsZero() {
		b.completeAt = now
		// Otherwise it has booted, and must be rid of the routes that a router has kept until it can forward again.
		if slices.ContainsFunc(state.Plan.Table.VIPs, func(vip table.VIP) bool { return slices.Contains(bgp.VIPs(cfg), vip.Address) }) {
			b.completeAt = now.Add(startingTime)
		}
	}
	b.choose(bgp.Choose(cfg, state.Network, state.Sites))

	drawn := slices.DeleteFunc(slices.Clone(state.Plan.Advertised), func(a plan.Advertisement) bool { return a.By != config.AnnounceByBGP })
	complete := len(drawn) == len(bgp.VIPs(cfg)) || !now.Before(b.completeAt)
	problem := b.bfd.follow(b.neighbours)
	if bgp.Speaks(cfg) && len(b.neighbours) == 0 && len(state.Sites) > 0 {
		problem = bgp.ErrNoNeighbour
	}

	var sessions []admin.BGPSession
	var announced []netip.Addr
	for _, n := range b.neighbours {
		session := n.describe(now, b.bfd)
		b.recordChange(n.shown, session)
		n.shown, sessions, announced = session, append(sessions, session), append(announced, session.Announced...)
		if n.speaker != nil {
			n.speaker.Want(bgp.Wish{Routes: n.routes(drawn), Complete: complete})
		}
	}
	if !slices.Equal(announced, b.posted) {
		b.posted = announced
		b.board.PostAnnounced(config.AnnounceByBGP, announced)
	}

	b.mutex.Lock()
	defer b.mutex.Unlock()
	b.sessions, b.problem = sessions, problem
}

// choose keeps the speakers whose peering stays the same. The others end before their successors dial.
func (b *BGP) choose(choices []bgp.Choice) {
	former := b.neighbours
	b.neighbours = make([]*neighbour, len(choices))
	for i, choice := range choices {
		b.neighbours[i] = new(neighbour)
		if j := slices.IndexFunc(former, func(n *neighbour) bool { return n.Peering == choice.Peering && n.Obstacle == choice.Obstacle }); j >= 0 {
			b.neighbours[i] = former[j]
			former = slices.Delete(former, j, j+1)
		}
		b.neighbours[i].Choice = choice
	}

	for _, old := range former {
		// One that only changes its settings restarts, and may keep its routes meanwhile.
		returns := slices.ContainsFunc(choices, func(c bgp.Choice) bool { return c.Name == old.Name && c.Link == old.Link && c.BFD.IsSet() })
		if old.speaker != nil && !returns {
			old.speaker.Want(bgp.Wish{Complete: true})
		}
	}
	stopAll(former)
	for _, n := range b.neighbours {
		if n.speaker == nil && n.Obstacle == (bgp.Problem{}) {
			n.start(func() { b.wake.Put(struct{}{}) })
		}
	}
}

func (n *neighbour) start(changed func()) {
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	n.speaker = bgp.NewSpeaker(n.Peering, changed)
	running.Go(func() { n.speaker.Run(ctx) })
	n.stop = func() {
		cancel()
		running.Wait()
	}
}

func stopAll(neighbours []*neighbour) {
	var stopping sync.WaitGroup
	for _, n := range neighbours {
		if n.speaker != nil {
			stopping.Go(n.stop)
		}
	}
	stopping.Wait()
}

// routes leaves out the VIPs of other interfaces, which a router on this one could not send to where they are served.
func (n *neighbour) routes(drawn []plan.Advertisement) (routes []bgp.Route) {
	for _, a := range drawn {
		if n.Multihop || a.Link.Index == n.Link {
			routes = append(routes, bgp.Route{VIP: a.VIP, Link: a.Link, Preference: a.Preference, Communities: n.Communities})
		}
	}
	return routes
}

func (n *neighbour) status() bgp.Status {
	if n.speaker == nil {
		return bgp.Status{Located: true, Problem: n.Obstacle}
	}
	return n.speaker.Status()
}

func (n *neighbour) describe(now time.Time, answered *bfdSessions) admin.BGPSession {
	status := n.status()
	session := admin.BGPSession{
		Neighbor: n.Name, Interface: n.Interface, Router: status.Ends.Router, Local: status.Ends.Local,
		Established: !status.Since.IsZero(), Since: status.Since, Drops: status.Drops, Announced: status.Announced,
		RemoteAS: status.Terms.RemoteAS, HoldTime: status.Terms.HoldTime, GracefulRestart: status.Terms.Graceful,
	}
	problem := status.Problem
	if n.BFD.IsSet() {
		session.BFD = new(answered.between(status.Ends))
		if session.BFD.State == loader.BFDUp {
			n.bfdLastUp = now
		}
		if problem == (bgp.Problem{}) && session.Established {
			problem = n.bfdProblem(now, status)
		}
	} else if problem == (bgp.Problem{}) && session.Established && session.HoldTime == 0 {
		problem = bgp.Problem{Cause: "it has no hold time, so it would never notice this node's death", Remedy: "give it one, or use `bfd`"}
	}
	session.Problem, session.Remedy = problem.Cause, problem.Remedy
	return session
}

func (b *BGP) recordChange(last, next admin.BGPSession) {
	switch {
	case next.Established && !last.Established:
		b.journal.Record(admin.Event{Change: fmt.Sprintf("BGP session with %s established", next.Router)})
	case last.Established && !next.Established:
		b.journal.Record(admin.Event{Change: fmt.Sprintf("BGP session with %s ended", last.Router), Cause: next.Problem})
	}
}

// Describe adds the sessions, and one warning for each that has a problem.
func (b *BGP) Describe(status *admin.Status) {
	b.mutex.Lock()
	defer b.mutex.Unlock()
	status.BGP = b.sessions
	status.Warn(b.problem)
	for _, session := range b.sessions {
		status.Warn(session.Warning())
	}
}
