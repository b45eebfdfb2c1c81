package main

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/xdplb/xdplb/control/admin"
	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/loader/table"
)

// lastingSkew is longer than a burst of short connections.
const lastingSkew = 10 * time.Second

var (
	stateColours = map[table.State]colour{table.StateReady: green, table.StateDraining: yellow, table.StateSuspect: red, table.StateGone: red}
	detourWords  = map[plan.Path]string{plan.PathTunnel: "by tunnel", plan.PathBothWays: "by tunnel both ways", plan.PathNAT: "by NAT"}
)

func (s *statusSheet) addVIP(vip admin.VIP) {
	place, forwarding := vip.Address.String(), ""
	if vip.Interface != "" {
		place += " on " + vip.Interface
	}
	if s.status.Agent && s.status.Self.IsValid() && (s.whole || vip.Forwarding != config.ForwardingAuto) {
		forwarding = "forwarding " + string(vip.Forwarding)
	}
	s.gap()
	s.add("VIP %s", joinGiven(", ", place, forwarding, s.describeHolding(vip)))

	if s.reasons && vip.Attachment.Mode != "" {
		s.add("  Attached in %s mode: %s", vip.Attachment.Mode, vip.Attachment.Reason)
	}
	if s.reasons && vip.Notify != nil {
		s.add("  The notify hook was last told: %s", cmp.Or(vip.Notify.State, "nothing yet"))
	}
	for _, service := range vip.Services {
		s.addService(vip, service)
	}
}

func (s *statusSheet) describeHolding(vip admin.VIP) string {
	switch {
	case vip.Passive != "":
		return "passive: " + vip.Passive
	case !s.status.Self.IsValid():
		return ""
	case !s.status.Agent && vip.Holder.IsValid():
		return "held by this node until another claims it"
	case !s.status.Agent:
		return "not held by this node"
	case vip.AnnounceBy.IsRouted():
		return fmt.Sprintf("announced by %s from %s", vip.AnnounceBy, s.describeAnnouncers(vip.Members))
	case !vip.Announce:
		return "routed to every member"
	case vip.Holder.IsValid():
		// An agent does not know how long the first holder that it met had been one.
		return fmt.Sprintf("held by %s for %s%s", vip.Holder, s.age(vip.HolderSince), mapChoice(vip.Failovers == 0, " or more", ""))
	default:
		return "held by nobody"
	}
}

func (s *statusSheet) describeAnnouncers(members []plan.MemberView) string {
	var names []string
	for _, m := range members {
		if m.Live && m.Announced {
			names = append(names, m.ID.String())
		}
	}
	if !s.lists {
		return fmt.Sprintf("%d of %d members", len(names), len(members))
	}
	return cmp.Or(strings.Join(names, ", "), "no member")
}

func (s *statusSheet) addService(vip admin.VIP, service plan.ServiceView) {
	id := service.PortID().On(vip.Address)
	foreign, open := mapChoice(service.Configured, "", "not in this node's config"), ""
	if s.status.Agent && s.status.Self.IsValid() {
		open = fmt.Sprintf("%s on this node: %d", mapChoice(id.IsUDP(), "flows", "connections"), vip.Open(service))
	}

	if s.lists {
		s.add("  %s at %s", service.Name, joinGiven(", ", id.String(), foreign, open))
		s.addEachBackend(service.Backends)
	} else {
		ready := fmt.Sprintf("%d of %d Ready", count(service.Backends, isReady), len(service.Backends))
		s.add("  %s on %s: %s", service.Name, id.Port, joinGiven(", ", ready, foreign, open))
		s.addUnreadyBackends(service.Backends)
	}
	if s.reasons {
		for _, group := range groupBackends(service.Backends, describeDetour) {
			s.add("    %s (%s)", describeDetour(group[0]), listMembers(group))
		}
	}

	for _, masters := range s.status.Masters {
		if s.members && masters.Service == id {
			s.add("    %s", masters.Summary())
		}
	}
	for _, load := range s.status.Loads {
		if load.Service == id && !load.SkewedSince.IsZero() && s.age(load.SkewedSince) >= lastingSkew {
			s.addMarked(yellow, "Uneven:", "    Uneven: %s, for %s now: `xdplb rebalance` evens that out", describeOpen(load), s.age(load.SkewedSince))
		}
	}
}

func isReady(b plan.BackendView) bool { return b.State == table.StateReady }

func (s *statusSheet) addEachBackend(backends []plan.BackendView) {
	var rows []string
	for _, b := range backends {
		rows = append(rows, fmt.Sprintf("%s\t%s\t", b.Member, cmp.Or(detourWords[b.Path], string(b.Path))))
	}
	rows = aligned(rows)
	for i, b := range backends {
		s.addMarked(stateColours[b.State], stateOf(b).name, "    %s%s%s", rows[i], stateOf(b), s.describeSince(b))
	}
}

// addUnreadyBackends gives one line to all that have the same cause.
func (s *statusSheet) addUnreadyBackends(backends []plan.BackendView) {
	cause := func(b plan.BackendView) string { return mapChoice(isReady(b), "", stateOf(b).String()) }
	for _, group := range groupBackends(backends, cause) {
		first := group[0]
		s.addMarked(stateColours[first.State], stateOf(first).name, "    %s: %s%s", listMembers(group), stateOf(first), mapChoice(len(group) == 1, s.describeSince(first), ""))
	}
}

func (s *statusSheet) describeSince(b plan.BackendView) string {
	if isReady(b) || b.Since.IsZero() {
		return ""
	}
	return fmt.Sprintf(" for %s", s.age(b.Since))
}

// A plainState is a backend's state as people are told it.
type plainState struct{ name, detail string }

func (p plainState) String() string {
	if p.detail == "" {
		return p.name
	}
	return p.name + " (" + p.detail + ")"
}

// stateOf gives the cause in place of Draining, which says only that a backend is live and not Ready.
func stateOf(b plan.BackendView) plainState {
	switch {
	case b.State != table.StateDraining:
		return plainState{string(b.State), b.Reason}
	case b.Cause == plan.CauseCheckFailed:
		return plainState{"failing its check", b.Reason}
	case b.Cause == plan.CauseAgentStopped:
		return plainState{"no agent", "crashed or stopped"}
	case b.Cause == plan.CauseUnproven:
		return plainState{"joining", b.Reason}
	case b.Cause == plan.CauseUnreachable:
		return plainState{"unreachable", b.Reason}
	default:
		return plainState{name: cmp.Or(b.Reason, "not Ready")} // A dataplane without an agent knows no reasons.
	}
}

// describeDetour is empty for direct return.
func describeDetour(b plan.BackendView) string {
	if words, isDetour := detourWords[b.Path]; isDetour {
		return joinGiven(": ", words, b.PathReason)
	}
	return ""
}

// groupBackends puts together those with the same description, and leaves out those with none.
func groupBackends(backends []plan.BackendView, describe func(plan.BackendView) string) (groups [][]plan.BackendView) {
	for _, b := range backends {
		i := slices.IndexFunc(groups, func(group []plan.BackendView) bool { return describe(group[0]) == describe(b) })
		if i >= 0 {
			groups[i] = append(groups[i], b)
		} else if describe(b) != "" {
			groups = append(groups, []plan.BackendView{b})
		}
	}
	return groups
}

func listMembers(backends []plan.BackendView) string {
	names := make([]string, len(backends))
	for i, b := range backends {
		names[i] = b.Member.String()
	}
	return strings.Join(names, ", ")
}
