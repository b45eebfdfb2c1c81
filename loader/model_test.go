package loader

import (
	"encoding/binary"
	"net/netip"
	"slices"

	"github.com/gopacket/gopacket/layers"

	"github.com/xdplb/xdplb/loader/table"
)

// A model is one node's dataplane, on one interface.
type model struct {
	table     table.Table
	instance  table.Instance
	lease     Lease
	stack     *stack
	records   records
	flows     []*modelFlow
	condemned map[ends]table.Position
	replays   replays
	underTC   bool
	// output is what the real program made of the frame. Only its own choices are read from it, such as NAT's port.
	output []byte
}

// The records are what a dataplane notes for the agent and the connect hook.
type records struct {
	Rivals map[netip.Addr]Rival
	Heirs  map[netip.AddrPort]netip.AddrPort
	Echoes map[Probe]EchoReply
}

func newRecords() records {
	return records{map[netip.Addr]Rival{}, map[netip.AddrPort]netip.AddrPort{}, map[Probe]EchoReply{}}
}

func (m *model) link() table.Link { return m.table.Links[0] }

func (m *model) hasAgent() bool { return m.lease.ExpiresAt == forever }

func (m *model) isVIP(address netip.Addr) bool {
	_, found := m.table.VIP(address)
	return found
}

func (m *model) isOwn(address netip.Addr) bool {
	return address == m.link().IPv4 || address == m.link().IPv6
}

func (m *model) isLocal(address netip.Addr) bool { return m.isVIP(address) || m.isOwn(address) }

func (m *model) service(at netip.AddrPort) (table.Service, bool) {
	vip, _ := m.table.VIP(at.Addr())
	return vip.Service(at.Port())
}

func (m *model) station(vip netip.Addr, host byte) table.Station {
	entry, _ := m.table.VIP(vip)
	return entry.Stations[slices.IndexFunc(entry.Stations, func(s table.Station) bool { return s.Member == member(host) })]
}

func (m *model) handle(frame []byte) effect {
	e, header, wrapped := readEnvelope(frame)
	if !wrapped || e.toMAC != m.link().MAC || !m.isOwn(e.to) || e.kind == wrappedReply && !m.underTC {
		return m.handleBare(frame)
	}
	return m.unwrap(e, header)
}

func (m *model) handleBare(frame []byte) effect {
	if layers.EthernetType(binary.BigEndian.Uint16(frame[12:])) == layers.EthernetTypeARP {
		return m.handleARP(frame)
	}
	ip, isIP := readFrame(frame)
	switch {
	case !isIP:
		return unchanged(pass, frame)
	case ip.protocol == layers.IPProtocolUDP:
		return m.handleUDP(ip)
	case ip.isNDP():
		return m.handleNDP(ip)
	}

	c, found := ip.readConnection()
	if !found || receiverOf(frame) != m.link().MAC || !m.isLocal(ip.destination) {
		return unchanged(pass, frame)
	}
	if translated, matched := m.translate(c); matched {
		return translated
	}
	switch {
	case m.isOwn(ip.destination) && m.isVIP(ip.source) && ip.protocol == layers.IPProtocolTCP && c.local.Port() == c.remote.Port():
		return m.recordEcho(frame, c.body+20)
	case !m.isVIP(ip.destination):
		return unchanged(pass, frame)
	case c.isMiss() && c.isSegment() && ip.source == ip.family.prober():
		return m.recordEcho(frame, c.body+20)
	case c.remote.Port() == SelfTestPort && senderOf(frame) == m.link().MAC:
		return unchanged(pass, frame)
	default:
		return m.balance(c)
	}
}

func (m *model) balance(c modelConnection) effect {
	service, listed := m.service(c.local)
	row, step := modelRow(service, modelSlot(c.remote, c.local)), int(c.ttl%16)
	switch {
	case c.isTry() && !c.fragment:
		return m.answerTry(c, step)
	case !listed && (c.isTry() || c.isMiss()):
		return unchanged(drop, c.frame, "drop_stale_miss")
	case !listed, c.fragment && m.stack.sockets[c.ends] != "":
		return unchanged(pass, c.frame)
	case c.fragment:
		return unchanged(drop, c.frame, "drop_fragment")
	case c.ttl >= markRouted && c.ttl < markTry:
		return m.turnedAway(c, unchanged(drop, c.frame, "drop_bad_sender"))
	case !c.isMiss():
		return m.walk(c, service, row, 0)
	case step%8 < len(row) && m.station(c.destination, row[step%8]).MAC == senderOf(c.frame):
		return m.walk(c, service, row, step+1).afterMissFrom(row[step%8])
	default:
		return m.turnedAway(c, unchanged(drop, c.frame, "drop_stale_miss"))
	}
}

