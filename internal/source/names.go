package source

import (
	"context"
	"net/netip"
	"reflect"
	"slices"

	"github.com/xdplb/xdplb/control/admin"
	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/control/host"
	"github.com/xdplb/xdplb/control/peers"
	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/internal/agent"
	"github.com/xdplb/xdplb/loader/table"
)

// Names follows the config's peers and backends, and their DNS names. It posts Facts.Resolved and Facts.Listings.
type Names struct {
	board    *agent.Board
	resolver *peers.Resolver

	// The loop's latest.
	settings *agent.Settings
	problems []string
}

// NewNames returns a source that looks nothing up until it is given a state.
func NewNames(board *agent.Board) *Names { return &Names{board: board, resolver: peers.NewResolver()} }

// Run looks names up until ctx ends.
func (n *Names) Run(ctx context.Context) error {
	return postAll(ctx, n.board, n.resolver.Run, n.resolver.Lists, func(facts *agent.Facts, list peers.List) {
		facts.Resolved = list
		facts.Listings = listings(facts)
	})
}

// Follow takes up a changed config, and a change to this node's own addresses or to the masters that it has learnt.
func (n *Names) Follow(state *agent.State) {
	n.problems = state.Resolved.Problems
	if state.Settings != n.settings {
		n.settings = state.Settings
		n.resolver.Configs.Put(state.Settings.Config)
	}
	if !reflect.DeepEqual(listings(&state.Facts), state.Listings) {
		n.board.Post(func(facts *agent.Facts) { facts.Listings = listings(facts) })
	}
}

// Describe names what can't be looked up.
func (n *Names) Describe(status *admin.Status) {
	status.Warnings = append(status.Warnings, n.problems...)
}

// listings says whom each service's list means. Just after a reload, the resolved list may be the last config's.
func listings(facts *agent.Facts) map[table.ServiceID]plan.Listing {
	cfg, resolved, network := facts.Settings.Config, facts.Resolved, facts.Network
	all := map[table.ServiceID]plan.Listing{}
	for _, vip := range cfg.VIPs {
		for _, service := range vip.Services {
			key := service.PortID().On(vip.Address)
			switch {
			case len(service.Backends) > 0:
				addresses, known := resolved.Backends[key.AddrPort()]
				named := slices.ContainsFunc(service.Backends, func(backend config.Peer) bool { return backend.Name != "" })
				all[key] = listingOf(vip.Address, addresses, network, known && (resolved.Complete || !named))
			case cfg.Role == config.RoleClient:
				all[key] = facts.Learnt[key].Apply(listingOf(vip.Address, resolved.Addresses, network, resolved.Complete))
			}
		}
	}
	return all
}

func listingOf(vip netip.Addr, addresses []netip.Addr, network host.Network, complete bool) plan.Listing {
	listing := plan.Listing{Complete: complete}
	for _, address := range addresses {
		if network.Has(address) {
			listing.IncludesSelf = true
		} else if address.Is4() == vip.Is4() {
			listing.Addresses = append(listing.Addresses, address)
		}
	}
	return listing
}
