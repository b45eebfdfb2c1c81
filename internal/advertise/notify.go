package advertise

import (
	"context"
	"fmt"
	"net/netip"
	"reflect"
	"slices"
	"sync"
	"time"

	"github.com/xdplb/xdplb/control/admin"
	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/internal/agent"
	"github.com/xdplb/xdplb/internal/hook"
)

// partingTime is how long a stopping agent waits for its last calls. The pod and the unit give it 10 s in all.
const partingTime = 3 * time.Second

// A Call tells a hook one notice. It returns soon after its context ends.
type Call func(context.Context, config.Notify, hook.Notice) error

// Notify tells each VIP's hook whether this node holds it. Each VIP has a caller of its own, so that one whose
// hook hangs keeps no other from moving.
type Notify struct {
	call     Call
	hostname string
	record   func(admin.Event)
	board    *agent.Board
	posted   []netip.Addr // the loop's

	// calls ends only once the agent has stopped, and partingTime has passed.
	calls    context.Context
	endCalls context.CancelFunc
	running  sync.WaitGroup
	callers  map[netip.Addr]*caller // the loop's
}

// NewNotify returns an advertiser that calls nothing until a plan is Settled. It records each new state that
// a hook has taken.
func NewNotify(call Call, hostname string, board *agent.Board, record func(admin.Event)) *Notify {
	n := &Notify{call: call, hostname: hostname, board: board, record: record, callers: map[netip.Addr]*caller{}}
	n.calls, n.endCalls = context.WithCancel(context.Background())
	return n
}

// Follow passes the plan on to the callers.
func (n *Notify) Follow(state *agent.State) {
	if !state.Plan.Settled {
		return
	}
	hooked := map[netip.Addr]bool{}
	for _, vip := range state.Settings.Config.VIPs {
		if vip.Notify.IsSet() {
			hooked[vip.Address] = true
			n.callerOf(vip.Address).want(n.messageFor(vip, state))
		}
	}
	for vip, c := range n.callers {
		if hooked[vip] {
			continue
		}
		// A hook that alone is removed from the config hears no more: the node may well be the holder still.
		_, stillHeld := advertisementOf(vip, state.Plan)
		c.retire(!stillHeld)
		if c.idle() {
			c.stop()
			delete(n.callers, vip)
		}
	}
	n.acknowledge(state.Settings.Config.VIPs)
}

func (n *Notify) acknowledge(vips []config.VIP) {
	var moved []netip.Addr
	for _, vip := range vips {
		if c := n.callers[vip.Address]; c != nil && c.hasMoved.Load() {
			moved = append(moved, vip.Address)
		}
	}
	if !slices.Equal(moved, n.posted) {
		n.posted = moved
		n.board.PostAnnounced(config.AnnounceByNotify, moved)
	}
}

func (n *Notify) callerOf(vip netip.Addr) *caller {
	if n.callers[vip] == nil {
		c := newCaller(n.call, n.record, func() { n.board.Post(func(*agent.Facts) {}) }) // A new edition comes back to Follow.
		n.callers[vip] = c
		n.running.Go(func() { c.run(n.calls) })
	}
	return n.callers[vip]
}

// messageFor leaves the state empty for a holder that may not announce just now.
func (n *Notify) messageFor(vip config.VIP, state *agent.State) message {
	m := message{
		hook:     vip.Notify,
		notice:   hook.Notice{VIP: vip.Address, Node: state.Segments[vip.Address].Address, Hostname: n.hostname},
		movesVIP: vip.AnnounceBy == config.AnnounceByNotify,
	}
	if advertisement, held := advertisementOf(vip.Address, state.Plan); held {
		m.notice.State = hook.Holder
		if m.movesVIP {
			m.serial = advertisement.Serial
		}
	} else if slices.Contains(state.Plan.Standby, vip.Address) {
		m.notice.State = hook.Standby
	}
	return m
}

// advertisementOf returns that of a VIP which this node draws as its holder.
func advertisementOf(vip netip.Addr, p plan.Plan) (plan.Advertisement, bool) {
	for _, advertisement := range p.Advertised {
		if advertisement.VIP == vip && !advertisement.By.IsRouted() {
			return advertisement, true
		}
	}
	return plan.Advertisement{}, false
}

// Run returns once ctx has ended, which it must not before the loop has, and the hooks have the last plan's states.
func (n *Notify) Run(ctx context.Context) error {
	<-ctx.Done()
	for _, c := range n.callers {
		c.stop()
	}
	defer n.endCalls()
	defer time.AfterFunc(partingTime, n.endCalls).Stop()
	n.running.Wait()
	return nil
}

// Describe says how each hook stands, and warns of those that fail.
func (n *Notify) Describe(status *admin.Status) {
	for i, vip := range status.VIPs {
		c := n.callers[vip.Address]
		if c == nil {
			continue
		}
		described, wanted := c.describe()
		status.VIPs[i].Notify = &described
		switch {
		case described.Error == "":
		case wanted.claims():
			status.Warn(fmt.Errorf("%s may not reach this node, its holder, until its notify hook is mended: %s", vip.Address, described.Error))
		default:
			status.Warn(fmt.Errorf("the notify hook of %s fails, and is called again until it is mended: %s", vip.Address, described.Error))
		}
	}
}

// A message is one thing to tell one hook.
type message struct {
	hook   config.Notify
	notice hook.Notice
	// movesVIP says that the hook is what announces the VIP. The serial then rises when it must be told again.
	movesVIP bool
	serial   uint64
}

// claims reports whether it would take the address from any other node.
func (m message) claims() bool { return m.movesVIP && m.notice.State == hook.Holder }

func (m message) equal(other message) bool { return reflect.DeepEqual(m, other) }
