package simulation

import (
	"net/netip"

	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/loader"
	"github.com/xdplb/xdplb/loader/table"
)

// kernelMaps is the agent.Kernel.
type kernelMaps struct {
	*process
	// interrupted makes the stranger announce just after the next claim has been read.
	interrupted bool
	// What the present step has done.
	renewed, changed bool
	// withheld is a table that a defect keeps back until the step has ended.
	withheld *table.Table
}

func (m *kernelMaps) Now() loader.KernelTime { return m.kernel.timeAt(m.world.now) }

func (m *kernelMaps) Commit(next table.Table) error {
	m.checkCommit(next)
	next = m.world.defect.spoilTable(next)
	if m.world.defect == defectLateTable {
		m.withheld = &next
	} else {
		m.install(next)
	}
	return nil
}

func (m *kernelMaps) install(next table.Table) {
	k := m.kernel
	m.changed = m.changed || !next.Equal(k.table)
	for v := range m.world.vips {
		if before, _ := k.table.VIP(v.address()); before.Link == 0 {
			k.claims[v], k.enteredAt[v] = claims{}, m.world.now
		}
	}
	k.table = next
	if len(next.Links) > 0 {
		k.echoAddress = next.Links[0].IPv4
	}
}

func (m *kernelMaps) Rivals() (map[netip.Addr]loader.Rival, error) {
	var rivals map[netip.Addr]loader.Rival
	for v := range m.world.vips {
		c := &m.kernel.claims[v]
		c.read = c.seen
		_, inTable := m.kernel.table.VIP(v.address())
		if !inTable || c.seen == c.acknowledged {
			continue
		}
		if rivals == nil {
			rivals = map[netip.Addr]loader.Rival{}
		}
		rivals[v.address()] = loader.Rival{MAC: c.mac, Yielded: c.yielded()}
		if m.interrupted {
			m.interrupted = false
			m.world.interject(m.machine, v)
		}
	}
	return rivals, nil
}

func (m *kernelMaps) Acknowledge(address netip.Addr) error {
	c := &m.kernel.claims[vipAt(address)]
	c.acknowledged = c.read
	if m.world.defect == defectForgetsClaims {
		c.acknowledged = c.seen
	}
	return nil
}

func (m *kernelMaps) SetLease(lease loader.Lease) error {
	k := m.kernel
	k.leaseEnds, k.revision = k.bootedAt+moment(lease.ExpiresAt), plan.Revision(lease.Revision)
	m.renewed = m.logic != nil // A new agent only puts its token there.
	return nil
}

// finishStep lets the clients try the table that the step has left.
func (m *kernelMaps) finishStep() {
	w, k := m.world, m.kernel
	if m.withheld != nil {
		m.install(*m.withheld)
	}
	if m.renewed {
		k.planned, k.plannedAt, k.inherited = m.process, w.now, hearsay{}
	}
	if m.renewed && k.table.Translates() {
		k.translatedAt = w.now
	}
	if m.changed {
		w.activity.tables++
		if w.timeline != nil {
			w.logf("%s commits%s", m.name, w.describeTable(k.table))
		}
		w.exerciseAll()
		w.checkForbidden()
	}
	m.renewed, m.changed, m.withheld = false, false, nil
}
