package simulation

import (
	"fmt"

	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/loader/table"
)

// These checks say that an agent promises nothing before it is true. Each is made at the moment of the promise.

// prepared reports whether the kernel would serve a VIP's packets, but for other software's interference.
func (k *kernel) prepared(v vip) bool {
	return k.routes[v] && (k.attached || k.detachedAt != never)
}

func (p *process) checkCommit(next table.Table) {
	if err := checkTable(next); err != nil {
		p.world.fail(fmt.Errorf("%s made a table that the loader can't take: %w", p.name, err))
	}
	for _, entry := range next.VIPs {
		v := vipAt(entry.Address)
		if entry.Holder && (p.settings().Priority == 0 || !p.onSubnet()) {
			p.world.fail(fmt.Errorf("%s holds %s with priority 0, or from another subnet", p.name, v))
		}
		if entry.Holder && !p.kernel.prepared(v) {
			p.world.fail(fmt.Errorf("%s holds %s before its routes and programs are in place", p.name, v))
		}
	}
}

func (p *process) checkReport(report plan.Report) {
	k := p.kernel
	if report.Revision <= k.report.Revision {
		p.world.fail(fmt.Errorf("%s's revision goes from %d to %d", p.name, k.report.Revision, report.Revision))
	}
	if report.Revision != k.revision {
		p.world.fail(fmt.Errorf("%s sends revision %d while its echoes tell of %d", p.name, report.Revision, k.revision))
	}
	for _, part := range report.VIPs {
		v := vipAt(part.VIP)
		entry, inTable := k.table.VIP(part.VIP)
		if part.Active && !inTable || part.Claim.Held != entry.Holder {
			p.world.fail(fmt.Errorf("%s's report on %s is ahead of its table", p.name, v))
		}
		for _, service := range part.Services {
			if service.Status == plan.StatusReady && !k.prepared(v) {
				p.world.fail(fmt.Errorf("%s asks for connections to %s before its routes and programs are in place", p.name, v))
			}
		}
	}
}

func (p *process) checkAnnouncement(v vip) {
	entry, _ := p.kernel.table.VIP(v.address())
	if !entry.Holder || p.kernel.claims[v].yielded() || !p.kernel.prepared(v) {
		p.world.fail(fmt.Errorf("%s announces %s, which it does not hold or can't serve", p.name, v))
	}
}
