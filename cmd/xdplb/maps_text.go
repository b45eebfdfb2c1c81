package main

import (
	"cmp"
	"fmt"
	"io"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/xdplb/xdplb/loader"
	"github.com/xdplb/xdplb/loader/table"
)

// writeMaps prints each section in full.
func writeMaps(w io.Writer, sections []mapSection, dump loader.Dump) error {
	var texts []string
	for _, section := range sections {
		body := section.lines(dump)
		if len(body) == 0 {
			body = []string{"none"}
		}
		texts = append(texts, section.text(body))
	}
	_, err := io.WriteString(w, strings.Join(texts, "\n"))
	return err
}

// lines returns what the section writes. Its tabs make its columns.
func (s mapSection) lines(dump loader.Dump) []string {
	var body strings.Builder
	s.write(&body, dump)
	if body.Len() == 0 {
		return nil
	}
	return aligned(strings.Split(strings.TrimSuffix(body.String(), "\n"), "\n"))
}

// text puts lines under the section's name.
func (s mapSection) text(lines []string) string {
	var text strings.Builder
	fmt.Fprintf(&text, "%s: %s\n", s.name, s.about)
	for _, line := range lines {
		fmt.Fprintln(&text, strings.TrimRight("  "+line, " "))
	}
	return text.String()
}

// writeMapTable prints a line for each item, and nothing if there is none.
func writeMapTable[T any](w io.Writer, heading string, items []T, line func(T) string) {
	if len(items) > 0 {
		fmt.Fprintln(w, heading)
	}
	for _, item := range items {
		fmt.Fprintln(w, line(item))
	}
}

func writeMapIdentity(w io.Writer, dump loader.Dump) {
	fmt.Fprintf(w, "instance %s, layout %d, table %d in use\n", dump.Identity.Instance, dump.Identity.Layout, dump.Identity.ActiveTable)
}

func writeMapLease(w io.Writer, dump loader.Dump) {
	switch lease := dump.Lease; {
	case lease.AgentPresent:
		fmt.Fprintf(w, "an agent is present, at revision %d\n", lease.Revision)
	case lease.ExpiresIn == 0:
		fmt.Fprintln(w, "no agent")
	default:
		fmt.Fprintf(w, "no agent for %s; the last was at revision %d\n", mapAge(-lease.ExpiresIn), lease.Revision)
	}
	if latest := dump.Lease.Heartbeat; latest.Instance != 0 {
		fmt.Fprintf(w, "the last heartbeat came from instance %s, %s ago\n", latest.Instance, mapAge(latest.Age))
	}
}

func writeMapLinks(w io.Writer, dump loader.Dump) {
	writeMapTable(w, "INTERFACE\tMODE\tMAC\tIPV4\tIPV6", dump.Links, func(l loader.LinkDump) string {
		return fmt.Sprintf("%s\t%s\t%s\t%s\t%s", mapInterface(l.Interface), mapText(string(cmp.Or(l.Mode, "not attached"))),
			l.MAC, mapAddress(l.IPv4), mapAddress(l.IPv6))
	})
}

func writeMapMembers(w io.Writer, dump loader.Dump) {
	writeMapTable(w, "MEMBER\tINSTANCE\t", dump.Members, func(m loader.MemberDump) string {
		return fmt.Sprintf("%s\t%s\t%s", m.ID, m.Instance, mapChoice(m.Self, "this node", ""))
	})
}

func writeMapVIPs(w io.Writer, dump loader.Dump) {
	for _, vip := range dump.VIPs {
		role := mapChoice(vip.Holder, mapChoice(vip.Yielded, "this node held it, and yielded to another machine", "this node is the holder"), "this node is not the holder")
		if vip.Interface.Index == 0 {
			fmt.Fprintf(w, "%s: for this node's own clients only\n", vip.Address)
		} else {
			fmt.Fprintf(w, "%s on %s: %s\n", vip.Address, mapInterface(vip.Interface), role)
		}
		if via := vip.ReplyVia; via.MTU != 0 {
			fmt.Fprintf(w, "  this node's replies go through the tunnel to %s at %s, MTU %d\n", via.Address, via.MAC, via.MTU)
		}
		writeMapTable(w, "  MEMBER\tADDRESS\tMAC\t", vip.Stations, func(s loader.StationDump) string {
			tunnel := fmt.Sprintf("by tunnel%s, MTU %d", mapChoice(s.BothWays, " both ways", ""), s.TunnelMTU)
			return fmt.Sprintf("  %s\t%s\t%s\t%s", s.Member, mapAddress(s.Address), s.MAC, mapChoice(s.TunnelMTU != 0, tunnel, ""))
		})
	}
}

