package simulation

import (
	"net/netip"

	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/loader/table"
)

// These are the reasons, beside those for a reset, for which a flow may leave a healthy backend.
const (
	// The node has just missed the backend's echoes or has had none yet, or the two were apart, or only NAT led there.
	excuseOutOfReach excuse = "out-of-reach"
	// The backend had failed, and the node has yet to hear that it is well again.
	excuseRecovered excuse = "recovered"
	// The flow has gone back to a backend that it left, and that still remembers it.
	excuseReturned excuse = "returned"
	// The datagram reached a node that has just dropped the VIP, and so has no backend but its own.
	excuseLeft excuse = "left"
)

func (k *kernel) noteRecoveries(backends map[netip.AddrPort]plan.Backend) {
	var next map[table.ServiceID]moment
	for address, b := range backends {
		latest, was := k.recoveredAt[table.UDP.At(address)]
		if !was {
			latest = k.world.now
		}
		if b.Healthy {
			next = with(next, table.UDP.At(address), latest)
		}
	}
	k.recoveredAt = next
}

// excuseForMove is given a flow as it was before a datagram and as it is, and the machine that refused the datagram.
func (w *world) excuseForMove(before *connection, f *flow, refuser *machine) excuse {
	owner, by := before.owner, f.enteredBy
	recoveredAt, healthy := owner.recoveredAt[f.service()]
	servingSince, serving := owner.servingSince[f.service()]
	switch {
	case f.owner.tookBare(&f.connection), owner.tookBare(before), refuser != nil && !refuser.kernel.attached, !by.kernel.attached:
		return excuseDetached
	case !by.vipConfig(f.vip).Address.IsValid():
		return excuseLeft
	case f.owner != owner && f.owner.remembers(before) && by.seeksAt(owner, before):
		return excuseReturned
	case !healthy, by.kernel.plannedAt < recoveredAt+noticeTime:
		return excuseRecovered
	case by == owner.machine && (!serving || by.kernel.plannedAt <= servingSince):
		return excuseJustStarted
	case by == owner.machine:
		return noExcuse
	}
	why := w.excuseForReset(before, by)
	if why == noExcuse && w.wasOutOfReach(owner, by, f.vip) {
		return excuseOutOfReach
	}
	return why
}

// tookBare reports whether its stack took a flow while its programs were detached, and so made no note.
func (k *kernel) tookBare(c *connection) bool { return k.detachedAt != never && !k.remembers(c) }

func (m *machine) seeksAt(owner *kernel, c *connection) bool {
	entry, _ := m.kernel.table.VIP(c.vip.address())
	service, _ := entry.ServiceOn(c.port)
	for _, b := range service.Backends {
		if b.Member == owner.table.Self {
			return b.Roles&table.Sought != 0
		}
	}
	return false
}

// wasOutOfReach is about the time for which a node made its table.
func (w *world) wasOutOfReach(owner *kernel, of *machine, v vip) bool {
	plannedAt := of.kernel.plannedAt
	since := plannedAt - meetingTime
	silent := plannedAt-of.kernel.behindTable().heardAt[owner.instance] >= 3*probeInterval
	// One that an agent has from the table that it adopted is not new to it.
	agent := of.kernel.planned
	metAt := agent.met[owner.instance].since
	probingSince := max(of.kernel.enteredAt[v], of.kernel.attachedAt)
	unprobed := plannedAt < probingSince+noticeTime || metAt > agent.startedAt && plannedAt < metAt+noticeTime || owner.readdressedAt > since
	// Without a holder, the replies can't come back through the tunnel.
	leavesOnlyNAT := func(m *machine) bool {
		return m.filteredAfter(since) || w.unannounced[v] && (m.filter == filterState || m.statefulUntil > since)
	}
	return silent || unprobed || w.apartSince(of, owner.machine, since) || leavesOnlyNAT(of) || leavesOnlyNAT(owner.machine)
}
