package simulation

import (
	"fmt"
	"slices"
	"time"

	"github.com/xdplb/xdplb/loader/table"
)

// A flow is a UDP client that goes on sending, whatever becomes of its datagrams.
type flow struct {
	connection
	interval time.Duration
}

// isBusy reports whether it also tries every table and cache, however brief.
func (f *flow) isBusy() bool { return f.interval <= time.Second }

func (w *world) openFlows(port table.PortID, count int, interval time.Duration) {
	for range count {
		f := &flow{connection{client: pick(w, w.clients...), vip: w.focus, port: port, hash: w.random.Uint64()}, interval}
		w.flows = append(w.flows, f)
		var tick func()
		tick = func() {
			if slices.Contains(w.flows, f) {
				w.sendDatagram(f)
				w.after(interval, tick)
			}
		}
		tick()
	}
}

// sendDatagram judges one that is refused, or taken by another, while the flow's backend is healthy.
func (w *world) sendDatagram(f *flow) outcome {
	before := f.connection
	result, at := w.transmit(&f.connection)
	moved := f.owner != before.owner
	if moved {
		f.openedAt = w.now
	}
	if before.owner == nil {
		return result
	}
	if moved {
		w.moves++
	}
	if (moved || result == reset) && before.hasHealthyBackend() {
		w.judge(&before, f.enteredBy, w.excuseForMove(&before, f, at))
	}
	return result
}

// hasHealthyBackend is false too once the backend's node has been told to leave the service.
func (c *connection) hasHealthyBackend() bool {
	k := c.owner
	_, configured := k.serviceConfig(c.vip, c.port)
	return k.runs() && k.backends[c.port].healthy() && k.routes[c.vip] && configured
}

// checkFlowsHaveLeft finds a flow that a backend keeps though its agent sees it fail, and the holder's own would do.
func (w *world) checkFlowsHaveLeft(v vip) error {
	holder, _ := w.soleHolder(v)
	if holder == nil || !holder.member() || holder.drained {
		return nil
	}
	for _, f := range those(w.flows, func(f *flow) bool { return f.vip == v }) {
		_, configured := holder.serviceConfig(v, f.port)
		if !configured || !holder.kernel.backends[f.port].healthy() || w.sendDatagram(f) != taken {
			continue
		}
		if f.owner.member() && !f.owner.backends[f.port].healthy() {
			return fmt.Errorf("%s keeps a flow to %s, though its check fails", f.owner.name, f.service())
		}
	}
	return nil
}

// expectFlowsOn has each flow send a datagram, which must be answered.
func (w *world) expectFlowsOn(want []string) error {
	var answered []*connection
	for _, f := range those(w.flows, func(f *flow) bool { return f.vip == w.focus }) {
		if w.sendDatagram(f) != taken {
			return fmt.Errorf("a datagram to %s is not answered", f.service())
		}
		answered = append(answered, &f.connection)
	}
	return same("the flows are on", w.owners(answered), want)
}
