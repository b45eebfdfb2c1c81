package simulation

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/loader/table"
)

// run carries out one line of a scenario. testdata/README.md describes the language.
func (w *world) run(format string, args ...any) {
	line := fmt.Sprintf(format, args...)
	words := expandRanges(strings.Fields(line))
	if len(words) == 0 || w.failure != nil {
		return
	}
	w.logf("> %s", line)
	switch name, words := words[0], words[1:]; {
	case machineCommands[name] != nil:
		for _, m := range w.machinesNamed(words) {
			machineCommands[name](m)
		}
	case backendCommands[name] != nil:
		w.changeBackends(words, backendCommands[name])
	case worldCommands[name] != nil:
		worldCommands[name](w, words)
	default:
		w.fail(fmt.Errorf("unknown command %q", name))
	}
}

var machineCommands = map[string]func(*machine){
	"boot":            (*machine).boot,
	"power-off":       (*machine).cutPower,
	"unplug":          func(m *machine) { m.setCarrier(false) },
	"plug":            func(m *machine) { m.setCarrier(true) },
	"readdress":       (*machine).readdress,
	"proxy-arp":       func(m *machine) { m.proxiesARP = true },
	"fail-counts":     func(m *machine) { m.countsFail = true },
	"mend-counts":     func(m *machine) { m.countsFail = false },
	"sessions-down":   func(m *machine) { m.setSessions(false) },
	"sessions-up":     func(m *machine) { m.setSessions(true) },
	"other-subnet":    func(m *machine) { m.leaveSubnet(false) },
	"behind-router":   func(m *machine) { m.leaveSubnet(true) },
	"filter":          func(m *machine) { m.setFilter(filterTries) },
	"filter-answers":  func(m *machine) { m.setFilter(filterAnswers) },
	"filter-state":    func(m *machine) { m.setFilter(filterState) },
	"filter-tunnel":   func(m *machine) { m.setFilter(filterTunnel) },
	"unfilter":        func(m *machine) { m.setFilter(filterNothing) },
	"mute":            func(m *machine) { m.muted = true },
	"detach":          (*machine).detach,
	"own-clients":     func(m *machine) { m.world.diallers = append(m.world.diallers, m) },
	"start":           (*machine).startAgent,
	"kill":            (*machine).killAgent,
	"stop":            withAgent((*process).stop),
	"drain":           func(m *machine) { m.setDrained(true) },
	"undrain":         func(m *machine) { m.setDrained(false) },
	"released-client": (*machine).runReleasedClient,
	"interrupt":       withAgent(func(p *process) { p.maps.interrupted = true }),
}

var backendCommands = map[string]func(*kernel, table.PortID, *backend){
	"serve":     func(_ *kernel, _ table.PortID, b *backend) { b.listening, b.ready, b.boundAway = true, true, false },
	"listen":    func(_ *kernel, _ table.PortID, b *backend) { b.listening = true },
	"unready":   func(_ *kernel, _ table.PortID, b *backend) { b.ready = false },
	"unlisten":  func(_ *kernel, _ table.PortID, b *backend) { b.listening = false },
	"bind-away": func(_ *kernel, _ table.PortID, b *backend) { b.boundAway = true },
	"crash": func(k *kernel, port table.PortID, b *backend) {
		*b = backend{}
		k.world.closeAll(func(c *connection) bool { return c.owner == k && c.port == port })
	},
}

var worldCommands = map[string]func(*world, []string){
	"nodes":     func(w *world, words []string) { w.declare(words, false) },
	"servers":   func(w *world, words []string) { w.declare(words, true) },
	"configure": (*world).configure,
	"stall":     forDuration((*machine).stall),
	"block":     forDuration((*machine).block),
	"partition": (*world).partition,
	"path-mtu": func(w *world, words []string) {
		w.machinesNamed(words[:1])[0].pathMTU = table.MTU(w.parseNumber(words[1]))
	},
	"heal":        func(w *world, _ []string) { w.heal() },
	"network":     (*world).degrade,
	"lose-echoes": func(w *world, words []string) { w.echoLoss = w.parsePercentage(words[0]) },
	"slow-echoes": func(w *world, words []string) { w.echoDelay = w.parseDuration(words[0]) },
	"stranger":    (*world).moveStranger,
	"replay":      func(w *world, _ []string) { w.replay() },
	"vip":         func(w *world, words []string) { w.focus = vip(w.parseNumber(strings.TrimPrefix(words[0], "v")) - 1) },
	"dial":        func(w *world, words []string) { w.ports = w.parsePorts(words[0]) },
	"hang-up":     (*world).hangUp,
	"flows": func(w *world, words []string) {
		w.openFlows(w.parsePorts(words[0])[0], w.parseNumber(words[1]), w.parseDuration(words[2]))
	},
	"end-flows": func(w *world, words []string) {
		owners := w.machinesNamed(words)
		w.flows = those(w.flows, func(f *flow) bool { return f.owner == nil || !slices.Contains(owners, f.owner.machine) })
	},
	"wait":     func(w *world, words []string) { w.wait(w.parseDuration(words[0])) },
	"measure":  (*world).measure,
	"tolerate": func(w *world, words []string) { w.tolerated = append(w.tolerated, excuse(words[0])) },
	"expect":   func(w *world, words []string) { w.fail(w.expect(words)) },
	"forbid":   func(w *world, words []string) { w.forbidden = append(w.forbidden, words) },
	"allow":    func(w *world, _ []string) { w.forbidden = nil },
}

