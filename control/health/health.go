// Package health asks a backend, again and again, whether it should get new connections.
package health

import (
	"context"
	"net/netip"
	"time"

	"github.com/xdplb/xdplb/control/config"
)

// Checker runs one check against one backend.
type Checker struct {
	// OnLatency, if set before Run, is told how long each check took, whatever its outcome.
	OnLatency func(time.Duration)
	// OnUnanswered, if set before Run, is told when a handshake is overdue or unroutable, and again when one is next
	// answered or refused. It is called from Run's goroutine, long before the verdict changes.
	OnUnanswered func(unanswered bool)

	check  config.Check
	target netip.AddrPort
	after  timer
}

// A timer is as time.After.
type timer func(time.Duration) <-chan time.Time

// New returns a Checker for the backend at target. It dials target as given: the caller applies check.Port.
func New(check config.Check, target netip.AddrPort) *Checker {
	return &Checker{check: check, target: target, after: time.After}
}

// Run checks at once and then every interval, until ctx ends. It calls report, from the calling goroutine, with the
// first verdict and with every later one that differs from the last.
func (c *Checker) Run(ctx context.Context, report func(Status)) {
	if c.check.Type == config.CheckNone {
		report(Status{Healthy: true})
		<-ctx.Done()
		return
	}

	prober := newProber(c.check, c.target)
	prober.onUnanswered = c.OnUnanswered
	defer prober.close()
	due := c.after(c.check.Interval)

	verdict := verdict{check: c.check}
	record := func(seen attempt) {
		// A check that was cut short by ctx says nothing about the backend.
		if ctx.Err() == nil && verdict.record(seen) {
			report(verdict.status)
		}
	}
	record(c.timed(ctx, prober))
	for {
		select {
		case <-ctx.Done():
			return
		case <-due:
			due = c.after(c.check.Interval)
			record(c.timed(ctx, prober))
		case <-prober.hangups:
			// A closed connection is the first sign of a crash. Only a refusal counts here, so that a server which
			// hangs up after every answer is neither restored early nor asked in a loop.
			if seen := prober.knock(ctx); seen.result == failed {
				record(seen)
			}
		}
	}
}

func (c *Checker) timed(ctx context.Context, prober *prober) attempt {
	start := time.Now()
	seen := prober.probe(ctx)
	if c.OnLatency != nil && ctx.Err() == nil {
		c.OnLatency(time.Since(start))
	}
	return seen
}
