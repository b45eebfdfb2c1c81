package main

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"

	"github.com/xdplb/xdplb/bench/report"
	"github.com/xdplb/xdplb/loader"
	"github.com/xdplb/xdplb/loader/stopwatch"
	"github.com/xdplb/xdplb/loader/table"
)

const (
	oneFlow             report.Measure = "one established flow"
	millionFlows        report.Measure = "1M flows"
	manyBackends        report.Measure = "1M flows, 63 backends"
	manyServices        report.Measure = "1M flows, 64 services"
	synFlood            report.Measure = "SYN flood"
	notForVIP           report.Measure = "not for a VIP"
	ipv6Flow            report.Measure = "one IPv6 flow"
	wrappedFlow         report.Measure = "wrapped, one flow"
	wrappedMillion      report.Measure = "wrapped, 1M flows"
	natRequest          report.Measure = "NAT, to the backend"
	natReply            report.Measure = "NAT, to the client"
	ownerLookup         report.Measure = "owner takes a try"
	backendMiss         report.Measure = "backend sends a miss"
	walkOn              report.Measure = "holder walks on after a miss"
	hintedFlow          report.Measure = "one flow off its first choice"
	udpFlow             report.Measure = "one UDP flow"
	unwrapping          report.Measure = "owner unwraps and takes a try"
	udpOwner            report.Measure = "owner takes a UDP try"
	steeredOwner        report.Measure = "owner takes a try for a target port"
	translatedOwner     report.Measure = "the same, translated by netfilter"
	ownSegment          report.Measure = "holder keeps a segment of its own"
	ownerBurst          report.Measure = "owner takes a try of a burst"
	unwrappingBurst     report.Measure = "owner unwraps and takes one of a burst"
	behindXDP           report.Measure = "tc behind XDP, on the owner"
	udpBehindXDP        report.Measure = "tc behind XDP, for UDP"
	steeredBehindXDP    report.Measure = "tc behind XDP, for a target port"
	translatedBehindXDP report.Measure = "tc behind XDP, for a translated port"
	wrapperCost         report.Measure = "subtracted: wrapper and empty program"

	countedTry  loader.Reason = "sent to a backend"
	countedSYN  loader.Reason = "SYN sent to a backend"
	countedMiss loader.Reason = "miss from a backend"
	countedHash loader.Reason = "not in the connection table"
)

var (
	plainView  = forwardView{vip: forwardVIP4, services: 1, backends: 3}
	tunnelView = forwardView{vip: forwardVIP4, services: 1, backends: 3, tunnel: 1448}
	variedView = forwardView{vip: forwardVIP4, services: 1, backends: 3, variety: true}

	millionSegment = forwardFlow.with(func(s *forwardSegment) { s.manyFlows = true })
	floodSegment   = millionSegment.with(func(s *forwardSegment) { s.syn, s.ack = true, false })
	nonVIPSegment  = forwardFlow.with(func(s *forwardSegment) { s.to = netip.AddrPortFrom(forwardVIP4.Next(), forwardPort) })
	burstSegment   = forwardFlow.with(func(s *forwardSegment) { s.burst = true })
	udpDatagram    = forwardFlow.with(func(s *forwardSegment) { s.udp = true })
	steeredFlow    = forwardFlow.between(20001, steeredPort)
	translatedFlow = forwardFlow.between(20002, translatedPort)
	ipv6Segment    = forwardFlow.with(func(s *forwardSegment) { s.from, s.to = forwardClient6, netip.AddrPortFrom(forwardVIP6, forwardPort) })
)

// A forwardCase is a kind of packet, and the path that every one of them must take.
type forwardCase struct {
	measure report.Measure
	subject *subject
	segment forwardSegment
	verdict stopwatch.Verdict
	counted []loader.Reason // each once for every packet, and nothing else
	after   []*subject      // which the segment has passed before
}

const transmit, pass = stopwatch.Transmit, stopwatch.Pass

func (r *forwardRig) xdplbCases() ([]forwardCase, error) {
	holders, err := r.holderCases()
	if err != nil {
		return nil, err
	}
	owners, err := r.ownerCases()
	return append(holders, owners...), err
}

