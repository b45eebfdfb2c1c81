// Package agent is the step that every node takes again and again: observe, plan, apply. It is the same for
// a member and a client, and reaches the world only through its Parts, so the simulation runs it as it is.
//
//	sources ──Facts──► step ──State──► reconcilers and advertisers
//	                    ▲                   │
//	                    └─acknowledgements──┘
package agent

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/xdplb/xdplb/control/admin"
	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/internal/tunnel"
	"github.com/xdplb/xdplb/loader"
	"github.com/xdplb/xdplb/loader/table"
)

const (
	// leaseTime is how long the dataplane believes in an agent that has stopped renewing.
	leaseTime = time.Second
	// HandoverLimit is how long a stopping holder waits for another member to claim its VIPs.
	HandoverLimit = 700 * time.Millisecond
	// upkeepInterval is how soon followers get another State without news, and new warnings are logged.
	// It leaves the rounds of a calm room to come a little early.
	upkeepInterval = time.Second - plan.CalmLimit/2
)

// A Start is who an agent is, and what it finds in the kernel.
type Start struct {
	Identity plan.Identity
	Settings *Settings
	// Table and Lease are as an earlier agent left them, or zero.
	Table table.Table
	Lease loader.Lease
}

// An Agent is one node's state between steps. It is not safe for concurrent use.
type Agent struct {
	parts    Parts
	planner  *plan.Planner
	observer observer
	pacer    pacer
	lease    loader.Lease

	// What the planner was last told.
	settings   *Settings
	id         table.MemberID
	tunnelKeys [2]table.TunnelKey // of those settings

	state       *State // the latest that the followers have
	committed   table.Table
	lastUpkeep  time.Time
	published   plan.Revision
	advertising error
}

// New returns an agent that carries on from what it finds.
func New(now time.Time, start Start, parts Parts) (*Agent, error) {
	if parts.Members == nil {
		parts.Prober, parts.Members = solitude{}, solitude{}
	}
	// The members remember this instance's last revision, even if a client of release 309003c has cleared it
	// from the lease since. An instance does not outlast the kernel's clock, and no agent reports that often.
	wasClient := len(start.Table.VIPs) > 0 && !start.Table.Self.IsValid()
	if wasClient && start.Identity.ID.IsValid() {
		start.Lease.Revision = max(start.Lease.Revision, uint64(time.Duration(parts.Kernel.Now()).Microseconds()))
	}
	a := &Agent{
		parts:      parts,
		planner:    plan.New(now, start.Settings.Config, start.Identity, start.Table, plan.Revision(start.Lease.Revision)),
		observer:   observer{kernel: parts.Kernel, prober: parts.Prober},
		pacer:      pacer{self: start.Identity.Instance, watchdog: parts.Watchdog},
		lease:      start.Lease,
		settings:   start.Settings,
		id:         start.Identity.ID,
		tunnelKeys: tunnel.Keys(start.Settings.Keys),
		state:      new(State),
		committed:  start.Table,
	}
	a.lease.EchoToken = parts.Prober.Token()
	return a, parts.Kernel.SetLease(a.lease)
}

// Step is one turn of observe, plan and apply. Round must be set when NextRound or Alarm says so. It reports
// whether a stopping agent may exit.
//
// An error means that the dataplane's maps can't be used, and should end the agent. Its lease then runs out and
// the others take over, which is safer than going on with promises that the kernel has not been told of.
func (a *Agent) Step(now time.Time, facts Facts, round bool) (done bool, err error) {
	if round {
		if quiet, err := a.passQuietly(now, facts); quiet || err != nil {
			return false, err
		}
	}
	a.followSettings(now, facts)
	heardNews := a.takeReports(now)
	seen, err := a.observer.observe(facts, round)
	if err != nil {
		return false, err
	}
	a.pacer.explain(&seen, a.settings)

	next := a.planner.Step(now, seen)
	a.pacer.follow(next.Pace, seen, a.settings)
	if round {
		a.parts.Prober.Sign(a.pacer.signature())
		a.observer.probe(facts, next.Probes)
	}
	if next.Settled {
		if err := a.apply(next, seen, facts); err != nil {
			return false, err
		}
	}

	upkeep := now.Sub(a.lastUpkeep) >= upkeepInterval
	if heardNews || upkeep || a.differsFromState(facts, next) {
		a.tellFollowers(now, facts, next)
	}
	if upkeep {
		a.lastUpkeep = now
		a.parts.Journal.warn(a.describe(a.state.Views).Warnings)
	}
	for _, member := range next.Sync {
		a.parts.Members.Sync(member.Addr)
	}
	if next.Beacon {
		a.parts.Members.Beacon()
	}
	return facts.Stopping && (next.HandedOver || !next.Settled), nil
}

