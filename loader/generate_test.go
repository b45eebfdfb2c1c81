package loader

import (
	"net/netip"
	"slices"
	"strings"

	"github.com/gopacket/gopacket/layers"
	"pgregory.net/rapid"

	"github.com/xdplb/xdplb/loader/table"
)

// A dice draws tables and frames for a segment with that many members, from hostSelf on.
type dice struct {
	*rapid.T
	members int
}

func pick[T any](d dice, label string, choices ...T) T {
	return rapid.SampledFrom(choices).Draw(d.T, label)
}

// rarely is true about one time in eight. Rapid favours the ends of a range, and shrinks towards zero.
func (d dice) rarely(label string) bool { return rapid.IntRange(0, 6).Draw(d.T, label) == 4 }

func (d dice) member() byte {
	return hostSelf + byte(rapid.IntRange(0, d.members-1).Draw(d.T, "member"))
}

// view returns one member's table, with a VIP of each family and no services yet.
func view(self byte, ports table.NATPorts) table.Table {
	t := ipv4.table()
	t.TunnelKeys = tunnelKeys
	t.Self, t.NATPorts, t.VIPs = member(self), ports, append(t.VIPs, ipv6.table().VIPs...)
	t.Links[0].MAC, t.Links[0].IPv4, t.Links[0].IPv6 = mac(self), ipv4.address(self), ipv6.address(self)
	return t
}

// table draws a member's table. It has backends under NAT if there are ports for them.
func (d dice) table(self byte, ports table.NATPorts) table.Table {
	t := view(self, ports)
	var backends []table.Backend
	weights := pick(d, "weights", []table.Weight{0}, []table.Weight{0, 30, 1000})
	for host := byte(hostSelf); host < hostSelf+byte(d.members); host++ {
		roles := []table.Roles{ready, 0, draining, suspect, table.Live | table.MayOwn}
		if ports != (table.NATPorts{}) && host != self {
			roles = append([]table.Roles{underNAT, underNAT | table.MayOwn, table.NAT | table.Fallback}, roles...)
		}
		if role := pick(d, "roles", roles...); role != 0 {
			backends = append(backends, table.Backend{Member: member(host), Roles: role, NATPort: table.FirstNATPort, Weight: pick(d, "weight", weights...)})
		}
	}
	tunnels := rapid.Bool().Draw(d.T, "tunnels")
	for i, f := range families {
		for _, backend := range backends {
			if host := backend.Member.As4()[3]; tunnels && host != self && backend.Roles&table.NAT == 0 {
				station := &t.VIPs[i].Stations[host-hostSelf]
				// The narrow one fits only some of the frames that are drawn.
				station.Address, station.TunnelMTU = pick(d, "outer family", families...).address(host), pick[table.MTU](d, "MTU", 1448, 0, 70)
			}
		}
		t.VIPs[i].Holder = !d.rarely("not the holder")
		t.VIPs[i].Services = d.services(f, backends, ports != (table.NATPorts{}))
	}
	if d.rarely("only TCP") {
		return t.WithoutUDP()
	}
	return t
}

func (d dice) services(f family, backends []table.Backend, translating bool) (services []table.Service) {
	for _, port := range []uint16{listeningPort, closedPort} {
		targets := []netip.AddrPort{f.endpoint(hostVIP, port), f.endpoint(hostSelf, listeningPort), f.endpoint(hostSelf, closedPort)}
		if !d.rarely("unlisted") {
			services = append(services, table.Service{
				Port: port, Backends: backends, Translating: translating, Target: pick(d, "target", targets...),
				Accepting: rapid.Bool().Draw(d.T, "accepting"), Patient: rapid.Bool().Draw(d.T, "patient"), LocalFirst: d.rarely("local first"),
				Passing: pick(d, "passing", false, true, false),
			})
		}
		if !d.rarely("unlisted for UDP") {
			services = append(services, table.Service{
				Port: port, Protocol: table.UDP, Backends: d.udpBackends(backends), Target: pick(d, "target", targets...),
				Accepting: rapid.Bool().Draw(d.T, "accepting"), Patient: rapid.Bool().Draw(d.T, "patient"), Redirected: d.rarely("redirected"),
			})
		}
	}
	return services
}

// udpBackends gives the same members such roles as the planner would.
func (d dice) udpBackends(backends []table.Backend) (placed []table.Backend) {
	taking, seeking := table.Fallback, pick(d, "seeking", true, false, true)
	if slices.ContainsFunc(backends, func(b table.Backend) bool { return b.Roles&table.Ready != 0 }) {
		taking = table.Ready
	}
	for _, backend := range backends {
		roles := backend.Roles &^ table.NAT
		if roles&taking != 0 {
			roles |= table.Taker
		}
		if seeking && roles&table.Live != 0 && !d.rarely("failing") {
			roles |= table.Sought
		}
		placed = append(placed, table.Backend{Member: backend.Member, Roles: roles, Weight: backend.Weight})
	}
	return placed
}

