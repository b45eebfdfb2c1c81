package balance

import (
	"errors"
	"fmt"
	"slices"
	"time"
)

const (
	// countDelay is how long it may take for every member's count to show the last connection from before the drain.
	countDelay = Heartbeat + GrantInterval
	// stragglerLimit is how long connections may keep coming to a drained node once its time is up.
	stragglerLimit = 10 * time.Second
)

// An Emptying closes the connections of a drained node's backends evenly over a time, wherever they are translated.
// Those that it translates for others end once the VIP has moved, which it does at the end: until then they would come back to it.
type Emptying struct {
	began    time.Time
	duration time.Duration
	quotas   []*quota
}

// NewEmptying returns one that starts now.
func NewEmptying(now time.Time, duration time.Duration) *Emptying {
	return &Emptying{began: now, duration: duration}
}

// Step returns the order to give now, and how many connections are left. It is to be called at the Pace until it is done.
func (e *Emptying) Step(now time.Time, s Snapshot, command uint32) (order Order, left int, done bool, err error) {
	if err := s.obstacleToEmptying(); err != nil {
		return Order{}, 0, false, err
	}
	elapsed := now.Sub(e.began)
	order = Order{Command: command, Release: elapsed >= e.duration}
	cause := errors.New("new ones keep coming: see with `xdplb status` that every member knows of the drain")
	for _, notice := range s.Notices {
		for _, count := range notice.Counts {
			if count.Open == 0 || notice.Member != s.Self && count.Backend != s.Self {
				continue
			}
			left += count.Open
			q := e.quotaFor(notice, count)
			if _, err := q.follow(s); err != nil {
				return Order{}, left, false, err
			}
			if count.Backend != s.Self && s.load(count.Service).Drawn {
				cause = fmt.Errorf("they are other backends', and %s still comes to this node: let another member take it", count.Service.VIP)
			} else if due := e.due(q, count, s, elapsed); due > 0 {
				closing := q.closing(notice, due)
				closing.WithOwn = true
				order.Close = append(order.Close, closing)
			}
		}
	}
	if left > 0 && elapsed > e.duration+stragglerLimit {
		return Order{}, left, false, fmt.Errorf("%d connections are left, as %w", left, cause)
	}
	return order, left, left == 0 && elapsed >= countDelay, nil
}

func (e *Emptying) due(q *quota, count Count, s Snapshot, elapsed time.Duration) int {
	switch {
	case slices.Contains(s.load(count.Service).members(), s.Self):
		return 0 // The snapshot is from before the drain, which the others may not know of yet.
	case elapsed >= e.duration:
		return count.Open
	default:
		return q.behind(elapsed, e.duration)
	}
}

func (s Snapshot) obstacleToEmptying() error {
	for _, notice := range s.Notices {
		if notice.Member == s.Self && notice.Failure != "" {
			return notice.failure()
		}
		// The same clients would come straight back, and be cut off again.
		for _, load := range s.Loads {
			if !load.ReadyElsewhere && notice.count(Target{load.Service, s.Self}).Open > 0 {
				return fmt.Errorf("no other backend of %s is Ready: wait for one, and see `xdplb status`", load.Service)
			}
		}
	}
	return nil
}

func (e *Emptying) quotaFor(notice Notice, count Count) *quota {
	i := slices.IndexFunc(e.quotas, func(q *quota) bool { return q.by == notice.Instance && q.Target == count.Target })
	if i < 0 {
		i, e.quotas = len(e.quotas), append(e.quotas, newQuota(notice, count, count.Open))
	}
	return e.quotas[i]
}
