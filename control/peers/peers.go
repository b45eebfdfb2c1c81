// Package peers turns the config's peers and backends into addresses, and follows their DNS names.
package peers

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/control/mailbox"
	"github.com/xdplb/xdplb/control/printable"
)

const (
	lookupInterval = 2 * time.Second
	// lookupPatience is how long a slow name keeps the others waiting. Its lookup goes on after that.
	lookupPatience = 3 * time.Second
)

// A List is the peers' addresses, in order and without any VIP.
type List struct {
	Addresses []netip.Addr
	// Backends has the addresses of the machines that each service lists, in its VIP's family.
	Backends map[netip.AddrPort][]netip.Addr
	// Problems has a line for each name whose latest lookup failed.
	Problems []string
	// Complete says that every name has just been looked up.
	Complete bool
}

func (l List) equal(other List) bool {
	return slices.Equal(l.Addresses, other.Addresses) && slices.Equal(l.Problems, other.Problems) && l.Complete == other.Complete &&
		maps.EqualFunc(l.Backends, other.Backends, slices.Equal)
}

// A Resolver keeps a List current. A name whose lookup fails keeps the addresses that it last had:
// DNS may well be down because the cluster is.
type Resolver struct {
	Configs mailbox.Mailbox[config.Config]
	Lists   mailbox.Mailbox[List]

	lookup lookupFunc
	names  map[string]*name
	last   List
}

// NewResolver returns a resolver that waits for its first config.
func NewResolver() *Resolver {
	return &Resolver{Configs: mailbox.New[config.Config](), Lists: mailbox.New[List]()}
}

// Run puts a list in Lists whenever it changes, until ctx ends.
func (r *Resolver) Run(ctx context.Context) error {
	if r.lookup == nil {
		r.lookup = systemLookup
	}
	stop := func() {}
	for {
		select {
		case <-ctx.Done():
			stop()
			return nil
		case cfg := <-r.Configs:
			stop()
			stop = r.follow(ctx, cfg)
		}
	}
}

// follow keeps one config's list current in the background, and has the names to itself until stop
// returns. Lookups that are under way outlast that, to serve the next config.
func (r *Resolver) follow(ctx context.Context, cfg config.Config) (stop func()) {
	r.keepNamesOf(cfg)
	r.publish(r.list(cfg, nil, len(r.names) == 0)) // Addresses need not wait for names.

	current, cancel := context.WithCancel(ctx)
	var following sync.WaitGroup
	following.Go(func() {
		for len(r.names) > 0 && current.Err() == nil {
			for _, name := range r.names {
				name.ask(ctx, r.lookup)
			}
			problems, complete := r.collect(current)
			if current.Err() != nil {
				return
			}
			r.publish(r.list(cfg, problems, complete))
			select {
			case <-current.Done():
			case <-time.After(lookupInterval):
			}
		}
	})
	return func() {
		cancel()
		following.Wait()
	}
}

func (r *Resolver) keepNamesOf(cfg config.Config) {
	previous := r.names
	r.names = map[string]*name{}
	for _, machine := range slices.Concat(cfg.Peers, cfg.Backends()) {
		if machine.Name != "" {
			r.names[machine.Name] = cmp.Or(previous[machine.Name], &name{text: machine.Name})
		}
	}
}

func (r *Resolver) publish(list List) {
	if !list.equal(r.last) {
		r.Lists.Put(list)
		r.last = list
	}
}

// collect takes the replies to all names, and reports whether it got them all.
func (r *Resolver) collect(ctx context.Context) (problems []string, complete bool) {
	waiting, cancel := context.WithTimeout(ctx, lookupPatience)
	defer cancel()
	complete = true
	for _, text := range slices.Sorted(maps.Keys(r.names)) {
		stale, answered := r.names[text].collect(waiting)
		if stale {
			problems = append(problems, fmt.Sprintf("the peer %s can't be looked up, so it keeps the addresses it last had", printable.Line(text, 253)))
		}
		complete = complete && answered
	}
	return problems, complete
}

func (r *Resolver) list(cfg config.Config, problems []string, complete bool) List {
	list := List{Addresses: r.addresses(cfg, cfg.Peers), Backends: map[netip.AddrPort][]netip.Addr{}, Problems: problems, Complete: complete}
	for _, vip := range cfg.VIPs {
		for _, service := range vip.Services {
			if len(service.Backends) > 0 {
				list.Backends[netip.AddrPortFrom(vip.Address, service.Port)] = slices.DeleteFunc(r.addresses(cfg, service.Backends),
					func(address netip.Addr) bool { return address.Is4() != vip.Address.Is4() })
			}
		}
	}
	return list
}

func (r *Resolver) addresses(cfg config.Config, peers []config.Peer) []netip.Addr {
	var addresses []netip.Addr
	for _, peer := range peers {
		if peer.Name == "" {
			addresses = append(addresses, peer.Address)
		}
		if known := r.names[peer.Name]; known != nil {
			addresses = append(addresses, known.addresses()...)
		}
	}
	// Debian gives a machine's own name a loopback address.
	addresses = slices.DeleteFunc(addresses, func(address netip.Addr) bool {
		return address.IsLoopback() || address.IsUnspecified() ||
			slices.ContainsFunc(cfg.VIPs, func(vip config.VIP) bool { return vip.Address == address })
	})
	slices.SortFunc(addresses, netip.Addr.Compare)
	addresses = slices.Compact(addresses)
	return addresses[:min(len(addresses), 2*config.MaxPeers)]
}
