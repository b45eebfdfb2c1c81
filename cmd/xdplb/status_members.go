package main

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/xdplb/xdplb/control/plan"
)

// addMembers lists each member once, as the first VIP that has it sees it.
func (s *statusSheet) addMembers() {
	var members []plan.MemberView
	for _, vip := range s.status.VIPs {
		members = append(members, vip.Members...)
	}
	slices.SortStableFunc(members, func(a, b plan.MemberView) int { return a.ID.Compare(b.ID) })
	members = slices.CompactFunc(members, func(a, b plan.MemberView) bool { return a.ID == b.ID })
	if len(members) == 0 || !s.status.Agent || !s.members {
		return
	}

	// The hostnames get the room that the other columns leave.
	room := s.columns - len(memberRows(members, 0)[0]) + len("HOST")
	rows := memberRows(members, room)
	s.gap()
	s.add("%s", rows[0])
	for i, m := range members {
		s.add("%s", rows[1+i])
		if remarks := s.remarksOn(m, members, room); remarks != "" {
			s.add("  %s", remarks)
		}
	}
}

func memberRows(members []plan.MemberView, hostnameRoom int) []string {
	rows := []string{"MEMBER\tHOST\tECHO\tOPEN\tPRIORITY"}
	for _, m := range members {
		open := mapChoice(m.Agent, strconv.Itoa(m.Connections), "-")
		rows = append(rows, fmt.Sprintf("%s\t%s\t%s\t%s\t%d", m.ID, shortHostname(m.Hostname, hostnameRoom), describeEcho(m), open, m.Priority))
	}
	return aligned(rows)
}

func describeEcho(m plan.MemberView) string {
	switch {
	case m.Self:
		return "self"
	case m.Gone:
		return "Gone"
	case m.EchoesBlocked:
		return "blocked"
	case !m.Live:
		return "silent"
	default:
		return fmt.Sprintf("%.2fms", float64(m.RoundTrip)/float64(time.Millisecond))
	}
}

// shortHostname drops the domain and then the start, since names in a cluster differ at the end of their first label.
func shortHostname(name string, room int) string {
	const mark = "..."
	if len(name) > room {
		name, _, _ = strings.Cut(name, ".")
	}
	if len(name) <= room || room <= len(mark) {
		return cmp.Or(name[:min(len(name), max(room, 0))], "-")
	}
	start := len(name) - room + len(mark)
	for start < len(name) && !utf8.RuneStart(name[start]) {
		start++
	}
	return mark + name[start:]
}

// remarksOn says how a member differs from this node, or in the whole layout all that its row has no room for.
func (s *statusSheet) remarksOn(m plan.MemberView, members []plan.MemberView, hostnameRoom int) string {
	var self plan.MemberView
	if i := slices.IndexFunc(members, func(m plan.MemberView) bool { return m.Self }); i >= 0 {
		self = members[i]
	}
	var remarks []string
	note := func(stands bool, name, value string) {
		if value != "" && (stands || s.whole) {
			remarks = append(remarks, name+" "+value)
		}
	}
	if len(m.Hostname) > hostnameRoom {
		note(false, "host", m.Hostname)
	}
	note(m.Version != self.Version, "xdplb", m.Version)
	note(m.ConfigDiffers, "config", m.Config)
	note(m.Attach != self.Attach, "attach", m.Attach)
	return strings.Join(remarks, ", ")
}
