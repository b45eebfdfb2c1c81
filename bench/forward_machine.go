package main

import (
	"errors"

	"github.com/cilium/ebpf"

	"github.com/xdplb/xdplb/loader"
)

// A machine is the two programs of a node in native XDP.
type machine struct{ xdp, tc *subject }

// lastingTraits are those that a dataplane keeps whatever its next table says. Views that agree in them take
// turns on one dataplane, since the verifier is slow.
type lastingTraits struct{ nat, tunnel bool }

type loadedDataplane struct {
	*loader.Dataplane
	xdp, tc *ebpf.Program
	view    forwardView
}

func (r *forwardRig) loadXdplb(view forwardView) (machine, error) {
	traits := lastingTraits{view.nat, view.tunnel != 0}
	if r.loaded[traits] == nil {
		dataplane, err := r.closers.newDataplane(view.table(forwardLink))
		if err != nil {
			return machine{}, err
		}
		xdp, xdpErr := dataplane.LoadXDP(forwardLink)
		tc, tcErr := dataplane.LoadBehindXDP(forwardLink)
		r.closers.add(xdp.Close)
		r.closers.add(tc.Close)
		if err := errors.Join(xdpErr, tcErr); err != nil {
			return machine{}, err
		}
		r.loaded[traits] = &loadedDataplane{dataplane, xdp, tc, view}
	}
	d := r.loaded[traits]
	show := func() error { return d.show(view) }
	return machine{&subject{xdplb, d.xdp, d.tally, show}, &subject{xdplb, d.tc, d.tally, show}}, nil
}

func (d *loadedDataplane) show(view forwardView) error {
	if d.view == view {
		return nil
	}
	d.view = view
	return d.Commit(view.table(forwardLink))
}

func (d *loadedDataplane) tally() (map[loader.Reason]uint64, error) {
	counters, err := d.Counters()
	for _, backend := range counters.Backends {
		counters.Reasons[countedTry] += backend.Packets
		counters.Reasons[countedSYN] += backend.SYNs
		counters.Reasons[countedMiss] += backend.Misses
	}
	return counters.Reasons, err
}
