package plan

import (
	"net/netip"
	"slices"
	"time"

	"github.com/xdplb/xdplb/loader/table"
)

// patienceAfterNews covers the time in which one sign of life may be followed by others. A node that
// comes out of a partition hears its peers one by one, and must not reset the rest's connections.
const patienceAfterNews = 500 * time.Millisecond

// discoveryTime is how long a node looks for other members before it believes that it knows them all.
const discoveryTime = 600 * time.Millisecond

// A vigil compares each step's view of a VIP's members with the last.
type vigil struct {
	// searched is how long this node has run with carrier since it started, or last was absent.
	searched     time.Duration
	wasSearching bool
	lastLink     table.Link
	patientUntil time.Time
	// rollCall counts down the rounds in which a Gone member may yet answer, after an announcement.
	rollCall int
	// patient says that packets that nobody takes should be dropped rather than reset.
	patient bool
}

// A sighting is what matters of a member to the holder's neighbours.
type sighting struct {
	reach  reach
	active bool
	claims bool
	// abandoned says that its dataplane may be answering for the VIP without an agent.
	abandoned bool
	id        table.MemberID
}

// news is what a step found changed.
type news struct {
	deaths []Death
	// upheaval says that neighbours may have lost track of the holder.
	upheaval bool
	// challenged says that another machine has announced the VIP.
	challenged bool
	// reunion says that this node may have been taken for Gone: it was absent, or apart from a member.
	reunion bool
}

func (v *vipState) review(now time.Time, goneAfter time.Duration, seen Observations) (found news) {
	rival, announced := seen.Rivals[v.config.Address]
	found.challenged = announced && (!seen.Stopping || v.tied())
	found.upheaval = v.segment.Link != v.lastLink
	found.reunion, v.wasSearching = v.wasSearching && !v.searching(), v.searching()
	if announced && !v.isReminder(rival) {
		v.bePatient(now)
	}

	if seen.Round && v.rollCall > 0 {
		v.rollCall--
	}

	// A member may own connections that this node can't deliver, or know of one that does.
	// One that has met nobody may have booted while cut off, and gives the others as long as it would a known member.
	unsure := v.searching() || v.rollCall > 0 || len(v.peers) == 0 && v.searched < goneAfter
	for _, peer := range v.peers {
		claims := peer.vip.Claim.Held
		before, current := peer.sighted, sighting{peer.reach, peer.vip.Active, claims, (claims || peer.behind) && !peer.agent, peer.id()}
		peer.sighted = current
		// Neighbours were told when it fell silent. Telling them again would start a roll call, and hold up the resets.
		foreseen := before.reach == reachSuspect && current.reach == reachGone && !peer.superseded && v.mayBeCutOff()
		found.upheaval = found.upheaval || current != before && !foreseen && !seen.Stopping

		found.deaths = append(found.deaths, v.deathOfAddress(peer, before.id)...)
		switch {
		case current.reach == reachGone && before.reach != reachGone:
			found.deaths = append(found.deaths, v.death(peer))
		case current.reach == reachLive && (before.reach != reachLive || current.active != before.active):
			v.bePatient(now)
			found.reunion = found.reunion || before.reach == reachGone
		}
		unsure = unsure || peer.reach == reachSuspect || peer.agent && (peer.behind || peer.hearsUnknown) ||
			peer.reach == reachLive && peer.vip.Tied && !v.claim.Held
	}
	patient := unsure || now.Before(v.patientUntil)
	v.changed = v.changed || patient != v.patient
	v.patient, v.lastLink = patient, v.segment.Link
	return found
}

// mayBeCutOff reports whether this node is as likely to be the absent one as those that it does not hear.
func (v *vipState) mayBeCutOff() bool {
	heard, silent := v.headcount()
	return heard <= silent
}

// noteAnnouncement is called just before this node announces the VIP. That frame may be the first to cross
// a healed partition, and draw the clients of members that this node still takes for Gone. The roll call
// gives those members time to answer before anything is reset.
func (v *vipState) noteAnnouncement() {
	v.lastAnnouncer = v.segment.Link.MAC
	if v.mayBeCutOff() {
		v.changed = v.changed || !v.patient
		v.patient, v.rollCall = true, missesToSuspect+1
	}
}

// isReminder reports whether an announcement only repeats what this node knows.
func (v *vipState) isReminder(rival Rival) bool {
	return !v.claim.Held && slices.ContainsFunc(v.peers, func(p *peer) bool { return p.agent && p.vip.Claim.Held && p.vip.MAC == rival.MAC })
}

func (v *vigil) searching() bool { return v.searched < discoveryTime }

func (v *vigil) bePatient(now time.Time) { v.patientUntil = now.Add(patienceAfterNews) }

func (v *vipState) death(dead *peer) Death {
	death := Death{VIP: v.config.Address, Instance: dead.record.report.Instance}
	// Behind a new instance there may be the same kernel, or new connections already.
	if slices.ContainsFunc(v.peers, func(p *peer) bool { return p.id() == dead.id() && p.reach == reachLive }) {
		return death
	}
	for _, service := range dead.vip.Services {
		if service.Target != (netip.AddrPort{}) {
			death.Targets = append(death.Targets, service.Target)
		}
	}
	return death
}

// deathOfAddress returns a Death with the targets at a member's earlier ID, if it has just lost that address.
// It names no instance, since the member's connections through the VIP go on.
func (v *vipState) deathOfAddress(member *peer, earlier table.MemberID) []Death {
	if !earlier.IsValid() || earlier == member.id() {
		return nil
	}
	reused := earlier.Addr == v.segment.Address || slices.ContainsFunc(v.peers, func(p *peer) bool { return p.isAt(earlier.Addr) })
	if reused {
		return nil
	}
	death := Death{VIP: v.config.Address}
	for _, service := range member.vip.Services {
		if service.Target.IsValid() {
			death.Targets = append(death.Targets, netip.AddrPortFrom(earlier.Addr, service.Target.Port()))
		}
	}
	return []Death{death}
}