func writeMapServices(w io.Writer, dump loader.Dump) {
	for i, service := range dump.Services {
		if i > 0 {
			fmt.Fprintln(w)
		}
		fmt.Fprintf(w, "%s %s\n", service.ID(), mapText(service.Name))
		if service.Target.IsValid() {
			fmt.Fprintf(w, "  this node's backend: %s%s, %s\n", service.Target, mapChoice(service.Redirected, " through netfilter", ""),
				mapChoice(service.Accepting, "Ready", "not Ready"))
		}
		if service.LocalFirst {
			fmt.Fprintln(w, "  while that is Ready, it gets every new connection that reaches this node")
		}
		if service.Overflows {
			fmt.Fprintln(w, "  a packet that its slot's backends send back is offered to all the others")
		}
		fmt.Fprintf(w, "  peers for its own clients: %s\n", listOrNone(mapStrings(service.Peers)))
		refusal := "is answered with a reset"
		if service.Protocol == table.UDP {
			refusal = "is refused"
			fmt.Fprintf(w, "  a datagram goes %s\n", mapChoice(service.Seeks, "first to each backend that may have its flow", "straight where the hash says"))
			fmt.Fprintf(w, "  flows on this node: %d of one datagram, and %d of more, of which the hash would put %d elsewhere\n",
				service.Flows.New, service.Flows.Lasting, service.Flows.Displaced)
		}
		fmt.Fprintf(w, "  a packet that nobody takes: %s\n", mapChoice(service.Patient, "is dropped, as its backend may return", refusal))
		writeMapTable(w, "  BACKEND\tSTATE\tSLOTS\t\tNEW CONNECTIONS", service.Backends, func(b loader.BackendDump) string {
			return fmt.Sprintf("  %s\t%s\t%s\t%s\t%s", b.Member, describeBackend(b), slotShare(b.Slots), slotBar(b.Slots), slotShare(b.SYNSlots))
		})
		if service.Rows != nil {
			fmt.Fprintln(w, "   SLOT  BACKENDS, IN ORDER")
		}
		for slot, row := range service.Rows {
			fmt.Fprintf(w, "  %5d  %s\n", slot, listOrNone(mapStrings(row)))
		}
	}
}

func describeBackend(b loader.BackendDump) string {
	return string(b.State) + mapChoice(b.NAT, ", by NAT", "") + mapChoice(b.Weight != 0, fmt.Sprintf(", weight %d", b.Weight), "") +
		mapChoice(b.Passes != 0, fmt.Sprintf(", passed over %d more times", b.Passes), "")
}

// writeMapHints only counts them. The JSON has each one's slot.
func writeMapHints(w io.Writer, dump loader.Dump) {
	counts := map[table.MemberID]int{}
	for _, hint := range dump.Hints {
		counts[hint.Backend]++
	}
	writeMapTable(w, "BACKEND\tHINTS", slices.SortedFunc(maps.Keys(counts), table.MemberID.Compare), func(id table.MemberID) string {
		return fmt.Sprintf("%s\t%d", id, counts[id])
	})
}

func slotShare(slots int) string { return fmt.Sprintf("%5.1f%%", 100*float64(slots)/table.Slots) }

func slotBar(slots int) string {
	const width = 24
	filled := (slots*width + table.Slots/2) / table.Slots
	return strings.Repeat("#", filled) + strings.Repeat(".", width-filled)
}

func writeMapCounters(w io.Writer, dump loader.Dump) {
	backends, reasons := dump.Counters.Backends, dump.Counters.Reasons
	writeMapTable(w, "BACKEND\tPACKETS\tBYTES\tSYNS\tSENT BACK", slices.SortedFunc(maps.Keys(backends), table.MemberID.Compare), func(id table.MemberID) string {
		c := backends[id]
		return fmt.Sprintf("%s\t%d\t%d\t%d\t%d", id, c.Packets, c.Bytes, c.SYNs, c.Misses)
	})
	if len(backends) > 0 {
		fmt.Fprintln(w)
	}
	writeMapTable(w, "REASON\tCOUNT", slices.Sorted(maps.Keys(reasons)), func(reason loader.Reason) string {
		return fmt.Sprintf("%s\t%d", reason, reasons[reason])
	})
}

