package simulation

import (
	"time"

	"github.com/xdplb/xdplb/control/liveness"
	"github.com/xdplb/xdplb/loader"
	"github.com/xdplb/xdplb/loader/table"
)

// A ticker is the timer of agent.Loop.
type ticker struct {
	interval time.Duration
	// setting counts the times that it was set. Only the latest has any effect.
	setting int
}

// setTicker follows a step.
func (p *process) setTicker(round bool) {
	interval, _ := p.logic.NextRound()
	if !round && interval == p.ticker.interval {
		return
	}
	p.ticker = ticker{interval, p.ticker.setting + 1}
	setting := p.ticker.setting
	p.after(interval, func() {
		if p.ticker.setting == setting {
			p.step(true)
		}
	})
}

// A heartbeat is the latest that a dataplane has heard from the member that it follows.
type heartbeat struct {
	from    table.Instance
	heardAt moment
	calm    bool
}

func (k *kernel) noteHeartbeat(signature liveness.Signature) {
	if signature.Instance == k.heartbeat.from {
		k.heartbeat.heardAt, k.heartbeat.calm = k.world.now, signature.Calm
	}
}

// A watchdog is bpf/watchdog.c. It goes on while its agent is stalled.
type watchdog struct {
	*process
	patience              time.Duration
	untilStirred, running bool
}

func (d *watchdog) Alarms() <-chan struct{} { return nil }

func (d *watchdog) Watch(holder table.Instance, patience time.Duration, untilStirred bool) loader.Heartbeat {
	if d.kernel.heartbeat.from != holder {
		d.kernel.heartbeat = heartbeat{from: holder, heardAt: never}
	}
	d.patience, d.untilStirred = patience, untilStirred
	return d.awaitHeartbeat()
}

func (d *watchdog) awaitHeartbeat() loader.Heartbeat {
	latest := d.kernel.heartbeat
	left := latest.heardAt + d.patience - d.world.now
	if left <= 0 {
		return loader.NoHeartbeat
	}
	if !d.running {
		d.running = true
		d.world.after(left, d.expire)
	}
	if latest.calm {
		return loader.CalmHeartbeat
	}
	return loader.StirredHeartbeat
}

func (d *watchdog) expire() {
	d.running = false
	if d.agent != d.process {
		return
	}
	if heard := d.awaitHeartbeat(); heard == loader.NoHeartbeat || heard == loader.StirredHeartbeat && d.untilStirred {
		d.untilStirred = false
		d.do(func() { d.step(d.logic.Alarm()) })
	}
}
