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
	oneFlow        report.Measure = "one established flow"
	millionFlows   report.Measure = "1M flows"
	manyBackends   report.Measure = "1M flows, 63 backends"
	manyServices   report.Measure = "1M flows, 64 services"
	synFlood       report.Measure = "SYN flood"
	notForVIP      report.Measure = "not for a VIP"
	ipv6Flow       report.Measure = "one IPv6 flow"
	wrappedFlow    report.Measure = "wrapped, one flow"
	wrappedMillion report.Measure = "wrapped, 1M flows"
	natRequest     report.Measure = "NAT, to the backend"
	natReply       report.Measure = "NAT, to the client"
	ownerLookup    report.Measure = "owner takes a try"
	backendMiss    report.Measure = "backend sends a miss"
	walkOn         report.Measure = "holder walks on after a miss"
	hintedFlow     report.Measure = "one flow off its first choice"
	wrapperCost    report.Measure = "subtracted: wrapper and empty program"

	countedTry  loader.Reason = "sent to a backend"
	countedSYN  loader.Reason = "SYN sent to a backend"
	countedMiss loader.Reason = "miss from a backend"
	countedHash loader.Reason = "not in the connection table"
)

var (
	plainView = forwardView{vip: forwardVIP4, services: 1, backends: 3}

	millionSegment = forwardFlow.with(func(s *forwardSegment) { s.manyFlows = true })
	floodSegment   = millionSegment.with(func(s *forwardSegment) { s.syn, s.ack = true, false })
	nonVIPSegment  = forwardFlow.with(func(s *forwardSegment) { s.to = netip.AddrPortFrom(forwardVIP4.Next(), forwardPort) })
	ipv6Segment    = forwardFlow.with(func(s *forwardSegment) { s.from, s.to = forwardClient6, netip.AddrPortFrom(forwardVIP6, forwardPort) })
)

// A forwardCase is a kind of packet, and the path that every one of them must take.
type forwardCase struct {
	measure report.Measure
	subject *subject
	segment forwardSegment
	verdict stopwatch.Verdict
	counted []loader.Reason // each once for every packet, and nothing else
}

func (r *forwardRig) xdplbCases() ([]forwardCase, error) {
	plain, err1 := r.loadXdplb(plainView)
	wide, err2 := r.loadXdplb(forwardView{vip: forwardVIP4, services: 1, backends: 63})
	busy, err3 := r.loadXdplb(forwardView{vip: forwardVIP4, services: 64, backends: 3})
	ipv6, err4 := r.loadXdplb(forwardView{vip: forwardVIP6, services: 1, backends: 3})
	nat, err5 := r.loadXdplb(forwardView{vip: forwardVIP4, services: 1, backends: 3, nat: true})
	wrapping, err6 := r.loadXdplb(forwardView{vip: forwardVIP4, services: 1, backends: 3, tunnel: 1448})
	walking, err7 := r.loadXdplb(plainView) // Its hint would take the others' flow off the shortcut.
	if err := errors.Join(err1, err2, err3, err4, err5, err6, err7); err != nil {
		return nil, err
	}
	reply, err := r.openNATFlow(nat)
	if err != nil {
		return nil, err
	}
	// A miss counts only from the flow's first choice, which the dataplane is asked for.
	first, err := r.watch.Time(plain.program, forwardFlow.stream(), 1)
	if err != nil {
		return nil, err
	}

	try := forwardFlow.with(func(s *forwardSegment) { s.ttl, s.sender = forwardTry, forwardMAC(2) })
	unknownTry := try.with(func(s *forwardSegment) { s.from = netip.AddrPortFrom(s.from.Addr(), 1) })
	miss := forwardFlow.with(func(s *forwardSegment) { s.ttl, s.sender = forwardMiss, table.MAC(first.Frame) })
	if _, err := r.watch.Time(walking.program, miss.stream(), 1); err != nil {
		return nil, err
	}

	const transmit, pass = stopwatch.Transmit, stopwatch.Pass
	tried, wrapped := []loader.Reason{countedTry}, []loader.Reason{countedTry, "wrapped"}
	return []forwardCase{
		{oneFlow, plain, forwardFlow, transmit, tried},
		{millionFlows, plain, millionSegment, transmit, tried},
		{manyBackends, wide, millionSegment, transmit, tried},
		{manyServices, busy, millionSegment.with(func(s *forwardSegment) { s.manyPorts = true }), transmit, tried},
		{synFlood, plain, floodSegment, transmit, []loader.Reason{countedTry, countedSYN}},
		{notForVIP, plain, nonVIPSegment, pass, nil},
		{ipv6Flow, ipv6, ipv6Segment, transmit, tried},
		{wrappedFlow, wrapping, forwardFlow, transmit, wrapped},
		{wrappedMillion, wrapping, millionSegment, transmit, wrapped},
		{natRequest, nat, forwardFlow, transmit, tried},
		{natReply, nat, reply, transmit, []loader.Reason{"nat_returned"}},
		{ownerLookup, plain, try, pass, []loader.Reason{"delivered"}},
		{backendMiss, plain, unknownTry, transmit, []loader.Reason{"miss_no_socket"}},
		{walkOn, walking, miss, transmit, []loader.Reason{countedMiss, countedTry}},
		{hintedFlow, walking, forwardFlow, transmit, []loader.Reason{countedTry, loader.ReasonHinted}},
	}, nil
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

func (r *forwardRig) katranCases(object string) ([]forwardCase, error) {
	balancer, err := stopwatch.LoadKatran(object)
	if err != nil {
		return nil, err
	}
	r.closers.add(func() error { balancer.Close(); return nil })
	if err := errors.Join(
		balancer.AddVIP(forwardFlow.to, []netip.Addr{forwardHost(2), forwardHost(3), forwardHost(4)}),
		balancer.AddVIP(ipv6Segment.to, []netip.Addr{forwardVIP6.Next(), forwardVIP6.Next().Next(), forwardVIP6.Prev()}),
		r.teachFlows(balancer),
	); err != nil {
		return nil, err
	}

	k := &subject{katran, balancer.Program, func() (map[loader.Reason]uint64, error) {
		counters, err := balancer.Counters()
		return map[loader.Reason]uint64{countedTry: counters.Forwarded, countedHash: counters.Hashed}, err
	}}
	tried := []loader.Reason{countedTry}
	return []forwardCase{
		{oneFlow, k, forwardFlow, stopwatch.Transmit, tried},
		{millionFlows, k, millionSegment, stopwatch.Transmit, tried},
		{synFlood, k, floodSegment, stopwatch.Transmit, []loader.Reason{countedTry, countedHash}},
		{notForVIP, k, nonVIPSegment, stopwatch.Pass, nil},
		{ipv6Flow, k, ipv6Segment, stopwatch.Transmit, tried},
	}, nil
}

// teachFlows puts every established flow in Katran's connection table, in laps too short to be a flood.
func (r *forwardRig) teachFlows(balancer *stopwatch.Katran) error {
	const lap = 1 << 15
	streams := []stopwatch.Stream{ipv6Segment.stream()}
	for range manyFlows / lap {
		every := millionSegment.stream()
		every.InOrder = true
		streams = append(streams, every)
	}
	for _, stream := range streams {
		_, err := r.watch.Time(balancer.Program, stream, lap)
		if err := errors.Join(err, balancer.ForgetFlood()); err != nil {
			return err
		}
	}
	return nil
}
