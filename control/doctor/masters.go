package doctor

import (
	"context"
	"time"

	"github.com/xdplb/xdplb/control/admin"
	"github.com/xdplb/xdplb/internal/masters"
)

// askingTime covers a first contact, and the questions to the masters that it has told of.
const askingTime = time.Second

// checkMasters takes what a client's agent has learnt, or without one asks the peers as it would.
func (e *exam) checkMasters(ctx context.Context) []Finding {
	if e.status.Agent || !e.isClient() {
		return inParallel(e.status.Masters, judgeMasters)
	}
	ctx, cancel := context.WithTimeout(ctx, askingTime)
	defer cancel()
	asker := masters.NewAsker(masters.Memory{})
	asker.Wanted.Put(masters.Request{Config: e.config, Peers: e.machines.Addresses})
	if err := asker.Run(ctx); err != nil {
		return []Finding{topic{check: Masters}.unchecked(err)}
	}
	select {
	case found := <-asker.Found:
		return inParallel(found.Statuses, judgeMasters)
	default: // The examination was interrupted.
		return nil
	}
}

func judgeMasters(learnt admin.Masters) Finding {
	about := topic{Masters, learnt.Service.String()}
	switch {
	case learnt.Problem == "" && len(learnt.Former) > 0:
		return about.ok("%v, learnt from %v; the peers %v have left", learnt.Known, learnt.From, learnt.Former)
	case learnt.Problem == "":
		return about.ok("%v, learnt from %v", learnt.Known, learnt.From)
	case len(learnt.Known) == 0:
		return about.warning("%s, so this node knows only its `peers`", learnt.Problem).
			remedy("if the masters run no agent, that is as it should be; otherwise " + learnt.Remedy)
	default:
		return about.warning("%s", learnt.Problem).remedy(learnt.Remedy)
	}
}