// turnedAway also counts a marked packet as a client's, unless a member or a prober sent it.
func (m *model) turnedAway(c modelConnection, e effect) effect {
	vip, _ := m.table.VIP(c.destination)
	fromMember := slices.ContainsFunc(vip.Stations, func(s table.Station) bool { return s.MAC == senderOf(c.frame) })
	// The stations that are not in use have no MAC.
	if !fromMember && senderOf(c.frame) != (table.MAC{}) && c.source != c.family.prober() {
		e.Reasons["reserved_ttl"]++
	}
	return e
}

// takes says whether the node takes a packet at a step, and why it otherwise does not.
func (m *model) takes(c modelConnection, step int) (_ bool, miss Reason) {
	service, listed := m.service(c.local)
	if !listed {
		service.Target = c.local
	}
	state, secondPass := m.stack.sockets[c.ends], step >= 8
	switch {
	case state == established:
		return true, ""
	case c.opens() && (m.stack.listeners[service.Target] == nil || !listed && state == timeWait):
		return false, "miss_no_listener"
	case c.opens():
		return secondPass || service.Accepting && (state != timeWait || service.Target == c.local), "miss_not_ready"
	case state == timeWait:
		return secondPass, "miss_time_wait"
	default:
		return false, "miss_no_socket"
	}
}

func (m *model) answerTry(c modelConnection, step int) effect {
	takes, miss := m.takes(c, step)
	switch {
	case takes:
		return taken(c)
	case isGroup(senderOf(c.frame)):
		return unchanged(drop, c.frame, "drop_bad_sender")
	default:
		return m.turnedAway(c, transmitted(c.sent(m.link().MAC, senderOf(c.frame), c.ttl+16), miss))
	}
}

func (m *model) walk(c modelConnection, service table.Service, row []byte, from int) effect {
	wanted := [2]table.Roles{table.Live, table.MayOwn}
	if c.opens() {
		wanted = [2]table.Roles{table.Ready, table.Fallback}
	}
	backends := map[byte]table.Backend{}
	for _, backend := range service.Backends {
		backends[backend.Member.As4()[3]] = backend
	}
	self := m.table.Self.As4()[3]

	condemned := m.isCondemned(c)
	reset := unchanged(pass, c.sent(senderOf(c.frame), receiverOf(c.frame), markLast), "reset")

	if takes, _ := m.takes(c, 0); takes && service.LocalFirst && from == 0 {
		return taken(c).sentTo(self, c)
	}
	for step := from; step < 16; step++ {
		if step%8 >= len(row) || backends[row[step%8]].Roles&wanted[step/8] == 0 {
			continue
		}
		host := row[step%8]
		switch takes, _ := m.takes(c, step); {
		case host == self && takes:
			return taken(c).sentTo(self, c)
		case host == self:
		case step >= 8 && condemned:
			return reset
		case c.opens() && backends[host].Roles&table.NAT != 0:
			return m.openFlow(c, host, backends[host].NATPort)
		default:
			return m.sendTry(c, host, step)
		}
	}

	hasSuspect := slices.ContainsFunc(row, func(host byte) bool { return backends[host].Roles&(table.Live|table.MayOwn) == table.MayOwn })
	switch takes, _ := m.takes(c, 16); {
	case takes:
		return taken(c).sentTo(self, c)
	case condemned:
		return reset
	case service.Patient && (!c.opens() || hasSuspect):
		return unchanged(drop, c.frame, "drop_suspect")
	case !c.isSegment():
		return unchanged(drop, c.frame, "drop_stray_icmp")
	case c.opens():
		return unchanged(pass, c.frame, "refused")
	default:
		return reset
	}
}
