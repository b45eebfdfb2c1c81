package balance

import (
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/xdplb/xdplb/loader/table"
)

// A Snapshot is all that a member knows of the connections, for the commands that give orders.
type Snapshot struct {
	Self    table.MemberID `json:"self"`
	Loads   []Load         `json:"loads"`
	Notices []Notice       `json:"notices"`
}

func (s Snapshot) noticeOf(member table.Instance) (Notice, bool) {
	i := slices.IndexFunc(s.Notices, func(n Notice) bool { return n.Instance == member })
	if i < 0 {
		return Notice{}, false
	}
	return s.Notices[i], true
}

// load returns the zero Load for a service that this node does not forward for.
func (s Snapshot) load(service table.ServiceID) Load {
	if i := slices.IndexFunc(s.Loads, func(l Load) bool { return l.Service == service }); i >= 0 {
		return s.Loads[i]
	}
	return Load{}
}

// Uncounted returns the live members that tell no counts, each once.
func (s Snapshot) Uncounted() (members []table.MemberID) {
	for _, load := range s.Loads {
		members = append(members, load.Uncounted...)
	}
	slices.SortFunc(members, table.MemberID.Compare)
	return slices.Compact(members)
}

// A quota is how many connections of one Count are to be closed.
type quota struct {
	Target
	by    table.Instance
	total int
	// closed counts those that have been, and lastSeen is the Count's Closed when that was last brought up to date.
	closed, lastSeen int
}

func newQuota(notice Notice, count Count, total int) *quota {
	return &quota{Target: count.Target, by: notice.Instance, total: total, lastSeen: count.Closed}
}

// follow returns the notice that has its count, and fails if the member does.
func (q *quota) follow(s Snapshot) (Notice, error) {
	notice, found := s.noticeOf(q.by)
	if !found {
		return notice, fmt.Errorf("the member with the connections of %s no longer tells its counts: see `xdplb status`", q.Backend)
	}
	if notice.Failure != "" {
		return notice, notice.failure()
	}
	seen := notice.count(q.Target).Closed
	q.closed += max(seen-q.lastSeen, 0) // A new agent counts from zero.
	q.lastSeen = seen
	return notice, nil
}

func (n Notice) failure() error {
	return fmt.Errorf("member %s can't close connections: %s", n.Member, n.Failure)
}

// behind returns how many more must be closed for the whole to be spread evenly over a duration.
func (q *quota) behind(elapsed, duration time.Duration) int {
	if elapsed >= duration {
		return q.total - q.closed
	}
	return int(math.Round(float64(q.total)*float64(elapsed)/float64(duration))) - q.closed
}

func (q *quota) closing(basis Notice, count int) Closing {
	return Closing{Target: q.Target, By: q.by, Basis: basis.Stamp, Count: count}
}