func (w *world) hangUp([]string) {
	w.closeAll(func(*connection) bool { return true })
	w.flows = nil
}

func (w *world) measure([]string) {
	w.outages, w.providers[w.focus].calls, w.moves = [config.MaxVIPs]outage{}, nil, 0
}

func withAgent(act func(*process)) func(*machine) {
	return func(m *machine) {
		if m.agent != nil {
			act(m.agent)
		}
	}
}

// forDuration makes a command that takes machines and then a duration.
func forDuration(act func(*machine, time.Duration)) func(*world, []string) {
	return func(w *world, words []string) {
		last := len(words) - 1
		for _, m := range w.machinesNamed(words[:last]) {
			act(m, w.parseDuration(words[last]))
		}
	}
}

// changeBackends takes machines, and then perhaps ports, as in "a b :80".
func (w *world) changeBackends(words []string, change func(*kernel, table.PortID, *backend)) {
	var ports []table.PortID
	last := len(words) - 1
	if list, given := strings.CutPrefix(words[last], ":"); given {
		words, ports = words[:last], w.parsePorts(list)
	}
	for _, m := range w.machinesNamed(words) {
		m.changeBackends(ports, func(port table.PortID, b *backend) { change(m.kernel, port, b) })
	}
}

func (w *world) declare(words []string, agentless bool) {
	for _, word := range words {
		if !strings.Contains(word, "=") {
			w.addMachine(word).agentless = agentless
		}
	}
	w.configure(words)
}

func (w *world) configure(words []string) {
	settings := slices.IndexFunc(words, func(word string) bool { return strings.Contains(word, "=") })
	if settings < 0 {
		return
	}
	for _, m := range w.machinesNamed(words[:settings]) {
		for _, setting := range words[settings:] {
			w.set(&m.config, setting)
		}
		for v, entry := range m.config.VIPs {
			w.unannounced[v] = w.unannounced[v] || !entry.HasHolder()
			w.announceBy[v] = entry.AnnounceBy
		}
		if m.agent != nil {
			m.agent.reload()
		}
	}
}

// partition takes "a b | c" for both directions, or "a b > c" to lose only what a and b send.
func (w *world) partition(words []string) {
	split := slices.IndexFunc(words, func(word string) bool { return word == "|" || word == ">" })
	block := func(from, to *host) {
		if _, deaf := to.deafTo[from]; !deaf {
			to.deafTo[from] = w.now
		}
	}
	for _, left := range w.hostsNamed(words[:split]) {
		for _, right := range w.hostsNamed(words[split+1:]) {
			block(left, right)
			if words[split] == "|" {
				block(right, left)
			}
		}
	}
}

func (w *world) heal() {
	w.noteSeparations()
	for _, m := range w.machines {
		for _, other := range w.machines {
			since, deaf := m.deafTo[other.host]
			if deaf && w.now-since >= noticeTime && m.candidateForAll() && other.candidateForAll() {
				w.noteRejoining(m, other)
			}
		}
	}
	for _, h := range w.hosts {
		clear(h.deafTo)
	}
}

// degrade takes the percentage of loss and the most by which a message is late.
func (w *world) degrade(words []string) {
	w.noteSeparations()
	w.loss, w.jitter = w.parsePercentage(words[0]), max(w.parseDuration(words[1]), wireDelay)
}

// moveStranger starts or stops a machine that answers for the VIP, and announces it when it starts.
func (w *world) moveStranger(words []string) {
	w.stranger.unplugged = words[0] == "leaves"
	if !w.stranger.unplugged {
		w.strangersVIP = w.focus
		w.announce(w.stranger, w.focus)
	}
}

// replay hands every agent all the reports ever sent, in any order.
func (w *world) replay() {
	for _, m := range w.machines {
		agent := m.gossiper()
		if agent == nil {
			continue
		}
		for _, i := range w.random.Perm(len(w.published)) {
			agent.do(func() { agent.receive(w.published[i]) })
		}
	}
}
