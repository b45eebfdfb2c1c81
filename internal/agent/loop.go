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

	var interval time.Duration
	var round bool
	var reply chan<- admin.Status
	for {
		facts := l.board.Facts()
		if done, err := a.Step(time.Now(), facts, round); done || err != nil {
			return err
		}
		if reply != nil {
			reply <- a.Status(time.Now())
		}
		if wanted := plan.RoundInterval(facts.Settings.Config); wanted != interval {
			interval = wanted
			if err := rounds.Reset(interval); err != nil {
				return err
			}
		}

		round, reply = false, nil
		select {
		case <-rounds.C:
			round = true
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
