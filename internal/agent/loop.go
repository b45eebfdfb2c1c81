package agent

import (
	"context"
	"time"

	"github.com/xdplb/xdplb/control/admin"
	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/control/pulse"
)

// A Loop takes an agent's steps: one every round, and one on every piece of news.
type Loop struct {
	board    *Board
	requests chan chan<- admin.Status
}

// NewLoop returns a loop that follows the board.
func NewLoop(board *Board) *Loop {
	return &Loop{board: board, requests: make(chan chan<- admin.Status)}
}

// Run returns once ctx has ended and the node's duties are handed over.
func (l *Loop) Run(ctx context.Context, a *Agent) error {
	rounds, err := pulse.NewTicker()
	if err != nil {
		return err
	}
	defer rounds.Stop()

	handover, giveUp := context.WithCancel(context.WithoutCancel(ctx))
	defer giveUp()
	defer context.AfterFunc(ctx, func() {
		l.board.Post(func(facts *Facts) { facts.Stopping = true })
		time.AfterFunc(HandoverLimit, giveUp)
	})()

	var alarms <-chan struct{}
	if a.parts.Watchdog != nil {
		alarms = a.parts.Watchdog.Alarms()
	}
	var interval time.Duration
	var round, alarmed bool
	var reply chan<- admin.Status
	for {
		facts := l.board.Facts()
		if done, err := a.Step(time.Now(), facts, round); done || err != nil {
			return err
		}
		if reply != nil {
			reply <- a.Status(time.Now())
		}
		// After a round that was out of step, its echoes get the whole interval.
		if wanted, isResting := a.NextRound(); wanted != interval || round && (alarmed || a.pacer.gait != steady) {
			interval = wanted
			if isResting {
				wanted = max(pulse.Align(wanted), plan.RoundInterval(facts.Settings.Config))
			}
			if err := rounds.Reset(wanted); err != nil {
				return err
			}
		}

		round, alarmed, reply = false, false, nil
		select {
		case <-rounds.C:
			round = true
		case <-alarms:
			round, alarmed = a.Alarm(), true
		case <-l.board.changed:
		case <-a.parts.Members.Arrived():
		case reply = <-l.requests:
		case <-handover.Done():
			return nil
		}
	}
}

// Status returns the agent's, as of a step that began after the call. It is safe for concurrent use.
func (l *Loop) Status(ctx context.Context) (admin.Status, error) {
	reply := make(chan admin.Status, 1)
	select {
	case l.requests <- reply:
	case <-ctx.Done():
		return admin.Status{}, ctx.Err()
	}
	select {
	case status := <-reply:
		return status, nil
	case <-ctx.Done():
		return admin.Status{}, ctx.Err()
	}
}
