package main

import (
	"cmp"
	"fmt"
	"io"
	"maps"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/xdplb/xdplb/control/admin"
	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/control/printable"
	"github.com/xdplb/xdplb/loader"
	"github.com/xdplb/xdplb/loader/table"
)

const (
	// shownEvents keeps the status on one screen; -o json has more.
	shownEvents = 5
	// lastingSkew is longer than a burst of short connections.
	lastingSkew = 10 * time.Second
)

var (
	conditionColours = map[admin.Condition]colour{admin.Serving: green, admin.Degraded: yellow, admin.Down: red}
	stateColours     = map[table.State]colour{table.StateReady: green, table.StateDraining: yellow, table.StateSuspect: red, table.StateGone: red}
	detourWords      = map[plan.Path]string{plan.PathTunnel: "by tunnel", plan.PathBothWays: "by tunnel both ways", plan.PathNAT: "by NAT"}
)

// A statusPage writes a status for a person.
type statusPage struct {
	screen
	now     time.Time
	earlier *reading // nil unless there are rates to show
}

type reading struct {
	loader.Counters
	at time.Time
}

func (p statusPage) write(out io.Writer, status admin.Status) error {
	w := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	fmt.Fprintf(w, "%s: %s\n", p.paint(conditionColours[status.Condition], strings.ToUpper(string(status.Condition))), describeNode(status))
	for _, warning := range status.Warnings {
		fmt.Fprintln(w, p.paint(yellow, "Warning:"), warning)
	}

	for _, vip := range status.VIPs {
		fmt.Fprintf(w, "\nVIP %s%s\n", vip.Address, p.describeVIP(status, vip))
		if vip.Attachment.Mode != "" {
			fmt.Fprintf(w, "  Attached in %s mode: %s\n", vip.Attachment.Mode, vip.Attachment.Reason)
		}
		if vip.Notify != nil {
			fmt.Fprintf(w, "  The notify hook was last told: %s\n", cmp.Or(vip.Notify.State, "nothing yet"))
		}
		if len(vip.Members) > 0 && status.Agent {
			writeMembers(w, vip.Members)
		}
		for _, service := range vip.Services {
			p.writeService(w, status, vip, service)
		}
	}
	p.writeSessions(w, status.BGP)
	if status.Relayed > 0 {
		fmt.Fprintf(w, "\nConnections that the agent relays, and that would end with it: %d\n", status.Relayed)
	}
	if p.earlier != nil {
		p.writeRates(w, status.Counters)
	}

	if len(status.Events) > 0 {
		fmt.Fprintln(w, "\nLast changes")
	}
	for _, event := range status.Events[max(0, len(status.Events)-shownEvents):] {
		fmt.Fprintf(w, "  %s ago\t%s\n", p.age(event.Time), describeEvent(event))
	}
	return w.Flush()
}

func describeNode(status admin.Status) string {
	description := "this node"
	if status.Self.IsValid() {
		description = "member " + status.Self.String()
	}
	if status.Drained {
		description += ", drained"
	}
	if !status.Agent {
		return description + ", no agent"
	}
	return fmt.Sprintf("%s, role %s, xdplb %s, config %s", description, status.Role, status.Version, status.Config)
}

func (p statusPage) describeVIP(status admin.Status, vip admin.VIP) (description string) {
	if vip.Interface != "" {
		description = " on " + printable.Line(vip.Interface, 64)
	}
	if status.Agent && status.Self.IsValid() {
		description += ", forwarding " + string(vip.Forwarding)
	}
	switch {
	case vip.Passive != "":
		return description + ", passive: " + vip.Passive
	case !status.Self.IsValid():
		return description
	case !status.Agent && vip.Holder.IsValid():
		return description + ", held by this node until another claims it"
	case !status.Agent:
		return description + ", not held by this node"
	case vip.AnnounceBy.IsRouted():
		return fmt.Sprintf("%s, announced by %s from %s", description, vip.AnnounceBy, announcers(vip.Members))
	case !vip.Announce:
		return description + ", routed to every member"
	case vip.Holder.IsValid():
		// An agent does not know how long the first holder that it met had been one.
		return fmt.Sprintf("%s, held by %s for %s%s", description, vip.Holder, p.age(vip.HolderSince), mapChoice(vip.Failovers == 0, " or more", ""))
	default:
		return description + ", held by nobody"
	}
}

func announcers(members []plan.MemberView) string {
	var names []string
	for _, m := range members {
		if m.Live && m.Announced {
			names = append(names, m.ID.String())
		}
	}
	return cmp.Or(strings.Join(names, ", "), "no member")
}

