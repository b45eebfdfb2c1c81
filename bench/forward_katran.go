package main

import (
	"errors"
	"net/netip"

	"github.com/xdplb/xdplb/loader"
	"github.com/xdplb/xdplb/loader/stopwatch"
)

func (r *forwardRig) katranCases(object, decapObject string) ([]forwardCase, error) {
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
	}, nil}
	tried := []loader.Reason{countedTry}
	cases := []forwardCase{
		{oneFlow, k, forwardFlow, transmit, tried, nil},
		{millionFlows, k, millionSegment, transmit, tried, nil},
		{synFlood, k, floodSegment, transmit, []loader.Reason{countedTry, countedHash}, nil},
		{notForVIP, k, nonVIPSegment, pass, nil, nil},
		{ipv6Flow, k, ipv6Segment, transmit, tried, nil},
	}
	if decapObject == "" {
		return cases, nil
	}

	decap, err := stopwatch.LoadKatranDecap(decapObject)
	if err != nil {
		return nil, err
	}
	r.closers.add(decap.Close)
	backend := &subject{katran, decap, func() (map[loader.Reason]uint64, error) { return map[loader.Reason]uint64{}, nil }, nil}
	return append(cases, forwardCase{unwrapping, backend, forwardFlow, pass, nil, []*subject{k}}), nil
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
