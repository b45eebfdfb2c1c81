package advertise

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/xdplb/xdplb/control/admin"
	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/internal/agent"
	"github.com/xdplb/xdplb/internal/hook"
)

var hookedVIP = netip.MustParseAddr("10.9.0.10")

// A notifyRig has a hook that takes a second of virtual time.
type notifyRig struct {
	*Notify
	t    *testing.T
	vip  config.VIP
	stop func()

	mutex   sync.Mutex
	failing bool
	log     []string // "holder@1s" when a call begins, and "cut" if it is ended early
}

func withNotify(t *testing.T, by config.AnnounceBy, test func(*notifyRig)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		r := &notifyRig{t: t, vip: config.VIP{Address: hookedVIP, AnnounceBy: by, Notify: config.Notify{URL: "http://hook"}}}
		start := time.Now()
		r.Notify = NewNotify(func(ctx context.Context, _ config.Notify, notice hook.Notice) error {
			failing := r.note(fmt.Sprintf("%s@%s", notice.State, time.Since(start)))
			select {
			case <-ctx.Done():
				r.note("cut")
				return ctx.Err()
			case <-time.After(time.Second):
			}
			if failing {
				return errors.New("locked")
			}
			return nil
		}, "cp1", agent.NewBoard(agent.Facts{}), func(admin.Event) {})

		ctx, cancel := context.WithCancel(t.Context())
		r.stop = sync.OnceFunc(func() {
			cancel()
			if err := r.Run(ctx); err != nil {
				t.Error(err)
			}
		})
		defer r.stop()
		test(r)
	})
}

func (r *notifyRig) note(entry string) (failing bool) {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	r.log = append(r.log, entry)
	return r.failing
}

func (r *notifyRig) fail(failing bool) {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	r.failing = failing
}

// be follows a plan in which the node is in that state, or in neither, each second for so long.
func (r *notifyRig) be(state hook.State, serial uint64, lasting time.Duration) {
	next := plan.Plan{Settled: true}
	switch state {
	case hook.Holder:
		next.Advertised = []plan.Advertisement{{VIP: hookedVIP, By: r.vip.AnnounceBy, Serial: serial}}
	case hook.Standby:
		next.Standby = []netip.Addr{hookedVIP}
	}
	settings := &agent.Settings{Config: config.Config{VIPs: []config.VIP{r.vip}}}
	for {
		r.Follow(&agent.State{Facts: agent.Facts{Settings: settings}, Plan: next})
		time.Sleep(min(lasting, time.Second))
		synctest.Wait()
		if lasting -= time.Second; lasting <= 0 {
			return
		}
	}
}

func (r *notifyRig) expect(calls string) {
	r.t.Helper()
	r.mutex.Lock()
	defer r.mutex.Unlock()
	if !slices.Equal(r.log, strings.Fields(calls)) {
		r.t.Errorf("the calls are %v, want %s", r.log, calls)
	}
}

func (r *notifyRig) status() admin.Status {
	status := admin.Status{VIPs: []admin.VIP{{VIPView: plan.VIPView{Address: hookedVIP}}}}
	r.Describe(&status)
	return status
}

func TestHookIsToldOnlyTheLatestStateAndOnlyOnce(t *testing.T) {
	withNotify(t, config.AnnounceByARP, func(r *notifyRig) {
		for _, state := range []hook.State{hook.Standby, hook.Holder, hook.Standby, hook.Holder} {
			r.be(state, 1, 100*time.Millisecond)
		}
		r.be(hook.Holder, 1, time.Minute)
		r.be("", 0, time.Minute)
		r.be(hook.Holder, 2, time.Minute)
		r.expect("standby@0s holder@1s")
	})
}

func TestHookThatMovesTheAddressIsCutShortAndCalledAgain(t *testing.T) {
	withNotify(t, config.AnnounceByNotify, func(r *notifyRig) {
		r.be(hook.Standby, 0, 100*time.Millisecond)
		r.be(hook.Holder, 1, 1900*time.Millisecond)
		r.be(hook.Holder, 2, 500*time.Millisecond)
		r.be(hook.Standby, 0, time.Minute)
		r.expect("standby@0s cut holder@100ms holder@2s cut standby@2.5s")
	})
}

func TestFailingHookIsRetriedWithBackoffWhileTheNodeMayCall(t *testing.T) {
	withNotify(t, config.AnnounceByNotify, func(r *notifyRig) {
		r.fail(true)
		r.be(hook.Holder, 1, 5*time.Second)
		if status := r.status(); len(status.Warnings) != 1 || *status.VIPs[0].Notify != (admin.Notify{Error: "locked", Failed: 3}) {
			r.t.Errorf("got %q and %+v", status.Warnings, status.VIPs[0].Notify)
		}
		r.be("", 0, 55*time.Second)
		r.fail(false)
		r.be(hook.Holder, 2, time.Minute)
		r.expect("holder@0s holder@1.25s holder@2.75s holder@4.75s holder@1m0s")
		if status := r.status(); len(status.Warnings) != 0 || *status.VIPs[0].Notify != (admin.Notify{State: "holder", Succeeded: 1, Failed: 4}) {
			r.t.Errorf("got %q and %+v", status.Warnings, status.VIPs[0].Notify)
		}
	})
}

func TestAStarvedAgentMakesNoCallOnAnOldPlan(t *testing.T) {
	withNotify(t, config.AnnounceByNotify, func(r *notifyRig) {
		r.fail(true)
		r.be(hook.Holder, 1, 0)
		time.Sleep(time.Minute)
		r.fail(false)
		r.be(hook.Holder, 1, 3*time.Second)
		r.expect("holder@0s holder@1.25s holder@1m0s")
		if got := r.board.Facts().Announced[hookedVIP]; got != config.AnnounceByNotify {
			r.t.Errorf("the call that succeeded is acknowledged as %q", got)
		}
	})
}

func TestFailedCallMayHaveHadItsEffect(t *testing.T) {
	withNotify(t, config.AnnounceByARP, func(r *notifyRig) {
		r.be(hook.Standby, 0, 2*time.Second)
		r.fail(true)
		r.be(hook.Holder, 1, 500*time.Millisecond)
		r.fail(false)
		r.be(hook.Standby, 0, time.Minute)
		r.expect("standby@0s holder@2s standby@3s")
	})
}

func TestStoppingAgentTellsItsLastState(t *testing.T) {
	withNotify(t, config.AnnounceByARP, func(r *notifyRig) {
		r.be(hook.Holder, 1, 500*time.Millisecond)
		r.be(hook.Standby, 0, 0)
		r.stop()
		r.expect("holder@0s standby@1s")
	})
}

func TestHookThatLeavesTheConfig(t *testing.T) {
	for remains, want := range map[hook.State]string{hook.Holder: "holder@0s", "": "holder@0s standby@2s"} {
		withNotify(t, config.AnnounceByARP, func(r *notifyRig) {
			r.be(hook.Holder, 1, 2*time.Second)
			r.fail(true)
			r.vip.Notify = config.Notify{}
			r.be(remains, 1, time.Minute)
			r.be(remains, 1, time.Minute)
			r.expect(want)
			if status := r.status(); len(status.Warnings) > 0 || status.VIPs[0].Notify != nil {
				r.t.Errorf("the status still has the hook: %+v", status)
			}
		})
	}
}
