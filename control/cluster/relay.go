package cluster

import (
	"slices"
	"sync"

	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/loader/table"
)

// relayFanout is how many members a report is passed on to. Two neighbours in the ring may then be
// down, or unable to relay, and the report still gets past them.
const relayFanout = 3

// A relay passes reports on along a ring of all members, in the order of their addresses. Each member
// sends each new revision to its next relayFanout successors. So a report that reaches one member
// reaches all, and none gets more than relayFanout copies beside the author's.
type relay struct {
	outbox *outbox

	mutex sync.Mutex
	self  table.MemberID
	ring  ring
}

// A ring lists the other members, starting with this node's successor.
type ring []table.MemberID

func newRing(self table.MemberID, reports []plan.Report) ring {
	var members ring
	for _, report := range reports {
		if report.ID != self {
			members = append(members, report.ID)
		}
	}
	slices.SortFunc(members, table.MemberID.Compare)
	members = slices.Compact(members) // One that has rebooted may have two reports.
	successor, _ := slices.BinarySearchFunc(members, self, table.MemberID.Compare)
	return slices.Concat(members[successor:], members[:successor])
}

// recipients returns the members to which this node passes the reports of an author.
func (r ring) recipients(author table.MemberID) (members []table.MemberID) {
	for _, member := range r {
		if member != author && len(members) < relayFanout {
			members = append(members, member)
		}
	}
	return members
}

// setSelf takes effect with the next setMembers.
func (r *relay) setSelf(self table.MemberID) {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	r.self = self
}

func (r *relay) pass(report plan.Report) {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	r.outbox.forward(report, r.ring.recipients(report.ID))
}

// setMembers rebuilds the ring. A member that becomes a recipient gets the present reports, since they
// may have been passed on while it was unknown, or to members that have died since.
func (r *relay) setMembers(reports []plan.Report) {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	before := r.ring
	r.ring = newRing(r.self, reports)
	if slices.Equal(before, r.ring) {
		return
	}
	for _, report := range reports {
		adopted := report.Revision == 0 // This node pieced it together, and its author never sent it.
		if adopted || report.ID == r.self {
			continue
		}
		served := before.recipients(report.ID)
		added := slices.DeleteFunc(r.ring.recipients(report.ID), func(member table.MemberID) bool { return slices.Contains(served, member) })
		r.outbox.forward(report, added)
	}
}
