package compat

import (
	"testing"

	"github.com/xdplb/xdplb/control/admin"
	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/lab/labtest"
)

func TestWorkersOfBothVersionsUseMastersOfBoth(t *testing.T) {
	r := newRig(t, dualStack(config.AttachTC, config.ForwardingAuto))
	r.startMasters(100, 100)
	released, answering := r.masters[0], r.addMaster(r.NextHost(), present, 100)
	labtest.Check(t, answering.Start())
	r.settle(r.masters...)

	oldWorker, newWorker := r.startWorker(r.release), r.startWorker(present)
	r.awaitStatus(newWorker, "three masters, learnt from one", func(s admin.Status) bool {
		return s.Condition == admin.Serving && len(s.Masters) > 0 && len(s.Masters[0].Known) == 3 && len(s.Masters[0].From) > 0
	})
	r.awaitStatus(oldWorker, "all peers checked", func(s admin.Status) bool { return s.Condition == admin.Serving })
	r.startLoads(oldWorker.Host)
	r.expectServedBy(r.masters...)
	r.expectNoLoss(r.masters...)

	// A master that can't answer is followed by the word of one that can.
	r.loads = nil
	r.startLoads(newWorker.Host)
	r.run(released, r.release, "drain")
	r.expectServedBy(r.masters[1:]...)
	r.expectNoLoss(r.masters...)
}
