package plan

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/xdplb/xdplb/loader/table"
)

const (
	// MaxMembers includes this node.
	MaxMembers = 64
	// maxRecords leaves room beside a full cluster for members that are Gone, or have just rebooted.
	maxRecords = 96
)

// A roster has a record of every other member, ordered by ID. A machine that reboots gets a new
// record, and its echoes say which of the two is the real one, so no clock has to.
type roster struct {
	records    []*record
	byInstance map[table.Instance]*record
	edition    uint64 // rises with every change to the records or their reports
}

type record struct {
	report *Report

	// What its latest echo said.
	agentAnswers   bool
	latestRevision Revision

	agentSeen   time.Time
	behindSince time.Time // zero while the report is current
	lastSync    time.Time
	lastAlive   time.Time // when it was last not Gone
	lastSilent  time.Time // when it was last not Live, having answered before
	shared      bool      // it has one of this node's VIPs
	gone        bool      // on every segment that this node shares with it
}

func (r *roster) add(now time.Time, report Report) {
	r.records = append(r.records, &record{report: &report, agentSeen: now, lastAlive: now})
	r.sort()
}

func (r *roster) sort() {
	slices.SortFunc(r.records, func(a, b *record) int {
		return cmp.Or(a.report.ID.Compare(b.report.ID), cmp.Compare(a.report.Instance, b.report.Instance))
	})
	r.reindex()
}

func (r *roster) remove(unwanted func(*record) bool) {
	r.records = slices.DeleteFunc(r.records, unwanted)
	if len(r.records) != len(r.byInstance) {
		r.reindex()
	}
}

func (r *roster) reindex() {
	r.edition++
	r.byInstance = make(map[table.Instance]*record, len(r.records))
	for _, record := range r.records {
		r.byInstance[record.report.Instance] = record
	}
}

func (r *roster) receive(now time.Time, report Report) (news bool, err error) {
	known := r.byInstance[report.Instance]
	switch {
	case known == nil:
		if err := r.makeRoom(report.ID); err != nil {
			return false, err
		}
		r.add(now, withCauses(report))
	case known.report.Revision == 0 && report.Revision < known.latestRevision && report.ID != known.report.ID:
		return false, nil // A relayed report from before it got the address that the adopted table has.
	case report.Revision > known.report.Revision:
		renamed := report.ID != known.report.ID // Its address has changed, and it is as alive as before.
		known.report = new(withCauses(report))
		known.noteRevision(now)
		r.edition++
		if renamed {
			r.sort()
		}
	case report.Revision == known.report.Revision && known.report.looksReleased() && !report.looksReleased():
		known.report = new(withCauses(report))
		r.edition++
	default:
		return false, nil
	}
	return true, nil
}

func (r *roster) makeRoom(id table.MemberID) error {
	members := map[table.MemberID]bool{id: true}
	var longestGone *record
	for _, record := range r.records {
		switch {
		case !record.gone:
			members[record.report.ID] = true
		case longestGone == nil || record.lastAlive.Before(longestGone.lastAlive):
			longestGone = record
		}
	}
	if len(members) >= MaxMembers || len(r.records) >= maxRecords && longestGone == nil {
		return fmt.Errorf("member %s is ignored, because a cluster has at most %d: run further nodes with --role client", id, MaxMembers)
	}
	if len(r.records) >= maxRecords {
		r.remove(func(record *record) bool { return record == longestGone })
	}
	return nil
}

// tally notes which members are Gone, and drops those that have long been, or have been dismissed.
func (r *roster) tally(now time.Time, vips []*vip, dismissedHere []table.MemberID) {
	for _, record := range r.records {
		record.shared, record.gone = false, false
	}
	for _, vip := range vips {
		for _, peer := range vip.peers.all {
			record := peer.record
			record.shared, record.gone = true, peer.reach == reachGone && (record.gone || !record.shared)
			if peer.reach != reachGone {
				record.lastAlive = now
			}
			if peer.reach != reachLive && peer.answered {
				record.lastSilent = now
			}
		}
	}
	dismissed := slices.Clone(dismissedHere)
	for _, record := range r.records {
		dismissed = append(dismissed, record.report.Dismissed...)
	}
	// A member with no VIP in common is never probed. It is kept for as long as a Gone one, since
	// this node's config may be about to catch up with its own.
	r.remove(func(record *record) bool {
		patience := forgetAfter
		if record.gone && slices.Contains(dismissed, record.report.ID) {
			patience = stableFor // Its clients are told meanwhile.
		}
		return (record.gone || !record.shared) && now.Sub(record.lastAlive) >= patience
	})
}

// full reports whether the cluster may have reached its limit without some member, or without this node.
func (r *roster) full() bool {
	return len(r.records) >= MaxMembers-1 && len(r.audience()) >= MaxMembers-1
}

func (r *roster) relayable() (reports []Report) {
	for _, record := range r.records {
		if !record.gone && record.shared {
			reports = append(reports, *record.report)
		}
	}
	return reports
}

func (r *roster) audience() (members []table.MemberID) {
	for _, record := range r.records {
		if !record.gone {
			members = append(members, record.report.ID)
		}
	}
	return slices.Compact(members)
}

func (r *record) hear(now time.Time, echo Echo) {
	r.agentAnswers, r.latestRevision = echo.AgentPresent, echo.Revision
	if echo.AgentPresent && !r.report.Stopping {
		r.agentSeen = now
	}
	r.noteRevision(now)
}

func (r *record) noteRevision(now time.Time) {
	switch {
	case r.report.Revision >= r.latestRevision:
		r.behindSince = time.Time{}
	case r.behindSince.IsZero():
		r.behindSince = now
	}
}

// overdue reports whether a newer report should have arrived by now. An adopted one never will unasked.
func (r *record) overdue(now time.Time, probeInterval time.Duration) bool {
	if r.report.Revision == 0 {
		return r.behindFor(now, 0)
	}
	return r.behindFor(now, probeInterval)
}

func (r *record) maySync(now time.Time, interval time.Duration) bool {
	if now.Sub(r.lastSync) < interval {
		return false
	}
	r.lastSync = now
	return true
}

// hasAgent reports whether an agent is there that this node can follow.
func (r *record) hasAgent(now time.Time) bool {
	return r.agentAnswers && r.report.Revision > 0 && !r.report.Stopping && !r.behindFor(now, answerLimit)
}

// leftUnheard reports whether its agent is gone, and this node has missed two or more of its last reports.
// A single missed report is just its farewell, while an earlier one may have given up a VIP.
func (r *record) leftUnheard(now time.Time) bool {
	return !r.agentAnswers && r.behindFor(now, exchangeTime) && r.latestRevision > r.report.Revision+1
}

// behindFor reports whether its echoes have told of a newer report for so long.
func (r *record) behindFor(now time.Time, duration time.Duration) bool {
	return !r.behindSince.IsZero() && now.Sub(r.behindSince) >= duration
}
