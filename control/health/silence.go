package health

import (
	"context"
	"sync"
	"time"
)

const (
	// minPatience is how long a handshake may take before it is overdue, however near the target is.
	minPatience = 100 * time.Millisecond
	// nudgeInterval lies between the requests on a kept connection while no new one gets through.
	nudgeInterval = 250 * time.Millisecond
)

// A silence lasts from a handshake that is overdue to the next that is answered.
//
// A machine may drop new connections and serve its old ones. So the kept connection is used throughout, and the
// kernel's record of its replies shows that the machine is alive. They have no part in the verdict.
type silence struct {
	cancel  context.CancelFunc
	nudging sync.WaitGroup
}

// stop returns once the kept connection is no longer in use.
func (s *silence) stop() {
	if s != nil {
		s.cancel()
		s.nudging.Wait()
	}
}

// patience is how long the next handshake may take before it is overdue.
func (p *prober) patience() time.Duration { return max(minPatience, 2*p.roundTrip) }

func (p *prober) beginSilence() {
	if p.silence != nil {
		return
	}
	// It outlasts the check that began it, because to give up a request is to close its connection.
	ctx, cancel := context.WithCancel(context.Background())
	p.silence = &silence{cancel: cancel}
	p.silence.nudging.Go(func() { p.nudge(ctx) })
	p.tellUnanswered(true)
}

func (p *prober) endSilence(handshakeTime time.Duration) {
	// A handshake that had to be repeated says nothing of the round trip, so each can at most double the patience.
	p.roundTrip = min(handshakeTime, p.patience())
	if p.silence == nil {
		return
	}
	p.silence.stop()
	p.silence = nil
	p.tellUnanswered(false)
}

func (p *prober) tellUnanswered(unanswered bool) {
	if p.onUnanswered != nil {
		p.onUnanswered(unanswered)
	}
}

// nudge sends requests on the kept connection for as long as there is one.
func (p *prober) nudge(ctx context.Context) {
	for p.kept.Load() > 0 {
		p.request(ctx)
		select {
		case <-ctx.Done():
			return
		case <-time.After(nudgeInterval):
		}
	}
}