func (a *Agent) followSettings(now time.Time, facts Facts) {
	if facts.Settings != a.settings {
		a.settings, a.tunnelKeys = facts.Settings, tunnel.Keys(facts.Settings.Keys)
		a.planner.Configure(now, a.settings.Config)
		a.parts.Journal.Record(admin.Event{Change: "config reloaded"})
	}
	if facts.ID != a.id {
		a.parts.Journal.Record(admin.Event{Member: facts.ID, Change: "this node is renamed", Cause: "its address " + a.id.String() + " is gone"})
		a.id = facts.ID
		a.planner.Rename(a.id)
		// Under its new name it gossips to nobody until it has synced.
		for _, member := range a.state.Plan.Audience {
			a.parts.Members.Sync(member.Addr)
		}
	}
}

func (a *Agent) takeReports(now time.Time) (news bool) {
	for _, report := range a.parts.Members.TakeReports() {
		fresh, err := a.planner.Receive(now, report)
		if err != nil {
			a.parts.Journal.log.Warn("report ignored", zap.Error(err))
		}
		if fresh {
			a.parts.Members.Relay(report)
			news = true
		}
	}
	return news
}

// apply promises nothing before it is true: the table comes first, then the lease, the report and the
// advertisements. The plan itself holds back whatever needs the routes, until those are acknowledged.
func (a *Agent) apply(next plan.Plan, seen plan.Observations, facts Facts) error {
	wanted := withDeparting(next.Table, a.committed, facts.Routed)
	wanted.TunnelKeys = a.tunnelKeys
	if !a.state.Plan.Settled || !wanted.Equal(a.committed) {
		if err := a.parts.Kernel.Commit(wanted); err != nil {
			return fmt.Errorf("update the dataplane: %w", err)
		}
		a.committed = wanted
	}
	for vip := range seen.Rivals {
		if err := a.parts.Kernel.Acknowledge(vip); err != nil {
			return err
		}
	}
	if err := a.renewLease(next.Report.Revision, facts); err != nil {
		return fmt.Errorf("renew the lease: %w", err)
	}
	if next.Report.Revision != a.published {
		a.published = next.Report.Revision
		a.parts.Members.Publish(next.Report, next.Audience)
	}

	a.advertising = nil
	for _, advertiser := range a.parts.Advertisers {
		a.advertising = errors.Join(a.advertising, advertiser.Set(next.Advertised))
	}
	return nil
}

// renewLease lets a stopping agent's run out at once, so that the dataplane yields to the next claim.
func (a *Agent) renewLease(revision plan.Revision, facts Facts) error {
	a.lease.Revision = max(a.lease.Revision, uint64(revision)) // A client keeps the last that it had as a member.
	a.lease.Connections = uint32(facts.Backends.Census.TotalOpen())
	a.lease.ExpiresAt = a.parts.Kernel.Now()
	if !facts.Stopping {
		a.lease.ExpiresAt += loader.KernelTime(max(leaseTime, 4*plan.RoundInterval(a.settings.Config)))
	}
	return a.parts.Kernel.SetLease(a.lease)
}

func (a *Agent) differsFromState(facts Facts, next plan.Plan) bool {
	last := &a.state.Plan
	sameInput := facts.Edition == a.state.Edition && a.observer.inspection == a.state.Inspection
	sameWatch := slices.Equal(next.Checks, last.Checks) && slices.Equal(next.Unlisted, last.Unlisted) && slices.Equal(next.Passive, last.Passive)
	sameQueries := slices.Equal(next.Queries, last.Queries) && slices.Equal(next.WitnessesOn, last.WitnessesOn)
	sameOutput := next.Settled == last.Settled && next.Report.Revision == last.Report.Revision && next.Table.Equal(last.Table)
	sameDraw := slices.Equal(next.Advertised, last.Advertised) && slices.Equal(next.Standby, last.Standby)
	hasEvents := len(next.Deaths)+len(next.Reunions) > 0
	return !sameInput || !sameWatch || !sameQueries || !sameOutput || !sameDraw || hasEvents
}

func (a *Agent) tellFollowers(now time.Time, facts Facts, next plan.Plan) {
	a.state = &State{
		Facts: facts, Plan: next, Views: a.view(now), Reports: a.planner.Reports(),
		Destinations: a.planner.Destinations(), Masters: a.planner.Masters(), Inspection: a.observer.inspection,
	}
	a.parts.Members.SetKnown(a.state.Reports)
	for _, follower := range a.parts.Followers {
		follower.Follow(a.state)
	}
}

func (a *Agent) view(now time.Time) []plan.VIPView {
	views := a.planner.View()
	a.parts.Journal.compare(now, views)
	return views
}
