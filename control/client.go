package control

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/xdplb/xdplb/control/admin"
	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/control/remote"
	"github.com/xdplb/xdplb/internal/netfilter"
	"github.com/xdplb/xdplb/loader"
	"github.com/xdplb/xdplb/loader/table"
)

const (
	// clientTick is how often a client renews its lease and ages its unreachable peers.
	clientTick = 250 * time.Millisecond
	// retirement is how long a former peer is watched for its death. An apiserver ends a watch within an hour.
	retirement = time.Hour
)

// A client is the agent of a node that only steers its own connections. It has no key and no
// gossip, and checks each peer itself.
type client struct {
	*node
	checks *remote.Watcher
	// inherited are the peers in an adopted table. They stand in while a name can't be looked up.
	inherited []netip.Addr
	// lastListed has the peers, and the former ones that may still have connections.
	lastListed map[netip.Addr]time.Time
	views      []plan.VIPView
	closing    sync.WaitGroup
}

func newClient(n *node) *client {
	return &client{node: n, checks: remote.NewWatcher(n.metrics.ObserveCheck), lastListed: map[netip.Addr]time.Time{}}
}

func (c *client) start() error {
	for _, vip := range c.committed.VIPs {
		for _, service := range vip.Services {
			for _, peer := range service.Peers {
				c.inherited = append(c.inherited, peer.Addr())
			}
		}
	}
	if err := c.pin(); err != nil {
		return err
	}
	if err := c.attachConnectHook(); err != nil {
		return fmt.Errorf("a client is nothing but the connect hook, and %w", err)
	}
	if c.committed.Self.IsValid() { // The node was a member.
		return errors.Join(c.keeper.Serve(nil), netfilter.Remove(), c.dataplane.DetachExcept(nil))
	}
	return nil
}

func (c *client) tasks() []task { return nil }

func (c *client) close() {
	c.checks.Close()
	c.closing.Wait()
}

func (c *client) loop(ctx context.Context) error {
	ticker, upkeep := time.NewTicker(clientTick), time.NewTicker(upkeepInterval)
	defer ticker.Stop()
	defer upkeep.Stop()

	for {
		select {
		case <-ctx.Done():
			return c.dataplane.SetLease(loader.Lease{ExpiresAt: loader.Now()})
		case <-ticker.C:
		case <-c.checks.Changed():
		case c.peers = <-c.resolver.Lists:
			if c.peers.Complete {
				c.inherited = nil
			}
		case next := <-c.reloader.changes:
			c.reload(next, func(settings) error { return nil })
		case request := <-c.desk.requests:
			request(c)
		case <-upkeep.C:
			c.problems.set("pins", c.pin())
			c.problems.set("connect hook", c.attachConnectHook())
			c.journal.warn(c.warnings())
		}
		if err := c.step(time.Now()); err != nil {
			return err
		}
	}
}

func (c *client) step(now time.Time) error {
	for _, address := range slices.Concat(c.peers.Addresses, c.inherited) {
		c.lastListed[address] = now
	}
	survey := peerSurvey{now: now, addresses: slices.SortedFunc(maps.Keys(c.lastListed), netip.Addr.Compare), notGone: map[netip.Addr]bool{}}

	var next table.Table
	dead := c.checks.Review(now, c.settings.config.GoneAfter, func(judge remote.Judge) {
		survey.judge = judge
		next, c.views = c.planVIPs(&survey)
	})
	maps.DeleteFunc(c.lastListed, func(address netip.Addr, listed time.Time) bool {
		return !survey.notGone[address] || now.Sub(listed) > retirement
	})
	c.journal.compare(c.views)

	if _, err := c.commit(next); err != nil {
		return err
	}
	if len(dead) > 0 {
		c.closing.Go(func() { c.closeSteered(dead) })
	}
	return c.dataplane.SetLease(loader.Lease{ExpiresAt: loader.Now() + loader.KernelTime(leaseTime)})
}

// A peerSurvey is one step's look at all peers.
type peerSurvey struct {
	now       time.Time
	addresses []netip.Addr
	judge     remote.Judge
	notGone   map[netip.Addr]bool
}

func (c *client) planVIPs(survey *peerSurvey) (next table.Table, views []plan.VIPView) {
	for _, vip := range c.settings.config.VIPs {
		entry := table.VIP{Address: vip.Address}
		view := plan.VIPView{Address: vip.Address, Forwarding: vip.Forwarding, Members: []plan.MemberView{}}
		for _, service := range vip.Services {
			planned, seen := c.planService(survey, vip.Address, service)
			entry.Services, view.Services = append(entry.Services, planned), append(view.Services, seen)
		}
		next.VIPs, views = append(next.VIPs, entry), append(views, view)
	}
	return next, views
}

// planService prefers Ready peers, then those that listen, then those that it has yet to check.
func (c *client) planService(survey *peerSurvey, vip netip.Addr, service config.Service) (table.Service, plan.ServiceView) {
	planned := table.Service{Name: service.Name, Port: service.Port, Target: netip.AddrPortFrom(vip, service.Port)}
	view := plan.ServiceView{Name: service.Name, Port: service.Port, Configured: true, Backends: []plan.BackendView{}}
	previousVIP, _ := c.committed.VIP(vip)
	previous, _ := previousVIP.Service(service.Port)

	var ready, listening, others []netip.AddrPort
	addresses, listed := c.peers.Backends[netip.AddrPortFrom(vip, service.Port)]
	if !listed {
		addresses = survey.addresses
	}
	for _, peer := range previous.Peers {
		if slices.Contains(c.inherited, peer.Addr()) && !slices.Contains(addresses, peer.Addr()) {
			addresses = append(slices.Clip(addresses), peer.Addr())
		}
	}
	for _, address := range addresses {
		if address.Is4() != vip.Is4() {
			continue
		}
		target := netip.AddrPortFrom(address, service.TargetPort)
		backend := survey.judge(service, address)
		checked := backend.Reason != plan.ReasonUnchecked
		survey.notGone[address] = survey.notGone[address] || backend.State != table.StateGone
		if former := !listed && c.lastListed[address].Before(survey.now); former {
			continue
		}
		view.Backends = append(view.Backends, backend)

		switch {
		// A peer in use stays so until it is checked, which makes a restart or a reload unnoticeable.
		case backend.State == table.StateReady, !checked && slices.Contains(previous.Peers, target):
			ready = append(ready, target)
		case backend.Listening:
			listening = append(listening, target)
		case backend.State == table.StateDraining || !checked:
			others = append(others, target)
		}
	}
	// One that only refuses is still better than the VIP, where nothing may answer at all.
	for _, planned.Peers = range [][]netip.AddrPort{ready, listening, others} {
		if len(planned.Peers) > 0 {
			break
		}
	}
	return planned, view
}

func (c *client) warnings() []string {
	warnings := append(c.problems.warnings(), c.peers.Problems...)
	for _, view := range c.views {
		warnings = append(warnings, viewWarnings(view, "")...)
	}
	return warnings
}

func (c *client) status() (admin.Status, error) {
	vips := make([]admin.VIP, len(c.views))
	for i, view := range c.views {
		vips[i] = c.journal.describe(view)
	}
	return c.node.status(vips, c.warnings())
}

func (c *client) setDrained(bool) error {
	return errors.New("this node has --role client and serves nothing: drain a master instead")
}
