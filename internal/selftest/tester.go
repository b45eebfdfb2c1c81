// Package selftest finds out whether this node's stack answers the SYNs of its clients, which neither an echo nor
// a check can tell. It puts SYNs to the stack under the addresses of members and of clients whose handshakes
// stall, and keeps the answers from leaving. docs/reachability.md has the reasoning.
package selftest

import (
	"context"
	"maps"
	"reflect"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/xdplb/xdplb/control/host"
	"github.com/xdplb/xdplb/control/mailbox"
	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/control/pulse"
	"github.com/xdplb/xdplb/loader"
	"github.com/xdplb/xdplb/loader/table"
)

const (
	// lookInterval is how long a handshake may take before its client counts as stalled.
	lookInterval = 250 * time.Millisecond
	// probeInterval is the least time between two rounds of probes for the same purpose.
	probeInterval = 900 * time.Millisecond
	// outageGrace is how long results stand while nothing can be tested, as after `nft flush ruleset`. It is
	// then also the time between attempts, since each may make the kernel look for a module.
	outageGrace = 10 * time.Second
)

// Targets say what to test, and where.
type Targets struct {
	Tests   []plan.SelfTest
	Sites   host.Sites
	Network host.Network
}

// Results has one for each service that has been tested. It is never modified.
type Results = map[table.ServiceID]plan.SelfTestResult

// An outcome is what became of a probe.
type outcome struct {
	// obstacle is empty if the answer would have left.
	obstacle plan.Obstacle
	route    plan.Route
}

func (o outcome) failed() bool { return o.obstacle != "" }

type outcomes map[plan.Probe]outcome

// A stack is all that a Tester asks of the host.
type stack interface {
	Sightings() ([]loader.Sighting, error)
	// put returns an outcome for each probe, which comes in at its site.
	put(ctx context.Context, probes map[plan.Probe]host.Site) (outcomes, error)
	listeningPorts() ([]uint16, error)
	close()
}

// A Tester makes Results. Put Targets in one mailbox, and take them from the other.
type Tester struct {
	Targets mailbox.Mailbox[Targets]
	Results mailbox.Mailbox[Results]

	log      *zap.Logger
	stack    stack
	services map[table.ServiceID]*service
	last     Results
}

// New returns a tester that does nothing until it is Run and given Targets.
func New(dataplane *loader.Dataplane, log *zap.Logger) *Tester {
	return &Tester{Targets: mailbox.New[Targets](), Results: mailbox.New[Results](), log: log, stack: newHostStack(dataplane)}
}

// Run tests until ctx ends. While it can't, it gives no results, and so takes no backend out.
func (t *Tester) Run(ctx context.Context) error {
	defer t.stack.close()
	var targets Targets
	var again <-chan time.Time
	lastWorked := time.Now()
	for warned := false; ; {
		select {
		case <-ctx.Done():
			return nil
		case targets = <-t.Targets:
		case <-again:
		}

		results, err := t.look(ctx, time.Now(), targets)
		again = pulse.After(lookInterval)
		switch {
		case len(targets.Tests) == 0:
			again = nil
			fallthrough
		case err == nil:
			lastWorked, warned = time.Now(), false
			t.publish(results)
		case time.Since(lastWorked) >= outageGrace:
			if !warned {
				t.log.Warn("this node can't test itself, so it stays in the rotation even if its firewall or routes fail its clients", zap.Error(err))
			}
			again, warned = time.After(outageGrace), true
			t.publish(nil)
		}
	}
}

func (t *Tester) publish(results Results) {
	if !reflect.DeepEqual(results, t.last) {
		t.last = results
		t.Results.Put(results)
	}
}

// look makes one round of all services' probes: those that are due, and then those that their outcomes call for.
func (t *Tester) look(ctx context.Context, now time.Time, targets Targets) (Results, error) {
	t.follow(targets)
	sightings, err := t.stack.Sightings()
	if err != nil {
		return nil, err
	}
	found := outcomes{}
	if err := t.put(ctx, found, func(s *service) []plan.Probe { return s.open(now, sightings) }); err != nil {
		return nil, err
	}
	if err := t.put(ctx, found, func(s *service) []plan.Probe { return s.controls(found) }); err != nil {
		return nil, err
	}

	// A server that has just stopped answers nobody either, and the planner may not know of that yet.
	anyFailed := slices.ContainsFunc(slices.Collect(maps.Values(found)), outcome.failed)
	var listening []uint16
	if anyFailed {
		if listening, err = t.stack.listeningPorts(); err != nil {
			return nil, err
		}
	}
	results := Results{}
	for key, s := range t.services {
		stopped := anyFailed && s.test.ListenerPort != 0 && !slices.Contains(listening, s.test.ListenerPort)
		if !stopped {
			s.conclude(now, found)
		}
		results[key] = s.result()
	}
	return results, nil
}

// follow starts and forgets services.
func (t *Tester) follow(targets Targets) {
	services := make(map[table.ServiceID]*service, len(targets.Tests))
	for _, test := range targets.Tests {
		site, located := targets.Sites[test.Service.VIP]
		if !located {
			continue
		}
		s := t.services[test.Service]
		if s == nil {
			s = newService()
		}
		s.test, s.site, s.network = test, site, targets.Network
		services[test.Service] = s
	}
	t.services = services
}

// put adds the outcomes of the probes that each service wants.
func (t *Tester) put(ctx context.Context, found outcomes, wantedBy func(*service) []plan.Probe) error {
	probes := map[plan.Probe]host.Site{}
	for _, s := range t.services {
		for _, probe := range wantedBy(s) {
			if _, done := found[probe]; !done {
				probes[probe] = s.site
			}
		}
	}
	if len(probes) == 0 {
		return nil
	}
	more, err := t.stack.put(ctx, probes)
	maps.Copy(found, more)
	return err
}
