package balance

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/xdplb/xdplb/loader/table"
)

const (
	// tolerance is how far off its share a backend may be without any connection being closed for it.
	tolerance = 0.05
	// agreementLimit is how long the members may take to avoid the full backends. Nothing is closed meanwhile.
	agreementLimit = 10 * time.Second
	// returnLimit is how long the last clients have to come back. Those of Kubernetes take a second or two.
	returnLimit = 10 * time.Second
)

// A Rebalancing evens out one service. It closes what each backend had beyond its share at the start, and never
// more, while new connections avoid the backends that have theirs.
type Rebalancing struct {
	start    Load
	goals    map[table.MemberID]int
	quotas   []*quota
	duration time.Duration

	// agreed is when all members were last seen to avoid the full backends, or else when it first asked them to.
	agreed time.Time
	// These are when it began and ceased to close. Each is zero until then.
	began, ended time.Time
}

// PlanRebalancing says what it takes to even out a service, at so many connections a second, or why that can't be done.
func PlanRebalancing(s Snapshot, service table.ServiceID, rate float64) (*Rebalancing, Load, error) {
	load, err := s.movable(service)
	if err != nil {
		return nil, load, err
	}
	r := &Rebalancing{start: load, goals: goalsOf(load)}
	if load.Within(tolerance) {
		return r, load, nil
	}
	for _, backend := range load.Backends {
		surplus := backend.Open - r.goals[backend.Member]
		for _, notice := range s.Notices {
			count := notice.count(Target{load.Service, backend.Member})
			if movable := min(surplus, count.Open-count.Own); movable > 0 {
				r.quotas, surplus = append(r.quotas, newQuota(notice, count, movable)), surplus-movable
			}
		}
	}
	r.duration = time.Duration(float64(r.Total()) / rate * float64(time.Second))
	return r, load, nil
}

// movable returns a service's load, if its connections may be moved now.
func (s Snapshot) movable(service table.ServiceID) (Load, error) {
	load := s.load(service)
	return load, load.obstacle()
}

func (l Load) obstacle() error {
	switch {
	case !l.Service.IsValid():
		return errors.New("this node no longer forwards for the service")
	case l.Service.IsUDP():
		return errors.New("UDP flows are spread by the hash alone: name a TCP service")
	case len(l.Unhealthy) > 0:
		return fmt.Errorf("backend %s is not healthy: mend or drain it first, and see `xdplb status`", l.Unhealthy[0])
	case len(l.Uncounted) > 0:
		return fmt.Errorf("member %s tells no counts of its connections: try again if an agent has just started, or else start or upgrade its agent", l.Uncounted[0])
	case l.ByRouter:
		return errors.New("with `preferLocal` the router places new connections: remove that, or set the weights there")
	default:
		return nil
	}
}

// goalsOf rounds the shares so that they add up, and up where that spares a connection.
func goalsOf(load Load) map[table.MemberID]int {
	goals, spare := map[table.MemberID]int{}, load.Open()
	for _, b := range load.Backends {
		goals[b.Member] = int(math.Floor(b.Share))
		spare -= goals[b.Member]
	}
	fullestFirst := slices.SortedStableFunc(slices.Values(load.Backends), func(a, b Backend) int { return cmp.Compare(b.excess(), a.excess()) })
	for _, b := range fullestFirst[:min(spare, len(fullestFirst))] {
		goals[b.Member]++
	}
	return goals
}

// ToClose returns how many of a backend's connections it means to close.
func (r *Rebalancing) ToClose(backend table.MemberID) (count int) {
	for _, q := range r.quotas {
		if q.Backend == backend {
			count += q.total
		}
	}
	return count
}

// Total is ToClose over all backends.
func (r *Rebalancing) Total() (count int) {
	for _, q := range r.quotas {
		count += q.total
	}
	return count
}

// Closed counts those that have been closed so far.
func (r *Rebalancing) Closed() (count int) {
	for _, q := range r.quotas {
		count += q.closed
	}
	return count
}

