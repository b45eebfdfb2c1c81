package source

import (
	"context"
	"fmt"
	"slices"

	"go.uber.org/zap"

	"github.com/xdplb/xdplb/control/admin"
	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/internal/agent"
	"github.com/xdplb/xdplb/internal/selftest"
	"github.com/xdplb/xdplb/loader"
)

// SelfTests posts Facts.SelfTests: whether this node's stack answers its backends' clients.
type SelfTests struct {
	board  *agent.Board
	tester *selftest.Tester

	// The loop's latest.
	tests []plan.SelfTest
	scan  uint64
}

// NewSelfTests returns a source that tests nothing yet.
func NewSelfTests(board *agent.Board, dataplane *loader.Dataplane, log *zap.Logger) *SelfTests {
	return &SelfTests{board: board, tester: selftest.New(dataplane, log)}
}

// Run tests until ctx ends.
func (s *SelfTests) Run(ctx context.Context) error {
	return postAll(ctx, s.board, s.tester.Run, s.tester.Results, func(facts *agent.Facts, results selftest.Results) {
		facts.SelfTests = results
	})
}

// Follow runs the plan's tests.
func (s *SelfTests) Follow(state *agent.State) {
	if state.Scan != s.scan || !slices.EqualFunc(state.Plan.SelfTests, s.tests, plan.SelfTest.Equal) {
		s.tests, s.scan = state.Plan.SelfTests, state.Scan
		s.tester.Targets.Put(selftest.Targets{Tests: s.tests, Sites: state.Sites, Network: state.Network})
	}
}

// Describe warns of each member's backend that clients can't reach.
func (*SelfTests) Describe(status *admin.Status) {
	for _, vip := range status.VIPs {
		for _, service := range vip.Services {
			for _, backend := range service.Backends {
				if fault := backend.Unreachable; fault != (plan.Fault{}) {
					status.Warn(fmt.Errorf("%s on %s is unreachable, %s: %s; %s",
						service.PortID().On(vip.Address), backend.Member, fault.Consequence(), fault, fault.Remedy()))
				}
			}
		}
	}
}