func (p statusPage) writeSessions(w io.Writer, sessions []admin.BGPSession) {
	if len(sessions) > 0 {
		fmt.Fprintln(w, "\nBGP\n  NEIGHBOUR\tAS\tSESSION\tROUTES\tBFD")
	}
	for _, s := range sessions {
		as, session, bfd := "-", "down", "-"
		if s.Established {
			as, session = fmt.Sprint(s.RemoteAS), fmt.Sprintf("up for %s", p.age(s.Since))
		}
		if s.BFD != nil && s.BFD.State == loader.BFDUp {
			bfd = fmt.Sprintf("up, detects in %s", s.BFD.DetectionTime)
		} else if s.BFD != nil {
			bfd = string(s.BFD.State)
		}
		fmt.Fprintf(w, "  %s\t%s\t%s\t%d\t%s\n", s.Name(), as, session, len(s.Announced), bfd)
	}
}

func writeMembers(w io.Writer, members []plan.MemberView) {
	fmt.Fprintln(w, "  MEMBER\tHOST\tECHO\tCONNECTIONS\tPRIORITY\tATTACH\tVERSION\tCONFIG")
	for _, m := range members {
		echo, connections := m.RoundTrip.Round(time.Microsecond).String(), "-"
		switch {
		case m.Self:
			echo = "self"
		case !m.Live:
			echo = "silent"
		}
		if m.Agent {
			connections = strconv.Itoa(m.Connections)
		}
		fmt.Fprintf(w, "  %s\t%s\t%s\t%s\t%d\t%s\t%s\t%s\n", m.ID, cmp.Or(m.Hostname, "-"), echo, connections, m.Priority,
			cmp.Or(m.Attach, "-"), cmp.Or(m.Version, "-"), cmp.Or(m.Config, "-"))
	}
}

func (p statusPage) writeService(w io.Writer, status admin.Status, vip admin.VIP, service plan.ServiceView) {
	fmt.Fprintf(w, "  %s at %s", printable.Line(service.Name, 64), service.PortID().On(vip.Address))
	if !service.Configured {
		fmt.Fprint(w, ", not in this node's config")
	}
	if status.Agent && status.Self.IsValid() {
		fmt.Fprintf(w, ", %s on this node: %d", mapChoice(service.Protocol == table.UDP, "flows", "connections"), vip.Open(service))
	}
	fmt.Fprintln(w)

	for _, backend := range service.Backends {
		fmt.Fprintf(w, "    %s\t%s\t%s", backend.Member, describePath(backend), p.paint(stateColours[backend.State], string(backend.State)))
		if backend.Reason != "" && backend.Since.IsZero() {
			fmt.Fprintf(w, " (%s)", backend.Reason)
		} else if backend.Reason != "" {
			fmt.Fprintf(w, " (%s, since %s ago)", backend.Reason, p.age(backend.Since))
		}
		fmt.Fprintln(w)
	}
	for _, load := range status.Loads {
		if load.Service == service.PortID().On(vip.Address) && !load.SkewedSince.IsZero() && p.age(load.SkewedSince) >= lastingSkew {
			fmt.Fprintf(w, "  %s %s, for %s now: `xdplb rebalance` evens that out\n", p.paint(yellow, "Uneven:"), describeOpen(load), p.age(load.SkewedSince))
		}
	}
}

func describePath(backend plan.BackendView) string {
	words, isDetour := detourWords[backend.Path]
	if !isDetour {
		return string(backend.Path)
	}
	return strings.TrimSuffix(words+": "+backend.PathReason, ": ")
}

func (p statusPage) writeRates(w io.Writer, counters loader.Counters) {
	// A counter starts again from zero with a new dataplane.
	rate := func(now, earlier uint64) float64 {
		return float64(now-min(now, earlier)) / p.now.Sub(p.earlier.at).Seconds()
	}

	fmt.Fprintln(w, "\nEach second, this node sends\n  TO\tCONNECTIONS\tPACKETS\tKILOBYTES\tMISSED")
	for _, member := range slices.SortedFunc(maps.Keys(counters.Backends), table.MemberID.Compare) {
		now, earlier := counters.Backends[member], p.earlier.Backends[member]
		fmt.Fprintf(w, "  %s\t%.0f\t%.0f\t%.1f\t%.0f\n", member, rate(now.SYNs, earlier.SYNs), rate(now.Packets, earlier.Packets),
			rate(now.Bytes, earlier.Bytes)/1000, rate(now.Misses, earlier.Misses))
	}
}

func describeEvent(event admin.Event) string {
	description := event.Change
	if event.Member.IsValid() {
		description += ": " + event.Member.String()
	}
	if subject := cmp.Or(event.Service, event.VIP.String()); event.VIP.IsValid() {
		description += " for " + subject
	}
	if event.Cause != "" {
		description += " (" + event.Cause + ")"
	}
	return printable.Line(description, 200)
}

func (p statusPage) age(then time.Time) time.Duration { return p.now.Sub(then).Round(time.Second) }
