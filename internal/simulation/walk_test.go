package simulation

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"github.com/xdplb/xdplb/loader/table"
)

// An outcome is what became of a packet.
type outcome int

const (
	lost outcome = iota
	taken
	reset
	missed // sent back, to be tried elsewhere
)

// transmit sends one packet of a client's, which for TCP is a SYN if the connection has no owner yet. It also
// returns the machine that answers.
func (w *world) transmit(c *connection) (outcome, *machine) {
	var first *machine
	if w.unannounced[c.vip] {
		first = w.spread(c)
	} else {
		first = w.nextHop(c.client, c.vip)
	}
	if first == nil || first.kernel == nil || !c.client.reaches(first.host) {
		return lost, nil
	}
	c.enteredBy = first
	result, at := first.receive(c)
	if result == taken && !at.answerArrives(c, first) {
		return lost, nil
	}
	return result, at
}

// answerArrives is bpf/egress.h, for a packet that came in by the given node.
func (m *machine) answerArrives(c *connection, first *machine) bool {
	exit := m
	if entry := m.entry(c.vip); entry != nil && m.kernel.egress && entry.ReplyVia.MTU != 0 && c.translator == nil {
		exit = m.world.recipient(m, entry.ReplyVia.MAC, entry.ReplyVia.Address)
		if !m.tunnelsTo(exit, entry.ReplyVia.Address) || !m.reaches(exit.host) || !exit.lists(c.vip, c.port) {
			return false
		}
	}
	return exit.filter != filterAnswers && (exit.filter != filterState || exit == first) && exit.reaches(c.client.host)
}

// receive is bpf/xdplb.c, for a packet that comes straight from a client.
func (m *machine) receive(c *connection) (outcome, *machine) {
	entry := m.entry(c.vip)
	switch {
	case entry == nil:
		return m.passToStack(c), m
	case m.translates(c):
		return m.followFlow(c), m
	default:
		return m.walk(entry, c)
	}
}

// walk is bpf/walk.h: two passes over the row, by this node's table alone.
func (m *machine) walk(entry *table.VIP, c *connection) (outcome, *machine) {
	service, _ := entry.ServiceOn(c.port)
	if m.looksHereFirst(service, c) && m.wants(c, false) {
		return m.take(c, m), m
	}

	row := rowOf(service.Backends, c.hash, make([]table.Backend, 0, 2*table.RowLength))
	stops := withTail(row, service.Backends)
	marked, starts := false, [2]int{m.hintedStop(c, service, stops), 0}
	for pass, role := range c.passes() {
		for _, backend := range stops[starts[pass]:] {
			if backend.Roles&role == 0 {
				continue
			}
			station := entry.Stations[slices.IndexFunc(entry.Stations, func(s table.Station) bool { return s.Member == backend.Member })]
			switch {
			case backend.Member == m.kernel.table.Self:
				if m.wants(c, pass == 1) {
					return m.take(c, m), m
				}
			case c.opens() && backend.Roles&table.NAT != 0:
				if marked {
					return lost, nil
				}
				return m.openFlow(c, station, backend.NATPort), m
			default:
				m.leaveHint(c, service, backend.Member, pass == 1)
				result, at := m.try(c, station, pass == 1)
				if result != missed {
					return result, at
				}
				marked, c.hint = true, hint{}
			}
		}
	}

	hasSuspect := slices.ContainsFunc(row, func(b table.Backend) bool { return b.Roles&(table.MayOwn|table.Live) == table.MayOwn })
	if service.Patient && (!c.opens() || hasSuspect) && !m.wants(c, true) {
		return lost, nil
	}
	return m.passToStack(c), m
}

// passes is bpf/steps.h: the role that each pass asks for.
func (c *connection) passes() [2]table.Roles {
	switch {
	case c.isUDP():
		return [2]table.Roles{table.Sought, table.Taker}
	case c.opens():
		return [2]table.Roles{table.Ready, table.Fallback}
	default:
		return [2]table.Roles{table.Live, table.MayOwn}
	}
}

// A hint is one of bpf/hints.h.
type hint struct {
	keeper  *kernel
	backend table.MemberID
	// salt has the roles under which it was left. A UDP flow's hint is found only under those.
	salt []table.Backend
}

func (m *machine) leaveHint(c *connection, service table.Service, backend table.MemberID, secondPass bool) {
	if !c.opens() && !secondPass {
		c.hint = hint{m.kernel, backend, service.Backends}
	}
}

// hintedStop returns where among the stops a connection's first pass begins.
func (m *machine) hintedStop(c *connection, service table.Service, stops []table.Backend) int {
	if c.hint.keeper != m.kernel || c.isUDP() && !slices.Equal(c.hint.salt, service.Backends) {
		return 0
	}
	return max(0, slices.IndexFunc(stops, func(b table.Backend) bool { return b.Member == c.hint.backend && b.Roles&c.passes()[0] != 0 }))
}

