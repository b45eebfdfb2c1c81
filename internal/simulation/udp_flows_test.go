package simulation

import (
	"net/netip"
	"slices"

	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/loader/table"
)

// A flowNote is an entry of bpf/udp_flows.h. None is ever crowded out.
type flowNote struct {
	keeper             *kernel
	service            table.ServiceID
	seenAt             moment
	lasting, displaced bool
}

func (n *flowNote) expired() bool { return n.keeper.world.now-n.seenAt > table.UDPFlowLifetime }

// noteOn returns nil for a flow that it does not remember.
func (k *kernel) noteOn(c *connection) *flowNote {
	for _, note := range c.notes {
		if note.keeper == k && !note.expired() {
			return note
		}
	}
	return nil
}

func (k *kernel) remembers(c *connection) bool { return k.noteOn(c) != nil }

// noteFlow is take_udp in bpf/walk.h.
func (m *machine) noteFlow(c *connection) {
	k := m.kernel
	note := k.noteOn(c)
	if note == nil {
		c.notes = append(c.notes, &flowNote{keeper: k, service: c.service(), seenAt: m.world.now})
		return
	}
	if !note.lasting {
		k.lastingFlows = append(k.lastingFlows, note)
	}
	note.seenAt, note.lasting, note.displaced = m.world.now, true, !m.isFirstTaker(c)
}

func (m *machine) isFirstTaker(c *connection) bool {
	service, _ := m.entry(c.vip).ServiceOn(c.port)
	row := rowOf(service.Backends, c.hash, make([]table.Backend, 0, 2*table.RowLength))
	first := slices.IndexFunc(row, func(b table.Backend) bool { return b.Roles&table.Taker != 0 })
	return first >= 0 && row[first].Member == m.kernel.table.Self
}

// countFlows is loader/udp_flows.go.
func (k *kernel) countFlows() map[netip.AddrPort]plan.UDPFlows {
	k.lastingFlows = slices.DeleteFunc(k.lastingFlows, (*flowNote).expired)
	counts := map[netip.AddrPort]plan.UDPFlows{}
	for _, note := range k.lastingFlows {
		count := counts[note.service.AddrPort()]
		count.Open++
		if note.displaced {
			count.Displaced++
		}
		counts[note.service.AddrPort()] = count
	}
	return counts
}
