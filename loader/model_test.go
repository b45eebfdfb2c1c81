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
	guidance
	udpMemory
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

func (m *model) service(id table.ServiceID) (table.Service, bool) {
	vip, _ := m.table.VIP(id.VIP)
	return vip.ServiceOn(id.Port)
}

func (m *model) lists(id table.ServiceID) bool {
	_, listed := m.service(id)
	return listed
}

func (c modelConnection) dialled() table.ServiceID { return c.transport.At(c.local) }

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
	if !isIP {
		return unchanged(pass, frame)
	}
	if receiverOf(frame) == m.link().MAC && m.isVIP(ip.destination) {
		if c, found := m.readUDP(ip); found && m.lists(c.dialled()) {
			return m.balance(c)
		}
	}
	switch {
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
	default:
		return m.balance(c)
	}
}

func (m *model) balance(c modelConnection) effect {
	service, listed := m.service(c.dialled())
	row, step := modelRow(service, modelSlot(c.remote, c.local)), int(c.ttl%16)
	switch {
	case c.remote.Port() == SelfTestPort && senderOf(c.frame) == m.link().MAC:
		return unchanged(pass, c.frame)
	case c.isTry() && !c.fragment:
		return m.answerTry(c, step)
	case !listed && (c.isTry() || c.isMiss()):
		return unchanged(drop, c.frame, "drop_stale_miss")
	case !listed, c.fragment && m.stack.sockets[c.ends] != "":
		return unchanged(pass, c.frame)
	case c.fragment:
		return unchanged(drop, c.frame, "drop_fragment")
	case !c.isMiss() && m.outgrowsTunnels(c) != 0:
		return m.refusedAsTooBig(c, unchanged(pass, c.frame), m.outgrowsTunnels(c))
	case c.ttl >= markRouted && c.ttl < markTry:
		return m.turnedAway(c, unchanged(drop, c.frame, "drop_bad_sender"))
	case !c.isMiss():
		return m.startWalk(c, service, row)
	default:
		return m.resumeWalk(c, service, row)
	}
}

// turnedAway also counts a marked packet as a client's, unless a member or a prober sent it.
func (m *model) turnedAway(c modelConnection, e effect) effect {
	vip, _ := m.table.VIP(c.destination)
	fromMember := slices.ContainsFunc(vip.Stations, func(s table.Station) bool { return s.MAC == senderOf(c.frame) })
	// What has come out of the tunnel has no NIC's MAC.
	if !fromMember && binary.BigEndian.Uint32(c.frame[6:]) != 0 && c.source != c.family.prober() {
		e.Reasons["reserved_ttl"]++
	}
	return e
}

// takes says whether the node takes a packet at a step, and why it otherwise does not.
func (m *model) takes(c modelConnection, step int) (_ bool, miss Reason) {
	service, listed := m.service(c.dialled())
	if !listed {
		service.Target = c.local
	}
	state, secondPass := m.stack.sockets[c.ends], step >= 8
	switch {
	case c.transport == table.UDP && !service.Redirected && !m.stack.udpListeners[service.Target]:
		return false, "miss_no_listener"
	case c.transport == table.UDP:
		return secondPass || m.hasUDPFlow(c), "miss_no_socket"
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

func (m *model) take(c modelConnection) effect {
	if c.transport == table.UDP && !c.isError() {
		return m.takeDatagram(c)
	}
	return taken(c)
}

func (m *model) answerTry(c modelConnection, step int) effect {
	takes, miss := m.takes(c, step)
	switch {
	case takes:
		return m.take(c)
	case isGroup(senderOf(c.frame)):
		return unchanged(drop, c.frame, "drop_bad_sender")
	default:
		return m.turnedAway(c, transmitted(c.sent(m.link().MAC, senderOf(c.frame), c.ttl+16), miss))
	}
}