// Duration is how long the closing takes.
func (r *Rebalancing) Duration() time.Duration { return r.duration }

// Step returns the order to give now, and the load as it stands. It is to be called at the Pace until it is done or fails.
func (r *Rebalancing) Step(now time.Time, s Snapshot, command uint32) (order Order, load Load, done bool, err error) {
	if load, err = r.check(s, command); err != nil {
		return Order{}, load, false, err
	}
	r.agreed = cmp.Or(r.agreed, now)
	order = Order{Command: command, Avoid: r.avoided(load)}

	if lagging, found := r.notAvoiding(s); found && r.ended.IsZero() {
		if now.Sub(r.agreed) < agreementLimit {
			return order, load, false, nil
		}
		return Order{}, load, false, fmt.Errorf("member %s does not follow this node's orders: let port 7460 pass between them, for TCP and UDP", lagging)
	}
	r.agreed, r.began = now, cmp.Or(r.began, now)

	unfinished := false
	for _, q := range r.quotas {
		notice, err := q.follow(s)
		if err != nil {
			return Order{}, load, false, err
		}
		// Connections also end by themselves.
		count := notice.count(q.Target)
		surplus := min(load.backend(q.Backend).Open-r.goals[q.Backend], count.Open-count.Own)
		unfinished = unfinished || q.closed < q.total && surplus > 0
		if due := min(q.behind(now.Sub(r.began), r.duration), surplus); due > 0 {
			order.Close = append(order.Close, q.closing(notice, due))
		}
	}
	if unfinished && now.Sub(r.began) < r.duration+agreementLimit {
		return order, load, false, nil
	}
	r.ended, order.Close = cmp.Or(r.ended, now), nil
	return order, load, r.allAreBack(load) || now.Sub(r.ended) >= returnLimit, nil
}

func (r *Rebalancing) check(s Snapshot, command uint32) (Load, error) {
	load, err := s.movable(r.start.Service)
	if err != nil {
		return load, err
	}
	if !slices.Equal(load.members(), r.start.members()) {
		return load, errors.New("the Ready backends have changed: run it again once `xdplb status` is as it should be")
	}
	for _, notice := range s.Notices {
		if slices.ContainsFunc(notice.Orders, func(o Order) bool { return o.Command != command && len(o.Avoid) > 0 }) {
			return load, fmt.Errorf("another `xdplb rebalance` is running on %s: let that one finish", notice.Member)
		}
	}
	return load, nil
}

func (l Load) backend(member table.MemberID) Backend {
	return l.Backends[slices.Index(l.members(), member)]
}

// avoided returns the backends that lose connections, and those that have reached their goals while another has not.
func (r *Rebalancing) avoided(load Load) (targets []Target) {
	wantsMore := func(b Backend) bool { return r.ToClose(b.Member) == 0 && b.Open < r.goals[b.Member] }
	for _, b := range load.Backends {
		if r.ToClose(b.Member) > 0 || !wantsMore(b) && slices.ContainsFunc(load.Backends, wantsMore) {
			targets = append(targets, Target{load.Service, b.Member})
		}
	}
	return targets
}

// notAvoiding finds a member that might send a client back to where its connection was closed.
func (r *Rebalancing) notAvoiding(s Snapshot) (table.MemberID, bool) {
	for _, notice := range s.Notices {
		if slices.ContainsFunc(r.quotas, func(q *quota) bool { return !slices.Contains(notice.Avoiding, q.Target) }) {
			return notice.Member, true
		}
	}
	return table.MemberID{}, false
}

// allAreBack reports whether the counts show both the closings and as many new connections elsewhere.
func (r *Rebalancing) allAreBack(load Load) bool {
	gained, lost := 0, 0
	for _, b := range load.Backends {
		if change := b.Open - r.start.backend(b.Member).Open; r.ToClose(b.Member) == 0 {
			gained += change
		} else {
			lost -= change
		}
	}
	return min(gained, lost) >= r.Closed()
}
