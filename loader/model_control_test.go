package loader

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"net/netip"
	"slices"

	"github.com/gopacket/gopacket/layers"

	"github.com/xdplb/xdplb/loader/table"
)

const udpSize, echoSize, beaconSize = 8, 48, 28

func (m *model) handleUDP(ip modelIP) effect {
	carries := func(size int) bool { return ip.holds(udpSize+size) && int(ip.word(4)) >= udpSize+size }
	if !carries(beaconSize) || ip.fragment || ip.word(2) != controlPort || !bytes.HasPrefix(ip.frame[ip.body+udpSize:], controlMagic) {
		return unchanged(pass, ip.frame)
	}
	switch kind := ip.frame[ip.body+udpSize+4]; {
	case kind == 3:
		m.noteHeir(ip, ip.frame[ip.body+udpSize:])
	case !carries(echoSize) || receiverOf(ip.frame) != m.link().MAC || !m.isLocal(ip.destination):
	case kind == 1:
		return m.answerEcho(ip)
	case kind == 2:
		return m.recordEcho(ip.frame, ip.body+udpSize)
	}
	return unchanged(pass, ip.frame)
}

func (m *model) noteHeir(ip modelIP, beacon []byte) {
	vip := readAddress(beacon[12:28]).Unmap()
	served := netip.AddrPortFrom(vip, binary.BigEndian.Uint16(beacon[8:]))
	listed := m.lists(table.TCP.At(served))
	linkLocal := ip.family == ipv6 && netip.MustParsePrefix("fe80::/10").Contains(ip.source)
	if listed && !m.hasAgent() && isGroup(receiverOf(ip.frame)) && vip.Is4() == (ip.family == ipv4) && !linkLocal {
		m.records.Heirs[served] = netip.AddrPortFrom(ip.source, binary.BigEndian.Uint16(beacon[10:]))
	}
}

func (m *model) answerEcho(ip modelIP) effect {
	if isGroup(senderOf(ip.frame)) {
		return unchanged(drop, ip.frame, "echo_rejected")
	}
	asker, self, start := senderOf(ip.frame), m.link().MAC, ip.body+udpSize
	output := slices.Concat(asker[:], self[:], ip.frame[12:])
	copy(output[ip.addresses.from:], slices.Concat(ip.destination.AsSlice(), ip.source.AsSlice()))
	must(binary.Encode(output[ip.body:], binary.BigEndian, []uint16{controlPort, ip.word(0)}))

	reply := readEcho(ip.frame[start:])
	reply.Kind, reply.AgentPresent, reply.Instance = 2, m.hasAgent(), uint64(m.instance)
	reply.Revision, reply.Connections, reply.Balance = m.lease.Revision, m.lease.Connections, 0
	payload := span{start, start + echoSize}
	copy(output[start:], reply.bytes())
	reply.Balance = cmp.Or(difference(sumOf(ip.frame, payload), sumOf(output, payload)), checksumModulus)
	copy(output[start:], reply.bytes())
	return transmitted(output, "echo_answered")
}

func readEcho(payload []byte) (e echo) {
	must(binary.Decode(payload[len(controlMagic):], binary.BigEndian, &e))
	return e
}

func (m *model) recordEcho(frame []byte, start int) effect {
	if len(frame) < start+echoSize {
		return unchanged(pass, frame)
	}
	e := readEcho(frame[start:])
	if e.Token != m.lease.EchoToken || e.Probe >= 4096 || e.SentAt <= m.records.Echoes[e.Probe].SentAt || e.SentAt > Now() {
		return unchanged(drop, frame, "echo_rejected")
	}
	m.records.Echoes[e.Probe] = EchoReply{
		SentAt: e.SentAt, Instance: table.Instance(e.Instance), Revision: e.Revision, AgentPresent: e.AgentPresent, Connections: e.Connections,
	}
	return unchanged(drop, frame)
}

func (m *model) noteRival(frame []byte, vip netip.Addr, claimant table.MAC) effect {
	if claimant == m.link().MAC {
		return unchanged(pass, frame)
	}
	m.records.Rivals[vip] = Rival{MAC: claimant, Yielded: !m.hasAgent()}
	return unchanged(pass, frame, "rival_claim")
}

