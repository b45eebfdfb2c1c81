package plan_test

import (
	"fmt"
	"slices"
	"strconv"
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
	if act, found := machineCommands[words[0]]; found {
		for _, m := range w.machinesNamed(words[1:]) {
			act(m)
		}
	} else if act, found := worldCommands[words[0]]; found {
		act(w, words[1:])
	} else {
		w.fail(fmt.Errorf("unknown command %q", words[0]))
	}
}

var machineCommands = map[string]func(*machine){
	"boot":      (*machine).boot,
	"power-off": (*machine).cutPower,
	"start":     (*machine).startAgent,
	"kill":      func(m *machine) { m.agent = nil },
	"stop":      withAgent((*agent).stop),
	"unplug":    func(m *machine) { m.setCarrier(false) },
	"plug":      func(m *machine) { m.setCarrier(true) },
	"drain":     func(m *machine) { m.drained = true },
	"undrain":   func(m *machine) { m.drained = false },
	"serve":     withBackends(func(b *backend) { *b = backend{listening: true, ready: true} }),
	"listen":    withBackends(func(b *backend) { b.listening = true }),
	"readdress": (*machine).readdress,
	"proxy-arp": func(m *machine) { m.proxiesARP = true },
	"unready":   withBackends(func(b *backend) { b.ready = false }),
	"unlisten":  withBackends(func(b *backend) { b.listening = false }),
	"crash": func(m *machine) {
		m.changeBackends(func(port uint16, b *backend) {
			*b = backend{}
			m.world.closeAll(m.kernel, port)
		})
	},
}

var worldCommands = map[string]func(*world, []string){
	"nodes":     (*world).declare,
	"configure": (*world).configure,
	"stall":     (*world).stall,
	"partition": (*world).partition,
	"heal":      func(w *world, _ []string) { w.heal() },
	"network":   (*world).degrade,
	"stranger":  (*world).moveStranger,
	"replay":    func(w *world, _ []string) { w.replay() },
	"dial":      func(w *world, words []string) { w.ports = w.parsePorts(words[0]) },
	"wait":      func(w *world, words []string) { w.wait(w.parseDuration(words[0])) },
	"measure":   func(w *world, _ []string) { w.outage = outage{} },
	"tolerate":  func(w *world, words []string) { w.tolerated = append(w.tolerated, excuse(words[0])) },
	"expect":    func(w *world, words []string) { w.fail(w.expect(words)) },
}

func withAgent(act func(*agent)) func(*machine) {
	return func(m *machine) {
		if m.agent != nil {
			act(m.agent)
		}
	}
}

func withBackends(change func(*backend)) func(*machine) {
	return func(m *machine) { m.changeBackends(func(_ uint16, b *backend) { change(b) }) }
}

func (w *world) declare(words []string) {
	for _, word := range words {
		if !strings.Contains(word, "=") {
			w.addMachine(word)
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
		m.config.VIPs = slices.Clone(m.config.VIPs)
		for _, setting := range words[settings:] {
			w.set(&m.config, setting)
		}
		if a := m.agent; a != nil {
			a.reload()
		}
	}
}

func (w *world) set(cfg *config.Config, setting string) {
	switch key, value, _ := strings.Cut(setting, "="); key {
	case "priority":
		cfg.Priority = config.Priority(w.parseNumber(value))
	case "ports":
		cfg.VIPs[0].Services = servicesOn(w.parsePorts(value)...)
	case "forwarding":
		cfg.VIPs[0].Forwarding = config.Forwarding(value)
	case "onConflict":
		cfg.VIPs[0].OnConflict = config.OnConflict(value)
	case "announce":
		cfg.VIPs[0].Announce = value == "true"
	default:
		w.fail(fmt.Errorf("unknown setting %q", setting))
	}
}

func (w *world) stall(words []string) {
	last := len(words) - 1
	for _, m := range w.machinesNamed(words[:last]) {
		if m.agent != nil {
			m.agent.stall(w.parseDuration(words[last]))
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
			if deaf && w.now-since >= noticeTime && m.candidate() && other.candidate() {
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
	w.loss = float64(w.parseNumber(strings.TrimSuffix(words[0], "%"))) / 100
	w.jitter = max(w.parseDuration(words[1]), wireDelay)
}

// moveStranger starts or stops a machine that answers for the VIP, and announces it when it starts.
func (w *world) moveStranger(words []string) {
	if w.stranger.unplugged = words[0] == "leaves"; !w.stranger.unplugged {
		w.announce(w.stranger)
	}
}

// replay hands every agent all the reports ever sent, in any order.
func (w *world) replay() {
	for _, m := range w.machines {
		if a := m.agent; a != nil {
			for _, i := range w.random.Perm(len(w.published)) {
				a.do(func() { a.receive(w.published[i]) })
			}
		}
	}
}

func (w *world) hostsNamed(words []string) (hosts []*host) {
	for _, word := range words {
		if i := slices.IndexFunc(w.hosts, func(h *host) bool { return h.name == word }); i >= 0 {
			hosts = append(hosts, w.hosts[i])
		} else {
			w.fail(fmt.Errorf("unknown host %q", word))
		}
	}
	return hosts
}

func (w *world) machinesNamed(words []string) (machines []*machine) {
	for _, h := range w.hostsNamed(words) {
		machines = append(machines, w.machineAt(h.mac))
	}
	return machines
}

func (w *world) nameOf(id table.MemberID) string { return w.machineOf(id).name }

// expandRanges turns w1..3 into w1 w2 w3.
func expandRanges(words []string) (expanded []string) {
	for _, word := range words {
		var prefix rune
		var first, last int
		if !strings.Contains(word, "..") {
			expanded = append(expanded, word)
		} else if _, err := fmt.Sscanf(word, "%c%d..%d", &prefix, &first, &last); err != nil {
			panic(fmt.Sprintf("bad range %q", word))
		}
		for i := first; i > 0 && i <= last; i++ {
			expanded = append(expanded, string(prefix)+strconv.Itoa(i))
		}
	}
	return expanded
}

func (w *world) parseDuration(word string) time.Duration {
	duration, err := time.ParseDuration(word)
	w.fail(err)
	return duration
}

func (w *world) parseNumber(word string) int {
	number, err := strconv.Atoi(word)
	w.fail(err)
	return number
}

func (w *world) parsePorts(word string) (ports []uint16) {
	for port := range strings.SplitSeq(word, ",") {
		ports = append(ports, uint16(w.parseNumber(port)))
	}
	return ports
}
