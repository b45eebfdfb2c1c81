package doctor

import (
	"context"
	"errors"

	"github.com/xdplb/xdplb/control/admin"
	"github.com/xdplb/xdplb/internal/bgp"
)

// checkBGP never dials a router, which would take that for a restart of whoever peers from this address.
func (e *exam) checkBGP(ctx context.Context) []Finding {
	if e.status.Agent {
		return inParallel(e.status.BGP, judgeSession)
	}
	choices := bgp.Choose(e.config, e.network, e.sites)
	if bgp.Speaks(e.config) && len(choices) == 0 && len(e.sites) > 0 {
		return []Finding{topic{check: BGP}.problem("%s", bgp.ErrNoNeighbour.Cause).remedy(bgp.ErrNoNeighbour.Remedy)}
	}
	return inParallel(choices, func(choice bgp.Choice) Finding {
		about, obstacle := topic{BGP, choice.Name}, choice.Obstacle
		if obstacle == (bgp.Problem{}) {
			obstacle, _ = errors.AsType[bgp.Problem](choice.Examine(ctx))
		}
		if obstacle != (bgp.Problem{}) {
			return about.problem("%s", obstacle.Cause).remedy(obstacle.Remedy)
		}
		return about.ok("nothing on this node is in the way, and the agent will test the rest")
	})
}

func judgeSession(session admin.BGPSession) Finding {
	about := topic{BGP, session.Name()}
	switch {
	case session.Problem != "" && len(session.Announced) > 0:
		return about.warning("%s", session.Problem).remedy(session.Remedy)
	case session.Problem != "":
		return about.problem("%s", session.Problem).remedy(session.Remedy)
	case !session.Established:
		return about.warning("the agent is still dialling it").remedy("run `xdplb doctor` again")
	case session.BFD != nil:
		return about.ok("established with AS %d, and BFD is %s", session.RemoteAS, session.BFD.State)
	default:
		return about.ok("established with AS %d, which would notice this node's death within %s", session.RemoteAS, session.HoldTime)
	}
}