func (m *machine) try(c *connection, station table.Station, secondPass bool) (outcome, *machine) {
	to, wrapped := m.world.recipient(m, station.MAC, c.vip.address()), station.TunnelMTU != 0
	if wrapped {
		to = m.world.recipient(m, station.MAC, station.Address)
	}
	if to == m {
		m.world.fail(fmt.Errorf("%s's walk loops through itself", m.name))
	}
	switch {
	case to == nil || to.kernel == nil || !m.reaches(to.host):
		return lost, nil
	case wrapped && (!m.tunnelsTo(to, station.Address) || to.entry(c.vip) == nil):
		return lost, nil
	case !wrapped && (!m.filter.passesTries() || !to.filter.passesTries()):
		return lost, nil
	case to.entry(c.vip) == nil, !wrapped && c.isUDP() && !to.lists(c.vip, c.port):
		return to.passToStack(c), to
	case wrapped && !to.lists(c.vip, c.port) && to.reaches(m.host):
		return missed, nil
	case to.translates(c):
		return to.followFlow(c), to
	case to.wants(c, secondPass):
		return to.take(c, m), to
	case to.reaches(m.host):
		return missed, nil
	default:
		return lost, nil
	}
}

// wants is bpf/ownership.h.
func (m *machine) wants(c *connection, secondPass bool) bool {
	if c.isUDP() {
		return m.kernel.backends[c.port].listening && (secondPass || m.kernel.remembers(c))
	}
	if !c.opens() {
		return c.owner == m.kernel && c.translator == nil
	}
	if secondPass {
		return m.kernel.backends[c.port].listening
	}
	service, _ := m.entry(c.vip).ServiceOn(c.port)
	return m.kernel.backends[c.port].listening && service.Accepting
}

// take gives the stack a packet that it has a socket for, which first reached the given node.
func (m *machine) take(c *connection, first *machine) outcome {
	if c.isUDP() && m.lists(c.vip, c.port) {
		m.noteFlow(c)
	}
	if !m.kernel.routes[c.vip] {
		return lost
	}
	if c.opens() || c.isUDP() {
		c.owner, c.forwarded = m.kernel, first != m
	}
	return taken
}

func (m *machine) passToStack(c *connection) outcome {
	if m.kernel.routes[c.vip] && !m.wants(c, true) {
		return reset
	}
	return m.take(c, m)
}

// openFlow and followFlow are bpf/nat.h.
func (m *machine) openFlow(c *connection, station table.Station, port uint16) outcome {
	to := m.world.recipient(m, station.MAC, station.Address)
	if to == nil {
		return lost
	}
	target := netip.AddrPortFrom(station.Address, port)
	result := m.connect(to, target)
	if result == taken {
		c.translate(m, to, target)
	}
	return result
}

func (m *machine) translates(c *connection) bool {
	return c.translator == m.kernel && m.kernel.table.Translates()
}

func (m *machine) followFlow(c *connection) outcome {
	to := c.owner.machine
	switch {
	case to.kernel == nil || !m.talksWith(to.host) || c.source != m.address || c.target.Addr() != to.address:
		return lost
	case to.kernel != c.owner:
		return reset
	default:
		return taken
	}
}

// connect sends a SYN from this machine's own address.
func (m *machine) connect(to *machine, target netip.AddrPort) outcome {
	if to.kernel == nil || to.address != target.Addr() || !m.talksWith(to.host) {
		return lost
	}
	server := to.kernel.backends[tcp(target.Port())]
	if !server.listening || server.boundAway {
		return reset
	}
	return taken
}

func (m *machine) looksHereFirst(service table.Service, c *connection) bool {
	isSought := func(b table.Backend) bool { return b.Member == m.kernel.table.Self && b.Roles&table.Sought != 0 }
	overflows := len(service.Backends) > table.RowLength
	return service.LocalFirst || overflows && !c.opens() && (!c.isUDP() || slices.ContainsFunc(service.Backends, isSought))
}

func withTail(row, backends []table.Backend) []table.Backend {
	if len(backends) <= table.RowLength {
		return row
	}
	return slices.Concat(row, slices.DeleteFunc(slices.Clone(backends), func(b table.Backend) bool { return slices.Contains(row, b) }))
}

// rowOf orders backends by a rendezvous hash that, unlike table.WeightedRows, can be asked for one slot. It picks
// them as loader/rowsets.go does.
func rowOf(backends []table.Backend, hash uint64, buffer []table.Backend) []table.Backend {
	score := func(b table.Backend) uint64 {
		x := (hash ^ uint64(b.Member.As4()[3])*0x9e3779b97f4a7c15) * 0xbf58476d1ce4e5b9
		return (x ^ x>>29) * 0x94d049bb133111eb / uint64(b.Weight.OrDefault())
	}
	buffer = append(buffer, backends...)
	length := table.RowLength
	if len(backends) > table.RowLength {
		wanted := table.Fallback
		if slices.ContainsFunc(backends, func(b table.Backend) bool { return b.Roles&table.Ready != 0 }) {
			wanted = table.Ready
		}
		buffer, length = slices.DeleteFunc(buffer, func(b table.Backend) bool { return b.Roles&wanted == 0 }), length-1
	}
	slices.SortFunc(buffer, func(a, b table.Backend) int { return cmp.Compare(score(a), score(b)) })
	return buffer[:min(len(buffer), length)]
}
