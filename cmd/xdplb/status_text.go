package main

import (
	"cmp"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/xdplb/xdplb/control/admin"
	"github.com/xdplb/xdplb/loader"
	"github.com/xdplb/xdplb/loader/table"
)

var conditionColours = map[admin.Condition]colour{admin.Serving: green, admin.Degraded: yellow, admin.Down: red}

// A layout is how much of a status is shown. Each has the verdict, every warning and every backend that is not Ready.
type layout struct {
	events int
	// lists names each Ready backend and each announcing member, which are otherwise counted.
	lists bool
	// reasons says why each attach mode and path was chosen.
	reasons bool
	// gaps puts an empty line between the parts.
	gaps bool
	// members has their table, each BGP session, and what a client has learnt of the masters.
	members bool
	// whole shortens no name, and repeats what members have in common.
	whole bool
}

var (
	wholeLayout = layout{events: 32, lists: true, reasons: true, gaps: true, members: true, whole: true}
	// layouts are tried in order, until one fits the screen.
	layouts = []layout{
		{events: 5, lists: true, reasons: true, gaps: true, members: true},
		{events: 2, lists: true, reasons: true, gaps: true, members: true},
		{events: 2, lists: true, reasons: true, members: true},
		{events: 2, reasons: true, gaps: true, members: true},
		{events: 2, gaps: true, members: true},
		{events: 1, members: true},
		{members: true},
		{gaps: true},
		{},
	}
)

// A statusPage writes a status for a person.
type statusPage struct {
	screen
	all     bool // however long that makes it
	now     time.Time
	earlier *reading // nil unless there are rates to show
}

type reading struct {
	loader.Counters
	at time.Time
}

// write leaves a row for the prompt.
func (p statusPage) write(w io.Writer, status admin.Status) error {
	_, err := fmt.Fprintln(w, strings.Join(p.fit(status, max(p.rows, standardRows)-1), "\n"))
	return err
}

// rewrite is for a watch. One write for each page keeps the screen from flickering.
func (p statusPage) rewrite(w io.Writer, status admin.Status) error {
	_, err := io.WriteString(w, p.refresh(p.fit(status, p.rows)))
	return err
}

// fit returns the most that the rows have room for, or else the least that must be said.
func (p statusPage) fit(status admin.Status, rows int) (lines []string) {
	if p.all {
		return p.draw(status, wholeLayout)
	}
	for _, l := range layouts {
		if lines = p.draw(status, l); len(lines) <= rows {
			break
		}
	}
	return lines
}

// A statusSheet is one status in one layout.
type statusSheet struct {
	sheet
	layout
	status admin.Status
	now    time.Time
}

func (p statusPage) draw(status admin.Status, l layout) []string {
	s := &statusSheet{sheet: sheet{screen: p.screen}, layout: l, status: status, now: p.now}
	s.addVerdict()
	s.addMembers()
	for _, vip := range status.VIPs {
		s.addVIP(vip)
	}
	s.addSessions()
	if status.Relayed > 0 {
		s.gap()
		s.add("Connections that the agent relays, and that would end with it: %d", status.Relayed)
	}
	if p.earlier != nil {
		s.addRates(*p.earlier)
	}
	s.addEvents()
	if !l.lists {
		s.add("`xdplb status --all` shows more.")
	}
	return s.lines
}

func (s *statusSheet) gap() {
	if s.gaps {
		s.add("")
	}
}

func (s *statusSheet) addVerdict() {
	verdict := strings.ToUpper(string(s.status.Condition))
	s.addMarked(conditionColours[s.status.Condition], verdict, "%s", joinGiven(": ", verdict, s.status.Reason))
	s.add("This node: %s", describeNode(s.status))
	for _, warning := range s.status.Warnings {
		s.addMarked(yellow, "Warning:", "Warning: %s", warning)
	}
}