// answerNeighbour sends the answer to a question for an address, if this node is the one to.
func (m *model) answerNeighbour(question []byte, target netip.Addr, asker table.MAC, answer []byte) effect {
	switch vip, isVIP := m.table.VIP(target); {
	case !isVIP || receiverOf(question) != m.link().MAC && !isGroup(receiverOf(question)):
		return unchanged(pass, question)
	case !vip.Holder || m.records.Rivals[target].Yielded || isGroup(asker):
		return unchanged(drop, question, "neighbour_ignored")
	default:
		return transmitted(slices.Concat(answer, question[len(answer):]), "neighbour_answered")
	}
}

func (m *model) handleARP(frame []byte) effect {
	ethernetAndIPv4, arp := []byte{0, 1, 8, 0, 6, 4}, frame[ethernetSize:]
	if len(arp) < 28 || !bytes.HasPrefix(arp, ethernetAndIPv4) {
		return unchanged(pass, frame)
	}
	asker, sender, target, self := table.MAC(arp[8:]), arp[14:18], arp[24:28], m.link().MAC
	switch {
	case m.isVIP(readAddress(sender)):
		return m.noteRival(frame, readAddress(sender), asker)
	case binary.BigEndian.Uint16(arp[6:]) != layers.ARPRequest:
		return unchanged(pass, frame)
	}
	answer := slices.Concat(asker[:], self[:], frame[12:14], ethernetAndIPv4, []byte{0, layers.ARPReply}, self[:], target, asker[:], sender)
	return m.answerNeighbour(frame, readAddress(target), asker, answer)
}

func (ip modelIP) isNDP() bool {
	return ip.family == ipv6 && ip.protocol == layers.IPProtocolICMPv6 && ip.ttl == 255 && ip.holds(24) &&
		(ip.word(0) == ndpSolicitation<<8 || ip.word(0) == ndpAdvertisement<<8)
}

func (m *model) handleNDP(ip modelIP) effect {
	frame, message := ip.frame, ip.frame[ip.body:]
	target, length := readAddress(message[8:24]), ip.declaredEnd()-ip.body
	hasOption, multicast := length >= 32, netip.MustParsePrefix("ff00::/8")
	if !m.isVIP(target) || length < 24 || hasOption && !ip.holds(32) || multicast.Contains(ip.source) {
		return unchanged(pass, frame)
	}

	if message[0] == ndpAdvertisement {
		switch {
		case message[4]&ndpSolicited != 0 && multicast.Contains(ip.destination):
			return unchanged(pass, frame)
		case hasOption && message[24] == optionTargetMAC && message[25] == 1:
			return m.noteRival(frame, target, table.MAC(message[26:]))
		default:
			return m.noteRival(frame, target, senderOf(frame))
		}
	}

	answer := packet{
		fromMAC: m.link().MAC, toMAC: senderOf(frame), from: netip.AddrPortFrom(target, 0), to: netip.AddrPortFrom(ip.source, 0),
		ttl: 255, protocol: layers.IPProtocolICMPv6, icmp: [2]uint8{ndpAdvertisement},
		payload: slices.Concat([]byte{ndpSolicited, 0, 0, 0}, target.AsSlice()),
	}
	if ip.source.IsUnspecified() {
		if !netip.MustParsePrefix("ff02::1:ff00:0/104").Contains(ip.destination) {
			return unchanged(pass, frame)
		}
		answer.to, answer.toMAC, answer.payload[0] = allNodes, allNodesMAC, 0
	}
	if hasOption {
		answer.payload = slices.Concat(answer.payload, []byte{optionTargetMAC, 1}, answer.fromMAC[:])
		answer.payload[0] |= ndpOverride
	}
	output := answer.bytes()
	copy(output[ip.start:], frame[ip.start:][:4]) // The traffic class and flow label stay.
	return m.answerNeighbour(frame, target, senderOf(frame), output)
}
