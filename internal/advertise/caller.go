package advertise

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/xdplb/xdplb/control/admin"
	"github.com/xdplb/xdplb/control/mailbox"
	"github.com/xdplb/xdplb/control/printable"
	"github.com/xdplb/xdplb/internal/hook"
	"github.com/xdplb/xdplb/internal/reconcile"
)

const (
	firstRetry, slowestRetry = 250 * time.Millisecond, 10 * time.Second

	// wordLifetime is how long the loop's word stands. It repeats that every second unless the agent is starved,
	// and then another node may have moved the address meanwhile.
	wordLifetime = 2 * time.Second

	maxErrorSize = 300
)

// A caller brings one VIP's hook up to date. It makes one call at a time, and only ever with the latest message.
type caller struct {
	call   Call
	record func(admin.Event)
	moved  func() // is called when hasMoved may have changed
	wake   mailbox.Mailbox[struct{}]

	mutex sync.Mutex
	// wanted has no state while there is nothing to say. told is what the hook is known to have taken, and is
	// zero from the start of a call until it succeeds, since one that fails may have had its effect all the same.
	wanted, told message
	wantedAt     time.Time
	// hasMoved says that the hook has brought the address here since this node last was a standby.
	hasMoved atomic.Bool
	// A retired caller's hook has left the config, and a stopped one's agent is ending. Neither tries again.
	retired, stopped bool
	// current is the call under way, if there is one.
	current *attempt
	// mayThinkHolder says that the hook has been called with "holder", and has not taken a "standby" since.
	mayThinkHolder bool
	failures       int // in a row, of the wanted message
	status         admin.Notify
}

type attempt struct {
	message
	cancel context.CancelFunc
}

func newCaller(call Call, record func(admin.Event), moved func()) *caller {
	return &caller{call: call, record: record, moved: moved, wake: mailbox.New[struct{}]()}
}

// want never waits for a call.
func (c *caller) want(next message) {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	if time.Since(c.wantedAt) >= wordLifetime {
		c.wake.Put(struct{}{})
	}
	c.retired, c.wantedAt = false, time.Now()
	c.replace(next)
}

func (c *caller) replace(next message) {
	if next.equal(c.wanted) {
		return
	}
	c.wanted, c.failures = next, 0
	if next.notice.State == hook.Standby || !next.movesVIP {
		c.setMoved(false)
	}
	c.wake.Put(struct{}{})

	// An old "holder" would take the address from the right node, and an old "standby" keep it waiting.
	contradicted := c.current != nil && next.notice.State != "" && next.notice.State != c.current.notice.State
	if contradicted && c.current.movesVIP {
		c.current.cancel()
	}
}

// retire leaves at most one more call: to say that the node has let go, if it has and the hook may think otherwise.
func (c *caller) retire(letGo bool) {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	if c.retired {
		return
	}
	last := c.wanted
	last.notice.State, last.serial = "", 0
	if letGo && c.mayThinkHolder {
		last.notice.State = hook.Standby
	}
	c.retired = true
	c.replace(last)
}

// stop makes run return, after one attempt at what has yet to be told.
func (c *caller) stop() {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	c.stopped = true
	c.wake.Put(struct{}{})
}

func (c *caller) idle() bool {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	return c.current == nil && !c.owesCall()
}

func (c *caller) owesCall() bool {
	givenUp := c.failures > 0 && (c.retired || c.stopped)
	stale := c.wanted.claims() && time.Since(c.wantedAt) >= wordLifetime
	return c.wanted.notice.State != "" && !c.wanted.equal(c.told) && !givenUp && !stale
}

func (c *caller) setMoved(moved bool) {
	if c.hasMoved.Swap(moved) != moved {
		c.moved()
	}
}

func (c *caller) run(ctx context.Context) {
	for ctx.Err() == nil {
		callCtx, cancel := context.WithCancel(ctx)
		next, due, stopped := c.begin(cancel)
		var retry <-chan time.Time
		if due {
			err := c.call(callCtx, next.hook, next.notice)
			retry = time.After(c.end(err, callCtx.Err() != nil))
		}
		cancel()
		if stopped {
			return
		}
		select {
		case <-c.wake:
		case <-retry:
		}
	}
}

func (c *caller) begin(cancel context.CancelFunc) (next message, due, stopped bool) {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	select {
	case <-c.wake: // Whatever it was about is taken in now.
	default:
	}
	if !c.owesCall() {
		return message{}, false, c.stopped
	}
	c.current, c.told = &attempt{c.wanted, cancel}, message{}
	c.mayThinkHolder = c.mayThinkHolder || c.wanted.notice.State == hook.Holder
	return c.wanted, true, c.stopped
}

// end notes how the current call went, and returns how long to wait before the next unless there is news.
func (c *caller) end(err error, cancelled bool) (pause time.Duration) {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	ended := c.current.message
	c.current = nil

	switch state := ended.notice.State; {
	case err == nil:
		if c.status.State != string(state) || c.status.Error != "" {
			c.record(admin.Event{VIP: ended.notice.VIP, Change: "notify hook told " + string(state)})
		}
		c.told, c.mayThinkHolder = ended, state == hook.Holder
		c.status.State, c.status.Error = string(state), ""
		c.status.Succeeded++
		c.setMoved(ended.claims() && c.wanted.notice.State != hook.Standby)
	case !cancelled:
		c.status.Error = printable.Line(err.Error(), maxErrorSize)
		c.status.Failed++
		if ended.equal(c.wanted) {
			c.failures++
			return reconcile.Backoff(c.failures, firstRetry, slowestRetry)
		}
	}
	return 0
}

func (c *caller) describe() (status admin.Notify, wanted message) {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	return c.status, c.wanted
}