func (d dice) lease() Lease {
	return Lease{ExpiresAt: pick(d, "lease", 0, forever), EchoToken: echoToken, Revision: rapid.Uint64().Draw(d.T, "revision"), Connections: 7}
}

// frame draws a frame that has to do with a member, which has those flows under NAT.
func (d dice) frame(self byte, flows []Flow) []byte {
	f := pick(d, "family", families...)
	var frame []byte
	switch kind := pick(d, "kind", "segment", "flow", "segment", "error", "control", "neighbour", "flow", "wrapped", "wrapped"); {
	case kind == "wrapped":
		frame = d.wrapped(f, self, flows)
	case kind == "neighbour" && f == ipv4:
		frame = arpFrame(pick[uint16](d, "operation", layers.ARPRequest, layers.ARPReply), pick(d, "asker", hostRouter, d.member()),
			pick(d, "sender", f.address(hostRouter), f.address(hostVIP), netip.IPv4Unspecified()),
			pick(d, "receiver", broadcast, mac(self), mac(hostStranger)), table.MAC{}, f.address(pick(d, "target", hostVIP, self)))
	case kind == "neighbour":
		frame = d.address(d.ndp(), self).bytes()
	case kind == "control":
		frame = d.address(d.disguise(d.control(f, self)), self).bytes()
	default:
		frame = d.address(d.disguise(d.connection(f, kind, flows)), self).bytes()
	}
	if d.rarely("unpadded") {
		frame = unpadded(frame)
	}
	return d.mutate(frame)
}

func (d dice) connection(f family, kind string, flows []Flow) packet {
	p := f.segment(firstClientPort+rapid.Uint16Range(0, 5).Draw(d.T, "client port"), pick[uint16](d, "port", listeningPort, closedPort))
	p.seq, p.ackSeq = pick(d, "sequence", 1, rapid.Uint32().Draw(d.T, "any sequence")), pick[uint32](d, "acknowledged", 2, 1, 1<<16+2)
	p.payload = rapid.SliceOfN(rapid.Byte(), 0, 20).Draw(d.T, "payload")
	flags := pick(d, "flags", "S", "A", "SA", "S", "FA", "R", "SR", "")
	p.syn, p.ack, p.rst, p.fin = strings.Contains(flags, "S"), strings.Contains(flags, "A"), strings.Contains(flags, "R"), strings.Contains(flags, "F")

	if (kind != "flow" || len(flows) == 0) && rapid.Bool().Draw(d.T, "UDP") {
		p = p.asUDP().as(pick(d, "piece", whole, whole, firstFragment, laterFragment, whole))
		p.payload = append(p.payload, make([]byte, pick(d, "bulk", 0, 0, 50))...)
	}

	switch {
	case kind == "flow" && len(flows) > 0:
		flow := pick(d, "flow", flows...)
		direction := pick(d, "direction", ends{flow.Backend, flow.Source}, ends{flow.Client, flow.Service})
		p.from, p.to = direction.remote, direction.local
		f, kind = familyOf(p.to.Addr()), pick(d, "kind in the flow", "segment", "segment", "error")
	case d.rarely("forged source"):
		p.from = pick(d, "source", p.to, f.endpoint(d.member(), table.FirstNATPort))
	case d.rarely("path probe"):
		p.from, p.payload = netip.AddrPortFrom(f.prober(), controlPort), d.echo().bytes()
	case d.rarely("for a node"):
		p.to = f.endpoint(d.member(), p.to.Port())
	case d.rarely("reply probe"):
		p.from, p.to, p.payload = p.to, f.endpoint(d.member(), p.to.Port()), d.echo().bytes()
	}
	if kind == "error" {
		about := p
		p = f.icmpError(about, pick[uint8](d, "ICMP type", 3, 2, 11, 12, 8, 127, 128))
		p.to = about.to
	}
	p.ttl = pick(d, "TTL", 64, rapid.Uint8Range(markRouted-1, markMiss+16).Draw(d.T, "mark"), markTry, markMiss, 255)
	return p
}

