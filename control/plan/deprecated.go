package plan

import (
	"net/netip"
	"slices"

	"github.com/xdplb/xdplb/loader/table"
)

// ReasonUnchecked is the Reason that goes with CauseUnchecked. Compare the Cause instead.
const ReasonUnchecked = "not checked yet"

// withCauses restores the one cause that decides anything to a report that release 309003c wrote or relayed.
func withCauses(report Report) Report {
	report.VIPs = slices.Clone(report.VIPs)
	for i := range report.VIPs {
		services := slices.Clone(report.VIPs[i].Services)
		for j, service := range services {
			if service.Cause == "" && service.Reason == causeWords[CauseUnlisted] {
				services[j].Cause = CauseUnlisted
			}
		}
		report.VIPs[i].Services = services
	}
	return report
}

// withListings turns Observations.Listed into the fields that replace it.
func (p *Planner) withListings(seen Observations) Observations {
	if seen.Listed == nil {
		return seen
	}
	seen.Listings, seen.Verdicts = map[table.ServiceID]Listing{}, map[Check]Verdict{}
	for _, vip := range p.config.VIPs {
		for _, service := range vip.Services {
			key, listing := service.PortID().On(vip.Address), Listing{Complete: true}
			for _, backend := range seen.Listed[key.AddrPort()] {
				listing.Addresses = append(listing.Addresses, backend.Member.Addr)
				outcome := outcomeOf(backend)
				seen.Verdicts[checkOf(service, backend.Member.Addr)] = Verdict{Outcome: outcome, Reason: backend.Reason, Unanswered: outcome == Silent}
			}
			seen.Listings[key] = listing
		}
	}
	return seen
}

func outcomeOf(backend BackendView) Outcome {
	switch {
	case backend.Reason == ReasonUnchecked:
		return Unchecked
	case backend.State == table.StateReady:
		return Passed
	case backend.Listening:
		return Failed
	case backend.State == table.StateDraining:
		return Refused
	default:
		return Silent
	}
}

// announcements returns Plan.Announce: the VIPs whose advertisement by ARP differs from the last plan's.
func announcements(last, next []Advertisement) (vips []netip.Addr) {
	for _, advertisement := range next {
		if advertisement.By.NeedsSubnet() && !slices.Contains(last, advertisement) {
			vips = append(vips, advertisement.VIP)
		}
	}
	return vips
}
