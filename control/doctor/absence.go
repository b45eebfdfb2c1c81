package doctor

import (
	"context"

	"github.com/xdplb/xdplb/control/admin"
	"github.com/xdplb/xdplb/internal/supervisor"
)

// judgeAbsence is for a node without an agent.
func judgeAbsence(ctx context.Context, status admin.Status) Finding {
	about, absence := topic{check: Agent}, supervisor.Explain(ctx)
	switch {
	case len(status.VIPs) > 0:
		return about.problem("a dataplane is left with no agent: it forwards by its last table, and follows no failure; %s", absence.State).
			remedy(absence.OrCleanup().Remedy)
	case absence.Overdue:
		return about.problem("no agent is running, and no dataplane serves a VIP: %s", absence.State).remedy(absence.Remedy)
	case absence.Installed:
		return about.warning("no agent is running, and no dataplane serves a VIP: %s", absence.State).remedy(absence.Remedy)
	default:
		return about.warning("no agent is running, and no dataplane serves a VIP").
			remedy("before installing, that is as it should be; otherwise " + absence.Remedy)
	}
}
