package balance

import (
	"math"
	"slices"
	"time"

	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/loader/table"
)

// A Load is how a service's open connections are spread. Its JSON is public.
type Load struct {
	Service table.ServiceID `json:"service"`
	// Backends are those that are Ready, and whose connections are counted.
	Backends []Backend `json:"backends"`
	// Uncounted are the live members that tell no counts, as those of release 309003c do not.
	Uncounted []table.MemberID `json:"uncounted,omitempty"`
	// Unhealthy are the backends that are silent, or that listen and are neither Ready nor drained.
	Unhealthy []table.MemberID `json:"unhealthy,omitempty"`
	// ReadyElsewhere says that another machine's backend is Ready, whether or not it is counted.
	ReadyElsewhere bool `json:"readyElsewhere"`
	// Drawn says that the VIP's traffic comes to this node, or may by a route that xdplb has no say in.
	Drawn bool `json:"drawn"`
	// ByRouter says that a router picks the backend of a new connection, as it does with preferLocal.
	ByRouter bool `json:"byRouter,omitempty"`
	// SkewedSince is zero unless it is Skewed.
	SkewedSince time.Time `json:"skewedSince,omitzero"`
}

// A Backend is one part of a Load.
type Backend struct {
	Member table.MemberID `json:"member"`
	Weight table.Weight   `json:"weight"`
	Open   int            `json:"open"`
	// Share is how many of all the open connections its weight entitles it to.
	Share float64 `json:"share"`
}

func (b Backend) excess() float64 { return float64(b.Open) - b.Share }

// Loads returns that of each service which this node forwards for.
func Loads(t table.Table, views []plan.VIPView, notices []Notice) (loads []Load) {
	open := map[Target]int{}
	for _, notice := range notices {
		for _, count := range notice.Counts {
			open[count.Target] += count.Open
		}
	}
	for _, view := range views {
		vip, _ := t.VIP(view.Address)
		uncounted := uncountedIn(view, notices)
		for _, shown := range view.Services {
			service, forwarded := vip.ServiceOn(shown.PortID())
			if !forwarded {
				continue
			}
			load := Load{
				Service: service.PortID().On(vip.Address), Backends: []Backend{},
				Uncounted: uncounted, Unhealthy: unhealthyIn(view, shown), ByRouter: service.LocalFirst,
				ReadyElsewhere: slices.ContainsFunc(shown.Backends, func(b plan.BackendView) bool { return b.State == table.StateReady && b.Member != t.Self }),
				Drawn:          view.Announcing || view.AnnounceBy == "",
			}
			for _, b := range service.Backends {
				if b.Roles&table.Ready != 0 && !slices.Contains(uncounted, b.Member) {
					load.Backends = append(load.Backends, Backend{Member: b.Member, Weight: b.Weight.OrDefault(), Open: open[Target{load.Service, b.Member}]})
				}
			}
			load.share()
			loads = append(loads, load)
		}
	}
	return loads
}

func uncountedIn(view plan.VIPView, notices []Notice) (members []table.MemberID) {
	for _, m := range view.Members {
		if m.Live && !slices.ContainsFunc(notices, func(n Notice) bool { return n.Member == m.ID }) {
			members = append(members, m.ID)
		}
	}
	return members
}

func unhealthyIn(view plan.VIPView, service plan.ServiceView) (backends []table.MemberID) {
	for _, b := range service.Backends {
		drained := slices.ContainsFunc(view.Members, func(m plan.MemberView) bool { return m.ID == b.Member && m.Drained })
		if !drained && b.Ails() {
			backends = append(backends, b.Member)
		}
	}
	return backends
}

func (l *Load) share() {
	slices.SortFunc(l.Backends, func(a, b Backend) int { return a.Member.Compare(b.Member) })
	weights, open := 0, l.Open()
	for _, b := range l.Backends {
		weights += int(b.Weight)
	}
	for i, b := range l.Backends {
		l.Backends[i].Share = float64(open) * float64(b.Weight) / float64(weights)
	}
}

// Open counts the connections of all its backends.
func (l Load) Open() (total int) {
	for _, b := range l.Backends {
		total += b.Open
	}
	return total
}

// Skewed reports whether some backend is more than a quarter off its share, and further than hashing puts one by chance.
// Nothing evens out a UDP service but the hash, so none is.
func (l Load) Skewed() bool {
	const fraction, standardDeviations = 0.25, 3
	return !l.Service.IsUDP() && slices.ContainsFunc(l.Backends, func(b Backend) bool {
		return math.Abs(b.excess()) > max(fraction*b.Share, standardDeviations*math.Sqrt(b.Share), 1)
	})
}

// Within reports whether every backend is within a fraction of its share, or as near as whole connections get.
func (l Load) Within(fraction float64) bool {
	return !slices.ContainsFunc(l.Backends, func(b Backend) bool { return math.Abs(b.excess()) > max(fraction*b.Share, 1) })
}

func (l Load) members() []table.MemberID {
	members := make([]table.MemberID, len(l.Backends))
	for i, b := range l.Backends {
		members[i] = b.Member
	}
	return members
}

// Forwarders counts the nodes among which a VIP's new connections are spread.
func Forwarders(view plan.VIPView) (count int) {
	for _, m := range view.Members {
		if !view.Announce && m.Live && (m.Announced || view.AnnounceBy == "") {
			count++
		}
	}
	return max(count, 1)
}
