package health

import (
	"context"
	"maps"
	"net/netip"
	"sync"
	"time"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/control/mailbox"
	"github.com/xdplb/xdplb/control/pulse"
)

// A Subject is one check of one backend.
type Subject struct {
	Check  config.Check
	Target netip.AddrPort
}

// A Pool runs a Checker for each of a changing set of subjects.
type Pool struct {
	onLatency func(time.Duration)
	after     timer
	changed   mailbox.Mailbox[struct{}]
	running   sync.WaitGroup

	mutex      sync.Mutex
	cancels    map[Subject]context.CancelFunc
	verdicts   map[Subject]Status
	unanswered map[Subject]bool
}

// NewPool returns an empty pool, which tells onLatency how long each check took.
func NewPool(onLatency func(time.Duration)) *Pool {
	return &Pool{
		onLatency:  onLatency,
		after:      time.After,
		changed:    mailbox.New[struct{}](),
		cancels:    map[Subject]context.CancelFunc{},
		verdicts:   map[Subject]Status{},
		unanswered: map[Subject]bool{},
	}
}

// NewLocalPool is NewPool for this machine's own servers. Their checks share the agent's other wake-ups. Those of another
// machine's must not: every worker's would reach it in the same millisecond.
func NewLocalPool(onLatency func(time.Duration)) *Pool {
	pool := NewPool(onLatency)
	pool.after = pulse.After
	return pool
}

// Watch checks exactly these subjects from now on. Those that it was checking are not disturbed.
func (p *Pool) Watch(subjects map[Subject]struct{}) {
	p.mutex.Lock()
	defer p.mutex.Unlock()

	for subject, cancel := range p.cancels {
		if _, wanted := subjects[subject]; !wanted {
			cancel()
			delete(p.cancels, subject)
			delete(p.verdicts, subject)
			delete(p.unanswered, subject)
		}
	}
	for subject := range subjects {
		if p.cancels[subject] == nil {
			p.start(subject)
		}
	}
}

func (p *Pool) start(subject Subject) {
	ctx, cancel := context.WithCancel(context.Background())
	p.cancels[subject] = cancel

	checker := New(subject.Check, subject.Target)
	checker.OnLatency, checker.after = p.onLatency, p.after
	checker.OnUnanswered = func(unanswered bool) { p.update(ctx, func() { p.unanswered[subject] = unanswered }) }
	p.running.Go(func() {
		checker.Run(ctx, func(status Status) { p.update(ctx, func() { p.verdicts[subject] = status }) })
	})
}

// update makes a checker's change, unless that checker has been stopped.
func (p *Pool) update(checker context.Context, change func()) {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	if checker.Err() == nil {
		change()
		p.changed.Put(struct{}{})
	}
}

// Changed signals that Verdicts or Unanswered has changed.
func (p *Pool) Changed() <-chan struct{} { return p.changed }

// Verdicts returns the status of each subject that has one yet.
func (p *Pool) Verdicts() map[Subject]Status {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	return maps.Clone(p.verdicts)
}

// Unanswered reports whether the subject's latest handshake is overdue or was unroutable.
func (p *Pool) Unanswered(subject Subject) bool {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	return p.unanswered[subject]
}

// Close ends all checks and waits for them.
func (p *Pool) Close() {
	p.Watch(nil)
	p.running.Wait()
}