func writeMapEchoes(w io.Writer, dump loader.Dump) {
	writeMapTable(w, "PROBE\tMEMBER\tINSTANCE\tAGENT\tREVISION\tROUND TRIP\tAGE", dump.Echoes, func(e loader.EchoDump) string {
		return fmt.Sprintf("%d\t%s\t%s\t%s\t%d\t%s\t%s", e.Probe, mapAddress(e.Member.Addr), e.Instance,
			mapChoice(e.AgentPresent, "present", "absent"), e.Revision, e.RoundTrip.Round(time.Microsecond), mapAge(e.Age))
	})
}

func writeMapRivals(w io.Writer, dump loader.Dump) {
	writeMapTable(w, "VIP\tMAC\tYIELDED", dump.Rivals, func(r loader.RivalDump) string {
		return fmt.Sprintf("%s\t%s\t%s", r.VIP, r.MAC, mapChoice(r.Yielded, "yes", "no"))
	})
}

func writeMapHeirs(w io.Writer, dump loader.Dump) {
	writeMapTable(w, "SERVICE\tHEIR\tAGE\tIN USE", dump.Heirs, func(h loader.HeirDump) string {
		return fmt.Sprintf("%s\t%s\t%s\t%s", netip.AddrPortFrom(h.VIP, h.Port), h.Endpoint, mapAge(h.Age), mapChoice(h.InUse, "yes", "no"))
	})
}

func writeMapSteerings(w io.Writer, dump loader.Dump) {
	writeMapTable(w, "CLIENT\tDIALLED\tREACHED", dump.Steerings, func(s loader.SteeringDump) string {
		return fmt.Sprintf("%s\t%s\t%s", s.Client, s.Protocol.At(s.Dialled), s.Actual)
	})
}

func writeMapFlows(w io.Writer, dump loader.Dump) {
	writeMapTable(w, "CLIENT\tSERVICE\tSOURCE\tBACKEND\tSTATE\tEXPIRES IN", dump.Flows, func(f loader.Flow) string {
		return fmt.Sprintf("%s\t%s\t%s\t%s\t%s\t%s", f.Client, f.Service, f.Source, f.Backend, f.State, f.ExpiresIn.Round(time.Second))
	})
}

func writeMapCondemned(w io.Writer, dump loader.Dump) {
	writeMapTable(w, "CLIENT\tSERVICE\tEXPIRES IN", dump.Condemned, func(c loader.Condemnation) string {
		return fmt.Sprintf("%s\t%s\t%s", c.Client, c.Service, c.ExpiresIn.Round(time.Second))
	})
}

func writeMapSightings(w io.Writer, dump loader.Dump) {
	writeMapTable(w, "SERVICE\tCLIENT\tHANDSHAKES\tSYNS SINCE", dump.Sightings, func(s loader.Sighting) string {
		return fmt.Sprintf("%s\t%s\t%d\t%d", s.Service, s.Client, s.Completions, s.SYNs)
	})
}

func writeMapBFD(w io.Writer, dump loader.Dump) {
	writeMapTable(w, "ROUTER\tLOCAL\tSTATE\tDETECTION TIME\tANSWERED\tREJECTED\tFAILURES", dump.BFD, func(s loader.BFDSession) string {
		return fmt.Sprintf("%s\t%s\t%s\t%s\t%d\t%d\t%d", s.Router, s.Local, s.State, s.DetectionTime, s.Answered, s.Rejected, s.Failures)
	})
}

func writeMapMemo(w io.Writer, dump loader.Dump) {
	fmt.Fprintln(w, mapChoice(dump.Memo.Drained, "this node is drained", "this node is not drained"))
	for _, saved := range dump.Memo.Sysctls {
		fmt.Fprintf(w, "%s had arp_ignore %d and arp_announce %d\n", mapInterface(saved.Interface), saved.Ignore, saved.Announce)
	}
}

func mapInterface(i loader.Interface) string {
	if i.Name == "" {
		return fmt.Sprintf("interface %d (gone)", i.Index)
	}
	return mapText(i.Name)
}

func mapAddress(address netip.Addr) string {
	return mapChoice(address.IsValid(), address.String(), "-")
}

func mapAge(age time.Duration) time.Duration {
	if age < time.Minute {
		return age.Round(time.Millisecond)
	}
	return age.Round(time.Second)
}

func mapChoice(condition bool, yes, no string) string {
	if condition {
		return yes
	}
	return no
}

func mapStrings[T fmt.Stringer](items []T) (texts []string) {
	for _, item := range items {
		texts = append(texts, item.String())
	}
	return texts
}

func listOrNone(texts []string) string { return cmp.Or(strings.Join(texts, ", "), "none") }
