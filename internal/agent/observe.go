package agent

import (
	"net/netip"
	"slices"
	"time"

	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/loader/table"
)

// noWitnesses is not nil, which the planner would take for a network that works.
var noWitnesses = map[table.Ifindex]time.Time{}

// An observer joins the Facts with what the dataplane has seen.
type observer struct {
	kernel Kernel
	prober Prober
	echoes map[plan.Endpoint]plan.Echo // of the last round
	// inspection is the latest State.Inspection.
	inspection uint64
}

func (o *observer) observe(facts Facts, round bool) (plan.Observations, error) {
	if round {
		if err := o.collect(facts); err != nil {
			return plan.Observations{}, err
		}
	}
	rivals, err := o.kernel.Rivals()
	seen := plan.Observations{
		Segments:      o.segments(facts),
		Backends:      facts.Backends.Backends,
		UDPBackends:   facts.Backends.UDPBackends,
		UDPFlows:      facts.Backends.Census.UDPFlows,
		SelfTests:     facts.SelfTests,
		Sockets:       facts.Backends.Census.Sockets,
		Flows:         facts.Backends.Census.Flows,
		Uncounted:     facts.Backends.Problem != nil,
		Open:          facts.Backends.Census.Open,
		Listings:      facts.Listings,
		Verdicts:      facts.Verdicts,
		Signs:         facts.Signs,
		Witnessed:     facts.Witnessed,
		Hops:          facts.Hops,
		NATPorts:      facts.NATPorts,
		Occupants:     o.occupants(facts),
		IdleAnswerers: facts.IdleAnswerers,
		Rivals:        make(map[netip.Addr]plan.Rival, len(rivals)),
		Announced:     facts.Announced,
		Passing:       facts.Passing,
		Round:         round,
		Echoes:        o.echoes,
		Drained:       facts.Drained,
		Releasing:     facts.Releasing && facts.Drained,
		Stopping:      facts.Stopping,
		Dismissed:     facts.Dismissed,
	}
	if seen.Witnessed == nil {
		seen.Witnessed = noWitnesses
	}
	for vip, rival := range rivals {
		seen.Rivals[vip] = plan.Rival(rival)
	}
	return seen, err
}

// collect takes a round's replies. When an interface falls silent, this node's own dataplane may have been
// detached from it, so the attachments count as unconfirmed until they have been inspected.
func (o *observer) collect(facts Facts) error {
	echoes, err := o.prober.Collect()
	for index := range facts.Attached {
		if heardOn(index, o.echoes) && !heardOn(index, echoes) {
			o.inspection++
		}
	}
	o.echoes = echoes
	return err
}

func heardOn(index table.Ifindex, echoes map[plan.Endpoint]plan.Echo) bool {
	for endpoint := range echoes {
		if endpoint.Link == index && !endpoint.Roundabout {
			return true
		}
	}
	return false
}

// segments adds to each what the reconcilers have acknowledged.
func (o *observer) segments(facts Facts) map[netip.Addr]plan.Segment {
	segments := make(map[netip.Addr]plan.Segment, len(facts.Segments))
	for vip, segment := range facts.Segments {
		mode, attached := facts.Attached[segment.Link.Index]
		segment.Attach, segment.Egress = string(mode), slices.Contains(facts.Egress, segment.Link.Index)
		// Without its dataplane a node hears no echo, just as without its cable.
		segment.Carrier = segment.Carrier && attached
		segment.Unconfirmed = facts.Routed[vip] != segment.Link.Index || facts.Inspected < o.inspection
		segment.Reattachments = facts.Reattachments
		segments[vip] = segment
	}
	return segments
}

// probe sends the plan's echoes, and one to each machine that answers for a passive VIP, to learn whether
// it is a dataplane without an agent.
func (o *observer) probe(facts Facts, planned []plan.Endpoint) {
	var links []table.Link
	var surveyed []plan.Endpoint
	for _, vip := range facts.Settings.Config.VIPs {
		segment, located := facts.Segments[vip.Address]
		if !located {
			continue
		}
		links = append(links, segment.Link)
		for _, mac := range facts.Answerers[vip.Address] {
			surveyed = append(surveyed, plan.Endpoint{Link: segment.Link.Index, Address: vip.Address, MAC: mac})
		}
	}
	o.prober.Send(links, slices.Concat(surveyed, planned))
}

func (o *observer) occupants(facts Facts) map[netip.Addr][]plan.Occupant {
	byVIP := make(map[netip.Addr][]plan.Occupant, len(facts.Answerers))
	for vip, macs := range facts.Answerers {
		byVIP[vip] = make([]plan.Occupant, len(macs))
		for i, mac := range macs {
			echo, answered := o.echoes[plan.Endpoint{Link: facts.Segments[vip].Link.Index, Address: vip, MAC: mac}]
			byVIP[vip][i] = plan.Occupant{MAC: mac, Orphaned: answered && !echo.AgentPresent}
		}
	}
	return byVIP
}
