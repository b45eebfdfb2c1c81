package plan

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/xdplb/xdplb/loader/table"
)

const (
	// MaxMembers includes this node.
	MaxMembers = 64
	// maxRecords leaves room beside a full cluster for members that are Gone, or have just rebooted.
	maxRecords = 96
	// forgetAfter is how long a Gone member is still probed and shown.
	forgetAfter = time.Hour

	// syncInterval is the least time between two syncs with one member.
	syncInterval = 300 * time.Millisecond
	// crowdedSyncInterval replaces it where a sync may fail for good, because a roster is full.
	crowdedSyncInterval = 5 * time.Second
	// trustOldReportFor is how long a member's last report stands once its echoes tell of a newer one.
	trustOldReportFor = 2 * time.Second
)

// A roster has a record of every other member, ordered by ID. A machine that reboots gets a new
// record, and its echoes say which of the two is the real one, so no clock has to.
type roster struct {
	records    []*record
	byInstance map[table.Instance]*record
	edition    uint64 // rises with every change to the records or their reports
}

type record struct {
	report Report

	// What its latest echo said.
	agentAnswers   bool
	latestRevision Revision

	agentSeen   time.Time
	behindSince time.Time // zero while the report is current
	lastSync    time.Time
	lastAlive   time.Time // when it was last not Gone
	shared      bool      // it has one of this node's VIPs
	gone        bool      // on every segment that this node shares with it
}

func (r *roster) add(now time.Time, report Report) {
	r.records = append(r.records, &record{report: report, agentSeen: now, lastAlive: now})
	r.sort()
}

func (r *roster) sort() {
	slices.SortFunc(r.records, func(a, b *record) int {
		return cmp.Or(a.report.ID.Compare(b.report.ID), cmp.Compare(a.report.Instance, b.report.Instance))
	})
	r.reindex()
}

func (r *roster) remove(unwanted func(*record) bool) {
	if r.records = slices.DeleteFunc(r.records, unwanted); len(r.records) != len(r.byInstance) {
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
		r.add(now, report)
	case report.Revision > known.report.Revision:
		renamed := report.ID != known.report.ID // Its address has changed, and it is as alive as before.
		known.report = report
		known.noteRevision(now)
		r.edition++
		if renamed {
			r.sort()
		}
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

// adopt takes over the members of an earlier agent's table. Those whose own agent is down will
// never report, and they still own connections. The reports made up for them have revision zero, so
// any real one replaces them.
func (r *roster) adopt(now time.Time, adopted table.Table) {
	for _, member := range adopted.Members {
		if report := adoptedReport(adopted, member); member.ID != adopted.Self && member.Instance != 0 && len(report.VIPs) > 0 {
			r.add(now, report)
		}
	}
}

func adoptedReport(adopted table.Table, member table.Member) Report {
	report := Report{ID: member.ID, Instance: member.Instance}
	for _, vip := range adopted.VIPs {
		if i := slices.IndexFunc(vip.Stations, func(s table.Station) bool { return s.Member == member.ID }); i >= 0 {
			report.VIPs = append(report.VIPs, adoptedVIPReport(vip, vip.Stations[i]))
		}
	}
	return report
}

func adoptedVIPReport(vip table.VIP, station table.Station) VIPReport {
	report := VIPReport{VIP: vip.Address, Address: station.Address, MAC: station.MAC, Active: true}
	for _, service := range vip.Services {
		if !slices.ContainsFunc(service.Backends, func(b table.Backend) bool { return b.Member == station.Member }) {
			continue
		}
		adopted := ServiceReport{Name: service.Name, Port: service.Port, Status: StatusOwning}
		if i := slices.IndexFunc(service.Peers, func(p netip.AddrPort) bool { return p.Addr() == station.Address }); i >= 0 {
			adopted.Status, adopted.Target = StatusListening, service.Peers[i]
		}
		report.Services = append(report.Services, adopted)
	}
	return report
}

// tally notes which members are Gone, and drops those that have long been.
func (r *roster) tally(now time.Time, vips []*vipState) {
	for _, record := range r.records {
		record.shared, record.gone = false, false
	}
	for _, vip := range vips {
		for _, peer := range vip.peers {
			record := peer.record
			record.shared, record.gone = true, peer.reach == reachGone && (record.gone || !record.shared)
			if peer.reach != reachGone {
				record.lastAlive = now
			}
		}
	}
	// A member with no VIP in common is never probed. It is kept for as long as a Gone one, since
	// this node's config may be about to catch up with its own.
	r.remove(func(record *record) bool {
		return (record.gone || !record.shared) && now.Sub(record.lastAlive) >= forgetAfter
	})
}

// full reports whether the cluster may have reached its limit without some member, or without this node.
func (r *roster) full() bool {
	return len(r.records) >= MaxMembers-1 && len(r.audience()) >= MaxMembers-1
}

func (r *roster) relayable() (reports []Report) {
	for _, record := range r.records {
		if !record.gone && record.shared {
			reports = append(reports, record.report)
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
	return !r.behindSince.IsZero() && (r.report.Revision == 0 || now.Sub(r.behindSince) >= probeInterval)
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
	return r.agentAnswers && r.report.Revision > 0 && !r.report.Stopping && !r.outdated(now)
}

// leftUnheard reports whether its agent is gone, and this node has missed two or more of its last reports.
// A single missed report is just its farewell, while an earlier one may have given up a VIP.
func (r *record) leftUnheard(now time.Time) bool {
	return !r.agentAnswers && r.outdated(now) && r.latestRevision > r.report.Revision+1
}

func (r *record) outdated(now time.Time) bool {
	return !r.behindSince.IsZero() && now.Sub(r.behindSince) >= trustOldReportFor
}
