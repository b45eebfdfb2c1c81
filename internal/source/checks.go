package source

import (
	"context"
	"time"

	"github.com/xdplb/xdplb/control/admin"
	"github.com/xdplb/xdplb/control/health"
	"github.com/xdplb/xdplb/control/mailbox"
	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/internal/agent"
)

// Checks runs the plan's checks against other machines, and posts Facts.Verdicts.
type Checks struct {
	board *agent.Board
	pool  *health.Pool
	stale mailbox.Mailbox[struct{}]
}

// NewChecks returns a source that tells onLatency how long each check took.
func NewChecks(board *agent.Board, onLatency func(time.Duration)) *Checks {
	return &Checks{board: board, pool: health.NewPool(onLatency), stale: mailbox.New[struct{}]()}
}

var outcomes = map[health.Outcome]plan.Outcome{
	health.Passed:     plan.Passed,
	health.Failed:     plan.Failed,
	health.Refused:    plan.Refused,
	health.Unroutable: plan.Unroutable,
	health.Silent:     plan.Silent,
}

// Run posts verdicts until ctx ends.
func (c *Checks) Run(ctx context.Context) error {
	defer c.pool.Close()
	for {
		select {
		case <-ctx.Done():
			return nil
		case <-c.pool.Changed():
		case <-c.stale:
		}
		verdicts := map[plan.Check]plan.Verdict{}
		for subject, status := range c.pool.Verdicts() {
			verdicts[plan.Check(subject)] = plan.Verdict{Outcome: outcomes[status.Outcome()], Reason: status.Reason, Unanswered: c.pool.Unanswered(subject)}
		}
		c.board.Post(func(facts *agent.Facts) { facts.Verdicts = verdicts })
	}
}

// Follow starts and stops checks.
func (c *Checks) Follow(state *agent.State) {
	subjects := make(map[health.Subject]struct{}, len(state.Plan.Checks))
	for _, check := range state.Plan.Checks {
		subjects[health.Subject(check)] = struct{}{}
	}
	c.pool.Watch(subjects)

	// A verdict that outlived its check would be taken for current if that machine were listed again.
	for check := range state.Verdicts {
		if _, wanted := subjects[health.Subject(check)]; !wanted {
			c.stale.Put(struct{}{})
		}
	}
}

// Describe adds nothing: the verdicts are in the view.
func (*Checks) Describe(*admin.Status) {}
