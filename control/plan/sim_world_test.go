package plan_test

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"sort"
	"strings"
	"time"

	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/loader/table"
)

// The simulation runs real planners inside a model of all that surrounds them:
//
//	sim_world_test.go    the clock and the network
//	sim_machine_test.go  a node's kernel, dataplane and backends
//	sim_agent_test.go    the loop that drives a planner
//	sim_gossip_test.go   what agents tell each other
//	sim_clients_test.go  ARP caches, connections and the walk
//	sim_checks_test.go   what must always hold
//	sim_script_test.go   the commands of a scenario
//	sim_expect_test.go   its expectations

const (
	probeInterval = 20 * time.Millisecond
	goneAfter     = 2 * time.Second
	apiPort       = 6443

	wireDelay = 200 * time.Microsecond
	never     = -time.Hour
)

var (
	epoch = time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC)
	vip   = netip.MustParseAddr("10.0.0.250")
)

// A moment is the virtual time since the epoch.
type moment = time.Duration

type event struct {
	at  moment
	run func()
}

// A host is anything with a port on the switch.
type host struct {
	name      string
	mac       table.MAC
	unplugged bool
	// deafTo has the hosts whose frames do not reach this one, and since when.
	deafTo map[*host]moment
	// missed says when each host's latest announcement failed to reach this one, if it did.
	missed map[*host]moment
}

// A world is one network segment with one VIP. Its seed decides everything that happens by chance.
type world struct {
	random *rand.Rand
	now    moment
	queue  []event // the next one last

	hosts    []*host
	machines []*machine
	clients  []*client
	stranger *host // unplugged while there is none

	loss    float64 // also the chance that a message comes twice
	lossyAt moment
	jitter  time.Duration // the most by which a message is late

	traffic
	// published has every report ever sent, to be replayed.
	published []plan.Report
	activity  activity
	refusal   error // the latest from a planner that would not take a report

	timeline []string
	failure  error
}

// activity counts what a quiet cluster does not do.
type activity struct{ revisions, syncs, tables, deaths, announcements int }

func newWorld(seed uint64) *world {
	w := &world{random: rand.New(rand.NewPCG(seed, 0)), jitter: wireDelay, lossyAt: never}
	w.stranger = w.addHost("stranger")
	w.stranger.unplugged = true
	w.clients = []*client{{host: w.addHost("x")}, {host: w.addHost("y")}}
	w.startTraffic()
	return w
}

func (w *world) addHost(name string) *host {
	h := &host{name: name, mac: table.MAC{2, 0, 0, 0, 0, byte(len(w.hosts))}, deafTo: map[*host]moment{}, missed: map[*host]moment{}}
	w.hosts = append(w.hosts, h)
	return h
}

func (w *world) clock() time.Time { return epoch.Add(w.now) }

func (w *world) after(delay time.Duration, run func()) {
	at := w.now + delay
	i := sort.Search(len(w.queue), func(i int) bool { return w.queue[i].at <= at })
	w.queue = slices.Insert(w.queue, i, event{at, run})
}

// wait lets time pass, up to the first failure.
func (w *world) wait(duration time.Duration) {
	end := w.now + duration
	for w.failure == nil && w.queue[len(w.queue)-1].at <= end {
		next := w.queue[len(w.queue)-1]
		w.queue, w.now = w.queue[:len(w.queue)-1], next.at
		next.run()
	}
	if w.failure == nil {
		w.now = end
	}
}

// within waits until check passes, and fails with its last error if that takes too long.
func (w *world) within(limit time.Duration, check func() error) {
	for deadline := w.now + limit; w.failure == nil; w.wait(probeInterval) {
		err := check()
		if err == nil {
			return
		}
		if w.now >= deadline {
			w.fail(err)
		}
	}
}

func (w *world) logf(format string, args ...any) {
	w.timeline = append(w.timeline, fmt.Sprintf("%9.4f  ", w.now.Seconds())+fmt.Sprintf(format, args...))
}

func (w *world) fail(err error) {
	if w.failure == nil && err != nil {
		w.failure = err
		w.logf("FAILED: %v", err)
	}
}

func (w *world) history() string { return strings.Join(w.timeline, "\n") }

func (w *world) chance(probability float64) bool {
	return probability > 0 && w.random.Float64() < probability
}

func (w *world) upTo(limit time.Duration) time.Duration {
	return time.Duration(w.random.Int64N(int64(limit)))
}

func (w *world) delay() time.Duration { return wireDelay + w.upTo(w.jitter) }

func (h *host) reaches(to *host) bool {
	_, deaf := to.deafTo[h]
	return !deaf && !h.unplugged && !to.unplugged
}

func (h *host) talksWith(other *host) bool { return h.reaches(other) && other.reaches(h) }

// send carries a datagram, which may be lost, overtaken or doubled. It reports whether one will arrive.
func (w *world) send(from, to *host, arrive func()) bool {
	if !from.reaches(to) || w.chance(w.loss) {
		return false
	}
	w.after(w.delay(), arrive)
	if w.chance(w.loss) {
		w.after(w.delay(), arrive)
	}
	return true
}

// asks reports whether a question and its answer both get through.
func (w *world) asks(from, to *host) bool {
	return from.talksWith(to) && !w.chance(w.loss) && !w.chance(w.loss)
}

// announce broadcasts a gratuitous ARP for the VIP.
func (w *world) announce(from *host) {
	tell := func(to *host, arrive func()) {
		delete(to.missed, from)
		if to != from && !w.send(from, to, arrive) {
			to.missed[from] = w.now
		}
	}
	for _, c := range w.clients {
		tell(c.host, func() { w.learn(c, from.mac) })
	}
	for _, m := range w.machines {
		tell(m.host, func() { m.noteRival(from.mac) })
	}
}

// answerers returns the hosts that would answer an ARP request for the VIP.
func (w *world) answerers() (hosts []*host) {
	for _, m := range w.machines {
		if m.answersARP() || m.answersByProxy() {
			hosts = append(hosts, m.host)
		}
	}
	if !w.stranger.unplugged {
		hosts = append(hosts, w.stranger)
	}
	return hosts
}

// machineAt returns nil for a MAC that is not a machine's.
func (w *world) machineAt(mac table.MAC) *machine {
	if i := int(mac[5]) - (len(w.hosts) - len(w.machines)); i >= 0 {
		return w.machines[i]
	}
	return nil
}

func (w *world) machineOf(id table.MemberID) *machine { return w.machines[id.As4()[3]-1] }
