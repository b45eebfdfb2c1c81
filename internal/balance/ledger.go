package balance

import (
	"maps"
	"slices"
	"time"

	"github.com/xdplb/xdplb/loader/table"
)

// A Ledger keeps each member's latest notice, this node's own among them. It is not safe for concurrent use.
type Ledger struct {
	self    table.Instance
	entries map[table.Instance]entry
	// closedAt is when this node last closed connections, or else when its agent started.
	closedAt Stamp
}

type entry struct {
	Notice
	heardAt Stamp // by this node's clock
}

// NewLedger returns the ledger of an agent that starts now.
func NewLedger(self table.Instance, now Stamp) *Ledger {
	return &Ledger{self: self, entries: map[table.Instance]entry{}, closedAt: now}
}

// Note takes a notice in, unless a later one of the same member has overtaken it.
func (l *Ledger) Note(notice Notice, now Stamp) {
	if last, known := l.entries[notice.Instance]; !known || notice.Stamp > last.Stamp {
		l.entries[notice.Instance] = entry{notice, now}
	}
}

// Retain forgets all but the given members.
func (l *Ledger) Retain(isMember func(table.Instance) bool) {
	maps.DeleteFunc(l.entries, func(instance table.Instance, _ entry) bool { return !isMember(instance) })
}

// Notices returns those that are current, in the order of their members. Orders that have run out are left off.
func (l *Ledger) Notices(now Stamp) (notices []Notice) {
	for _, e := range l.entries {
		age := time.Duration(now - e.heardAt)
		if age > OrderLifetime {
			e.Orders = nil
		}
		if age <= noticeLifetime {
			notices = append(notices, e.Notice)
		}
	}
	slices.SortFunc(notices, func(a, b Notice) int { return a.Member.Compare(b.Member) })
	return notices
}

// Due returns what this node is to close, and counts it as done. It carries out a closing only if that rests on a
// recent notice which already showed all that it had closed before. So no order that is repeated, late or replayed
// closes anything twice.
func (l *Ledger) Due(now Stamp) (due []Closing) {
	for _, notice := range l.Notices(now) {
		for _, closing := range notice.closings() {
			recent := closing.Basis <= now && time.Duration(now-closing.Basis) <= OrderLifetime
			if closing.By == l.self && closing.Basis > l.closedAt && recent && closing.Count > 0 {
				due = append(due, closing)
			}
		}
	}
	if len(due) > 0 {
		l.closedAt = now
	}
	return due
}

// Avoided returns the backends that some order wants passed over.
func Avoided(notices []Notice) (targets []Target) {
	for _, notice := range notices {
		for _, order := range notice.Orders {
			targets = append(targets, order.Avoid...)
		}
	}
	return targets
}