func (r *forwardRig) holderCases() ([]forwardCase, error) {
	plain, err1 := r.loadXdplb(plainView)
	wide, err2 := r.loadXdplb(forwardView{vip: forwardVIP4, services: 1, backends: 63})
	busy, err3 := r.loadXdplb(forwardView{vip: forwardVIP4, services: 64, backends: 3})
	ipv6, err4 := r.loadXdplb(forwardView{vip: forwardVIP6, services: 1, backends: 3})
	nat, err5 := r.loadXdplb(forwardView{vip: forwardVIP4, services: 1, backends: 3, nat: true})
	wrapping, err6 := r.loadXdplb(tunnelView)
	varied, err7 := r.loadXdplb(variedView)
	if err := errors.Join(err1, err2, err3, err4, err5, err6, err7); err != nil {
		return nil, err
	}
	reply, err := r.openNATFlow(nat.xdp)
	if err != nil {
		return nil, err
	}
	// A miss counts only from the flow's first choice, which the dataplane is asked for. It leaves a hint.
	displaced := forwardFlow.between(20003, forwardPort)
	first, err := r.runOnce(plain.xdp, displaced.stream())
	if err != nil {
		return nil, err
	}
	miss := displaced.with(func(s *forwardSegment) { s.ttl, s.sender = forwardMiss, table.MAC(first) })
	hinted := *plain.xdp
	hinted.prepare = func() error {
		_, err := r.runOnce(plain.xdp, miss.stream())
		return err
	}

	sends := func(measure report.Measure, holder machine, segment forwardSegment, counted ...loader.Reason) forwardCase {
		return forwardCase{measure: measure, subject: holder.xdp, segment: segment, verdict: transmit, counted: counted}
	}
	unknownTry := forwardFlow.between(1, forwardPort).with(func(s *forwardSegment) { s.ttl, s.sender = forwardTry, forwardMAC(2) })
	return []forwardCase{
		sends(oneFlow, plain, forwardFlow, countedTry),
		sends(millionFlows, plain, millionSegment, countedTry),
		sends(manyBackends, wide, millionSegment, countedTry),
		sends(manyServices, busy, millionSegment.with(func(s *forwardSegment) { s.manyPorts = true }), countedTry),
		sends(synFlood, plain, floodSegment, countedTry, countedSYN),
		{measure: notForVIP, subject: plain.xdp, segment: nonVIPSegment, verdict: pass},
		sends(ipv6Flow, ipv6, ipv6Segment, countedTry),
		sends(hintedFlow, machine{xdp: &hinted}, displaced, countedTry, loader.ReasonHinted),
		sends(udpFlow, varied, udpDatagram, countedTry),
		sends(wrappedFlow, wrapping, forwardFlow, countedTry, "wrapped"),
		sends(wrappedMillion, wrapping, millionSegment, countedTry, "wrapped"),
		sends(natRequest, nat, forwardFlow, countedTry),
		sends(natReply, nat, reply, "nat_returned"),
		sends(backendMiss, plain, unknownTry, "miss_no_socket"),
		sends(walkOn, plain, miss, countedMiss, countedTry),
	}, nil
}

// ownerCases has a real holder send each segment to its only backend, whose two programs are timed.
func (r *forwardRig) ownerCases() (cases []forwardCase, err error) {
	type flow struct {
		xdp, tc report.Measure // The second is empty where tc does as for the first flow.
		segment forwardSegment
		counted []loader.Reason
	}
	const delivered = "delivered"
	for view, flows := range map[forwardView][]flow{
		tunnelView: {
			{unwrapping, "", forwardFlow, []loader.Reason{delivered, "unwrapped"}},
			{unwrappingBurst, "", burstSegment, []loader.Reason{delivered, "unwrapped"}},
		},
		variedView: {
			{ownerLookup, behindXDP, forwardFlow, []loader.Reason{delivered}},
			{ownerBurst, "", burstSegment, []loader.Reason{delivered}},
			{udpOwner, udpBehindXDP, udpDatagram, []loader.Reason{delivered}},
			{steeredOwner, steeredBehindXDP, steeredFlow, []loader.Reason{delivered}},
			{translatedOwner, translatedBehindXDP, translatedFlow, []loader.Reason{delivered, "found_in_conntrack"}},
		},
	} {
		view.backends = 1
		holder, holderErr := r.loadXdplb(view)
		view.self = 1
		owner, ownerErr := r.loadXdplb(view)
		if err := errors.Join(holderErr, ownerErr); err != nil {
			return nil, err
		}
		if view.variety {
			own := forwardFlow.with(func(s *forwardSegment) { s.atOwner = true })
			cases = append(cases, forwardCase{ownSegment, owner.xdp, own, pass, []loader.Reason{countedTry, delivered}, nil})
		}
		for _, f := range flows {
			cases = append(cases, forwardCase{f.xdp, owner.xdp, f.segment, pass, f.counted, []*subject{holder.xdp}})
			if f.tc != "" {
				cases = append(cases, forwardCase{f.tc, owner.tc, f.segment, stopwatch.Continue, nil, []*subject{holder.xdp, owner.xdp}})
			}
		}
	}
	return cases, nil
}

// openNATFlow plays forwardFlow's handshake, and returns a later segment from its backend. The view
// lets no segment but a SYN walk to a backend, so one that is counted as sent has been translated.
func (r *forwardRig) openNATFlow(nat *subject) (reply forwardSegment, err error) {
	syn, err := r.watch.Time(nat.program, forwardFlow.with(func(s *forwardSegment) { s.syn, s.ack = true, false }).stream(), 1)
	if err != nil {
		return reply, err
	}
	endpoint := func(address, port int) netip.AddrPort {
		return netip.AddrPortFrom(netip.AddrFrom4([4]byte(syn.Frame[address:])), binary.BigEndian.Uint16(syn.Frame[port:]))
	}
	reply = forwardSegment{
		sender: table.MAC(syn.Frame), ttl: 64, ack: true,
		from: endpoint(destinationAddressAt, destinationPortAt), to: endpoint(sourceAddressAt, sourcePortAt),
	}
	if reply.to.Addr() != forwardHost(1) {
		return reply, fmt.Errorf("a SYN under NAT left from %s", reply.to)
	}
	_, err = r.watch.Time(nat.program, reply.with(func(s *forwardSegment) { s.syn = true }).stream(), 1)
	return reply, err
}
