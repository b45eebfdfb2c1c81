package simulation

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/xdplb/xdplb/control/config"
)

// countingTime is how long a node must allow for flows that it has yet to count.
const countingTime = 5*time.Second + noticeTime

// restartGrace is how long the members wait for the agent of a holder that is tied.
const restartGrace = 30 * time.Second

// repair mends the network and some of the agents. Within 2 s each VIP has to have one known holder.
func (w *world) repair() {
	w.run("network 0%% 0ms")
	w.run("heal")
	w.repeatStranger()
	w.run("stranger leaves")
	for _, m := range w.machines {
		w.mend(m)
	}
	w.wait(time.Millisecond)
	var due []vip
	for v := range w.vips {
		awaited := those(w.machines, func(m *machine) bool { return m.leftTied() && m.answersARP(v) })
		if len(awaited) < 2 && slices.ContainsFunc(w.machines, func(m *machine) bool { return m.eligible(v) && m.candidate(v) }) {
			due = append(due, v)
		}
	}
	w.wait(1900 * time.Millisecond)
	for v := range w.vips {
		w.remindEarly(v)
	}
	w.within(80*time.Millisecond, func() (err error) {
		for _, v := range due {
			_, missing := w.soleHolder(v)
			err = errors.Join(err, missing)
		}
		return err
	})
}

// mend leaves some filters, and some nodes without an agent.
func (w *world) mend(m *machine) {
	if m.unplugged {
		w.run("plug %s", m.name)
	}
	if m.filter != filterNothing && w.chance(0.7) {
		w.run("unfilter %s", m.name)
	}
	if m.kernel == nil || m.agentless {
		return
	}
	if w.now < m.kernel.blockedUntil {
		w.run("block %s 0s", m.name)
	}
	switch {
	case m.agent == nil && w.chance(0.7):
		w.run("start %s", m.name)
	case m.agent != nil && m.agent.stalled():
		w.run("stall %s 0s", m.name)
	}
	if m.agent != nil {
		m.agent.maps.interrupted = false
	}
}

// eligible reports whether its config and its place let it hold a VIP, and it has an agent to do so.
func (m *machine) eligible(v vip) bool {
	return m.member() && m.config.Priority > 0 && m.vipConfig(v).Announce && m.onSubnet()
}

// settle waits until the right member holds each VIP and nothing happens any more.
func (w *world) settle() {
	patience := 2 * filterGrace
	if slices.ContainsFunc(w.machines, (*machine).leftTied) {
		patience += restartGrace
	}
	w.within(patience, func() error {
		if err := w.checkSettled(); err != nil {
			return err
		}
		return errors.Join(w.quietFor(time.Second), w.checkSettled())
	})
	w.tolerated = []excuse{excuseFrozen, excuseOrphan, excuseMoved, excuseFiltered, excuseReturned}
	if slices.ContainsFunc(w.machines, func(m *machine) bool { return m.filter != filterNothing }) {
		w.tolerated = append(w.tolerated, excuseOutOfReach)
	}
	if slices.ContainsFunc(w.machines, (*machine).isRoutedTo) {
		w.tolerated = append(w.tolerated, excuseJustStarted)
	}
	if slices.ContainsFunc(w.machines, (*machine).abandoned) {
		w.tolerated = allExcuses // A table without an agent stays as it was.
	}
	w.exerciseAll()
}

func (w *world) checkSettled() error {
	for v := range w.vips {
		if err := errors.Join(w.checkHolder(v), w.checkFlowsHaveLeft(v)); err != nil {
			return err
		}
	}
	for _, c := range slices.Concat(w.connections, w.steered) {
		watched := c.translator != nil && c.translator.runs() && c.translator.running() && c.translator.agent.startedAt < c.openedAt
		if watched && c.owner.kernel == nil && c.isStillConfigured() && !c.isOneOfSeveralDead() {
			return fmt.Errorf("%s leaves a connection to %s open, which has no power", c.translator.name, c.owner.name)
		}
	}
	for _, m := range w.machines {
		if m.member() && !m.kernel.attached {
			return fmt.Errorf("%s's programs are still detached", m.name)
		}
	}
	return nil
}

func (w *world) checkHolder(v vip) error {
	eligible := those(w.machines, func(m *machine) bool { return m.eligible(v) })
	if len(eligible) == 0 {
		return nil
	}
	holder, err := w.soleHolder(v)
	if err != nil {
		return err
	}
	// Where the holder serves everything, its backends count for more. With connections of its own, it outlasts its agent.
	servesAll := holder.vipConfig(v).Forwarding == config.ForwardingNone
	outlasts := holder.kernel.plannedAt-holder.kernel.translatedAt < countingTime || servesAll
	for _, m := range eligible {
		if !m.candidate(v) {
			return fmt.Errorf("%s has not joined %s", m.name, v)
		}
		preferred := !m.drained && holder.drained || m.drained == holder.drained && m.config.Priority > holder.config.Priority
		if holder.running() && preferred && !servesAll && !holder.isIrreplaceable(v, eligible) || !holder.running() && !outlasts {
			return fmt.Errorf("%s holds %s instead of %s", holder.name, v, m.name)
		}
	}
	return nil
}

// failOver cuts the power of a VIP's holder, if every member that could follow it has a backend to use.
func (w *world) failOver(v vip) {
	holder, err := w.soleHolder(v)
	heirs := those(w.machines, func(m *machine) bool { return m != holder && m.candidate(v) })
	if err != nil || len(heirs) == 0 || slices.ContainsFunc(heirs, func(m *machine) bool { return !m.couldServe(v, holder) }) {
		return
	}
	w.pace = time.Millisecond
	w.run("vip %s", v)
	w.run("dial %d", apiPort)
	w.wait(probeInterval)
	w.run("measure")
	w.run("power-off %s", holder.name)
	w.run("wait 200ms")
	w.run("expect outage under 100ms")
}

// couldServe reports whether it could have every new connection accepted, as a VIP's holder and without another machine.
func (m *machine) couldServe(v vip, without *machine) bool {
	own, configured := m.serviceConfig(v, tcp(apiPort))
	forwarding := m.vipConfig(v).Forwarding
	return slices.ContainsFunc(m.world.machines, func(server *machine) bool {
		if server == without || server.kernel == nil || !server.kernel.backends[tcp(apiPort)].listening {
			return false
		}
		if server.agentless {
			return slices.Contains(own.Backends, config.Peer{Name: server.name})
		}
		filtered := server != m && (m.filter != filterNothing || server.filter != filterNothing)
		reachable := server == m || forwarding != config.ForwardingNone && (forwarding != config.ForwardingDirect || !filtered && !server.behindRouter)
		return reachable && (configured || server != m) && server.member() && server.offers(v)
	}) && (forwarding != config.ForwardingDirect || !slices.ContainsFunc(m.world.machines, func(m *machine) bool { return m.filter != filterNothing }))
}

// offers reports whether its config has its own backend serve the apiserver's port on a VIP.
func (m *machine) offers(v vip) bool {
	service, configured := m.serviceConfig(v, tcp(apiPort))
	return configured && (len(service.Backends) == 0 || slices.Contains(service.Backends, config.Peer{Name: m.name}))
}
