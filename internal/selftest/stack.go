package selftest

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"net/netip"
	"slices"
	"time"

	"github.com/xdplb/xdplb/control/frame"
	"github.com/xdplb/xdplb/control/host"
	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/control/sockets"
	"github.com/xdplb/xdplb/internal/netfilter"
	"github.com/xdplb/xdplb/loader"
)

// routeOnLink is that of an answer that goes straight to its client, by the VIP's interface.
const routeOnLink plan.Route = "directly"

// patience is how long each attempt waits. The stack usually answers within the call that gives it the SYN.
var patience = []time.Duration{0, 10 * time.Millisecond, 60 * time.Millisecond}

const lastPatience = 180 * time.Millisecond

// A hostStack is this node's kernel.
type hostStack struct {
	*loader.Dataplane
	injector *loader.Injector // nil until needed
	answers  netfilter.Answers
	lastID   netfilter.TestID
}

func newHostStack(dataplane *loader.Dataplane) *hostStack {
	return &hostStack{Dataplane: dataplane, lastID: netfilter.TestID(rand.Uint32())}
}

// close leaves the dataplane to its owner.
func (h *hostStack) close() {
	h.answers.Close()
	if h.injector != nil {
		_ = h.injector.Close() // It only closes a descriptor.
	}
}

func (*hostStack) listeningPorts() ([]uint16, error) {
	listeners, err := sockets.ReadListeners()
	return slices.Collect(maps.Keys(listeners)), err
}

func (h *hostStack) put(ctx context.Context, probes map[plan.Probe]host.Site) (_ outcomes, err error) {
	// Without the table, the answers would go out to the machines whose addresses the probes borrow.
	if err := h.answers.Ready(); err != nil {
		return nil, err
	}
	if h.injector == nil {
		if h.injector, err = loader.NewInjector(); err != nil {
			return nil, err
		}
	}

	found, pending := outcomes{}, maps.Clone(probes)
	for _, wait := range patience {
		if err := h.attempt(ctx, pending, wait, found); err != nil {
			return nil, err
		}
		maps.DeleteFunc(pending, func(probe plan.Probe, _ host.Site) bool { return !found[probe].failed() })
		if len(pending) == 0 {
			return found, nil
		}
	}
	return found, h.confirm(ctx, pending, found)
}

// confirm makes the last attempt, and reports an error if anything but a fault could explain a missing answer.
func (h *hostStack) confirm(ctx context.Context, probes map[plan.Probe]host.Site, found outcomes) error {
	// A table that is put back during the attempt has noted nothing, so to verify it afterwards is not enough.
	if err := h.answers.Verify(); err != nil {
		return err
	}
	before, err := readOverflows()
	if err != nil {
		return err
	}
	if err := h.attempt(ctx, probes, lastPatience, found); err != nil {
		return err
	}
	after, err := readOverflows()
	if err != nil {
		return err
	}
	for probe := range probes {
		switch {
		case found[probe].obstacle != plan.ObstacleFirewall:
		case !host.HasRoute(probe.To.VIP, probe.From):
			found[probe] = outcome{obstacle: plan.ObstacleNoRoute}
		case after != before:
			return errors.New("a listener's queue is full, as in a flood")
		}
	}
	return h.answers.Verify()
}

// attempt sends each probe. A SYN is followed by the reset that frees what the stack and conntrack keep for it.
func (h *hostStack) attempt(ctx context.Context, probes map[plan.Probe]host.Site, wait time.Duration, found outcomes) (err error) {
	ids := make(map[plan.Probe]netfilter.TestID, len(probes))
	defer func() {
		for probe, id := range ids {
			if !probe.To.IsUDP() {
				err = errors.Join(err, h.inject(probes[probe], probe, segmentOf(probe, frame.RST, id.Acknowledgement())))
			}
		}
	}()
	for probe, site := range probes {
		h.lastID++
		ids[probe] = h.lastID
		if err := h.inject(site, probe, opening(probe, h.lastID)); err != nil {
			return err
		}
	}
	if wait > 0 {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(wait):
		}
	}

	exits, err := h.answers.Read()
	if err != nil {
		return err
	}
	for probe, id := range ids {
		found[probe] = outcome{obstacle: plan.ObstacleFirewall}
		if exit, answered := exits[id]; answered {
			found[probe] = outcomeOf(exit, probe, probes[probe])
		}
	}
	return nil
}

func opening(probe plan.Probe, id netfilter.TestID) []byte {
	if probe.To.IsUDP() {
		return frame.UDP(netip.AddrPortFrom(probe.From, loader.SelfTestPort), probe.To.AddrPort(), id.Payload())
	}
	return segmentOf(probe, frame.SYN, id.Acknowledgement()-1)
}

// segmentOf has a try's TTL, so that the dataplane sends it to no other node.
func segmentOf(probe plan.Probe, flags frame.TCPFlags, sequence uint32) []byte {
	return frame.NumberedTCP(netip.AddrPortFrom(probe.From, loader.SelfTestPort), probe.To.AddrPort(), flags, frame.FirstTry, sequence)
}

func (h *hostStack) inject(site host.Site, probe plan.Probe, packet []byte) error {
	return h.injector.Inject(site.Link.Index, frame.Ethernet(site.Link.MAC, site.Link.MAC, frame.TypeOf(probe.From), packet))
}

func outcomeOf(exit netfilter.Exit, probe plan.Probe, site host.Site) outcome {
	switch {
	case probe.To.IsUDP(), exit.NextHop == probe.From && exit.Interface == site.Interface.Name:
		return outcome{route: routeOnLink}
	case exit.NextHop == probe.From:
		return outcome{route: plan.Route("out of " + exit.Interface)}
	}
	result := outcome{route: plan.Route(fmt.Sprint("via ", exit.NextHop))}
	if host.IsSilentNeighbour(exit.Interface, exit.NextHop) {
		result.obstacle = plan.ObstacleDeadGateway
	}
	return result
}