func describeNode(status admin.Status) string {
	var facts []string
	note := func(holds bool, fact string) {
		if holds {
			facts = append(facts, fact)
		}
	}
	note(status.Self.IsValid(), "member "+status.Self.String())
	note(!status.Self.IsValid() && status.Agent, string(status.Role))
	note(status.Drained, mapChoice(status.PermanentlyDrained, "drained permanently", "drained"))
	note(!status.Agent, "no agent")
	note(status.Agent, "xdplb "+status.Version)
	note(status.Agent, "config "+status.Config)
	note(status.Key != "", "key "+status.Key)
	note(status.AlsoKey != "", "also accepts "+status.AlsoKey)
	return strings.Join(facts, ", ")
}

func (s *statusSheet) addSessions() {
	sessions := s.status.BGP
	if len(sessions) == 0 {
		return
	}
	s.gap()
	if !s.members {
		s.add("BGP: %d of %d sessions are up", count(sessions, func(b admin.BGPSession) bool { return b.Established }), len(sessions))
		return
	}
	for _, session := range sessions {
		state, bfd := "down", ""
		if session.Established {
			state = fmt.Sprintf("AS %d, up for %s, routes: %d", session.RemoteAS, s.age(session.Since), len(session.Announced))
		}
		if session.BFD != nil && session.BFD.State == loader.BFDUp {
			bfd = fmt.Sprintf("BFD up, detects in %s", session.BFD.DetectionTime)
		} else if session.BFD != nil {
			bfd = "BFD " + string(session.BFD.State)
		}
		s.add("BGP %s: %s", session.Name(), joinGiven(", ", state, bfd))
	}
}

func (s *statusSheet) addRates(earlier reading) {
	// A counter starts again from zero with a new dataplane.
	rate := func(now, then uint64) float64 { return float64(now-min(now, then)) / s.now.Sub(earlier.at).Seconds() }

	backends := s.status.Counters.Backends
	if len(backends) == 0 {
		return
	}
	rows := []string{"SENT EACH SECOND TO\tSYNS\tPACKETS\tKILOBYTES\tSENT BACK"}
	for _, member := range slices.SortedFunc(maps.Keys(backends), table.MemberID.Compare) {
		now, then := backends[member], earlier.Backends[member]
		rows = append(rows, fmt.Sprintf("%s\t%.0f\t%.0f\t%.1f\t%.0f", member, rate(now.SYNs, then.SYNs), rate(now.Packets, then.Packets),
			rate(now.Bytes, then.Bytes)/1000, rate(now.Misses, then.Misses)))
	}
	s.gap()
	for _, row := range aligned(rows) {
		s.add("%s", row)
	}
}

func (s *statusSheet) addEvents() {
	events := s.status.Events[max(0, len(s.status.Events)-s.events):]
	if len(events) > 0 {
		s.gap()
		s.add("Last changes")
	}
	for _, event := range events {
		s.add("  %s ago: %s", s.age(event.Time), describeEvent(event))
	}
}

func describeEvent(event admin.Event) string {
	// Draining stands for many things, and the cause says which.
	description := strings.Replace(event.Change, string(table.StateDraining), "not Ready", 1)
	if event.Member.IsValid() {
		description += ": " + event.Member.String()
	}
	if subject := cmp.Or(event.Service, event.VIP.String()); event.VIP.IsValid() {
		description += " for " + subject
	}
	if event.Cause != "" {
		description += " (" + event.Cause + ")"
	}
	return description
}

func (s *statusSheet) age(then time.Time) time.Duration { return s.now.Sub(then).Round(time.Second) }

// joinGiven joins the texts that are not empty.
func joinGiven(separator string, texts ...string) string {
	return strings.Join(slices.DeleteFunc(texts, func(text string) bool { return text == "" }), separator)
}

func count[T any](items []T, counts func(T) bool) (total int) {
	for _, item := range items {
		if counts(item) {
			total++
		}
	}
	return total
}