// wrapped draws a frame for a member that has come through the tunnel. Its stamp is often an earlier one's.
func (d dice) wrapped(f family, self byte, flows []Flow) []byte {
	p, kind := d.connection(f, pick(d, "inner kind", "segment", "segment", "flow", "error"), flows), uint8(wrappedStep)
	if d.rarely("reply") {
		p.from, p.to, kind = p.to, p.from, wrappedReply
	} else if !d.rarely("any TTL") {
		p.ttl = pick[uint8](d, "wrapped mark", markTry, markMiss, markTry+8, markMiss+1)
	}
	if d.rarely("disguised") {
		p = d.disguise(p)
	}
	outer, frame := pick(d, "outer family", families...), padded(unpadded(p.bytes()))
	e := envelope{
		kind: kind, fromMAC: pick(d, "previous hop", mac(hostRouter), mac(d.member()), mac(hostRouter), broadcast), toMAC: mac(self),
		from: outer.address(d.member()), to: outer.address(pick(d, "outer destination", self, self, self, hostVIP)),
		stamp: stamp{pick[uint16](d, "serial", 0, 1), pick[uint32](d, "sender", 1, 2), pick[uint32](d, "epoch", 5, 5, 6, 7)},
	}
	for range pick(d, "envelopes", 1, 1, 1, 1, 2, 1) {
		frame = e.around(frame, pick(d, "key", tunnelKeys[0], tunnelKeys[1], tunnelKeys[0], strangerKey, table.TunnelKey{}, tunnelKeys[0]))
	}
	return frame
}

func (d dice) echo() echo {
	return echo{
		Kind: pick[uint8](d, "kind", 1, 2, 4), Probe: pick(d, "probe", 0, MaxProbes-1, MaxProbes), Token: pick[uint64](d, "token", echoToken, 0),
		SentAt: pick(d, "sent at", 2, 1, 3, forever), Balance: rapid.Uint16().Draw(d.T, "balance"), Instance: 5, Revision: 6, Connections: 8,
	}
}

func (d dice) control(f family, self byte) packet {
	p := f.datagram(pick(d, "to", self, hostVIP, hostStranger), d.echo().bytes())
	p.from = f.endpoint(pick(d, "from", d.member(), hostVIP), pick[uint16](d, "source port", controlPort, 30000))
	if rapid.Bool().Draw(d.T, "beacon") {
		served := pick(d, "family of the VIP", f, ipv4, ipv6).endpoint(hostVIP, pick[uint16](d, "port", listeningPort, closedPort, 0))
		p.toMAC, p.payload = broadcast, beacon(served, 6443)
	}
	return p
}

func (d dice) ndp() packet {
	options := pick(d, "options", macOption(optionSourceMAC, hostRouter), nil, macOption(optionTargetMAC, d.member()))
	p := pick(d, "message", solicitation(hostVIP, options), advertisement(hostRouter, pick[byte](d, "flags", ndpOverride, ndpSolicited), options))
	p.from = pick(d, "source", p.from, netip.AddrPortFrom(netip.IPv6Unspecified(), 0), allNodes)
	p.to = pick(d, "destination", p.to, ipv6.endpoint(hostVIP, 0), allNodes)
	if d.rarely("mapped target") {
		mapped := ipv4.address(hostVIP).As16()
		copy(p.payload[4:], mapped[:])
	}
	return p
}

// disguise adds what hides a packet's ports, or makes its addresses look like others.
func (d dice) disguise(p packet) packet {
	p.options = pick(d, "options", 0, 0, 0, 1, 3, 4, 5, 0)
	if d.rarely("fragment") {
		p.fragment = pick(d, "which", firstFragment, laterFragment)
	}
	if d.rarely("mapped") && p.protocol != layers.IPProtocolICMPv4 {
		p = p.mapped()
	}
	return p
}

func (d dice) address(p packet, self byte) packet {
	if !isGroup(p.toMAC) {
		p.toMAC = mac(self)
	}
	if d.rarely("another receiver") {
		p.toMAC = pick(d, "receiver", mac(d.member()), broadcast, mac(self))
	}
	p.fromMAC = pick(d, "sender", mac(hostRouter), mac(d.member()), mac(d.member()), mac(self), broadcast, mac(hostStranger))
	return p
}

func (d dice) mutate(frame []byte) []byte {
	offset := rapid.IntRange(0, len(frame)-1)
	switch pick(d, "mutation", "", "", "", "bytes", "bit", "cut", "tag", "trailer", "bit", "") {
	case "bytes":
		for range rapid.IntRange(1, 3).Draw(d.T, "count") {
			frame[len(frame)-1-offset.Draw(d.T, "offset from the end")] = rapid.Byte().Draw(d.T, "value")
		}
	case "bit":
		frame[(ethernetSize+offset.Draw(d.T, "offset"))%len(frame)] ^= 1 << rapid.IntRange(0, 7).Draw(d.T, "bit")
	case "cut":
		return frame[:max(ethernetSize, len(frame)-offset.Draw(d.T, "bytes cut"))]
	case "tag":
		return tagged(frame)
	case "trailer":
		return slices.Concat(frame, rapid.SliceOfN(rapid.Byte(), 1, 9).Draw(d.T, "trailer"))
	}
	return frame
}
