package agent

import (
	"net/netip"
	"sync"
	"time"

	"github.com/xdplb/xdplb/control/backend"
	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/control/host"
	"github.com/xdplb/xdplb/control/mailbox"
	"github.com/xdplb/xdplb/control/peers"
	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/internal/masters"
	"github.com/xdplb/xdplb/loader"
	"github.com/xdplb/xdplb/loader/table"
)

// Settings are the config and the keys that it names.
type Settings struct {
	Config config.Config
	Keys   [][]byte // none for a client
}

// Facts are the latest of all that is found out beside the loop. Each field has one writer, which replaces
// its value and never modifies one, so a copy of the Facts stays as it is.
type Facts struct {
	// Edition rises with every change.
	Edition uint64

	Settings *Settings
	Drained  bool
	Stopping bool
	// Dismissed has the members that have lately been said to leave for good, the earliest first.
	Dismissed []table.MemberID

	// From the sources.
	Place
	Backends  backend.Snapshot
	SelfTests map[table.ServiceID]plan.SelfTestResult
	Resolved  peers.List
	Listings  map[table.ServiceID]plan.Listing
	Verdicts  map[plan.Check]plan.Verdict
	Hops      map[netip.Addr]table.MAC
	// Learnt is what a client knows of each service's masters. It goes into the Listings.
	Learnt map[table.ServiceID]masters.Record
	// Signs and Witnessed answer the plan's Queries and WitnessesOn.
	Signs     map[netip.Addr]plan.Sign
	Witnessed map[table.Ifindex]time.Time
	// Answerers has the MACs that answered for each passive VIP, once a whole survey of it has ended.
	Answerers map[netip.Addr][]table.MAC

	// The reconcilers' acknowledgements.
	Attached map[table.Ifindex]loader.Mode
	// Egress lists the interfaces that have the egress program too.
	Egress []table.Ifindex
	// Inspected is the latest State.Inspection that Attached takes account of.
	Inspected uint64
	// Reattachments counts the times that the programs were found missing, and put back.
	Reattachments uint64
	// Routed has the VIPs that the host accepts traffic for, each with its interface or MayBeRouted.
	Routed map[netip.Addr]table.Ifindex
	// Passing has the services for which the dataplane has passes, or soon may.
	Passing []netip.AddrPort
	// Releasing says that `xdplb drain --close` is ending the connections that keep a VIP here.
	Releasing bool
	// Announced is written by PostAnnounced.
	Announced map[netip.Addr]config.AnnounceBy
}

// MayBeRouted stands for the interface of a VIP whose route may have outlasted an attempt to remove it. Being
// no interface's, it confirms nothing if the VIP is wanted again.
const MayBeRouted table.Ifindex = -1

// A Place is where on its host a member serves the VIPs.
type Place struct {
	// Scan counts the readings of the host's network.
	Scan    uint64
	Network host.Network
	Sites   host.Sites

	ID table.MemberID
	// Segments describe the Sites, without regard to what the reconcilers have done there.
	Segments      map[netip.Addr]plan.Segment
	IdleAnswerers map[netip.Addr][]table.MAC
	NATPorts      table.NATPorts
}

// A Board is where the Facts are posted for the loop. It is safe for concurrent use, and nobody waits on it
// for longer than an assignment takes.
type Board struct {
	changed mailbox.Mailbox[struct{}]

	mutex sync.Mutex
	facts Facts
}

// NewBoard returns a board with the facts that an agent starts from.
func NewBoard(initial Facts) *Board {
	return &Board{changed: mailbox.New[struct{}](), facts: initial}
}

// Post changes the facts, and wakes the loop.
func (b *Board) Post(change func(*Facts)) {
	b.mutex.Lock()
	defer b.mutex.Unlock()
	change(&b.facts)
	b.facts.Edition++
	b.changed.Put(struct{}{})
}

// PostAnnounced says which VIPs the advertiser for bgp, route or notify has made known at present: to at least one
// neighbour, in the kernel, or by a call that succeeded. A drained or stopping member withdraws only once another has said so.
func (b *Board) PostAnnounced(by config.AnnounceBy, vips []netip.Addr) {
	b.Post(func(facts *Facts) {
		all := map[netip.Addr]config.AnnounceBy{}
		for vip, means := range facts.Announced {
			if means != by {
				all[vip] = means
			}
		}
		for _, vip := range vips {
			all[vip] = by
		}
		facts.Announced = all
	})
}

// Facts returns them as they are now.
func (b *Board) Facts() Facts {
	b.mutex.Lock()
	defer b.mutex.Unlock()
	return b.facts
}
