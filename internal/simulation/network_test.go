package simulation

import (
	"net/netip"
	"time"

	"github.com/xdplb/xdplb/loader/table"
)

const wireDelay = 200 * time.Microsecond

// The network is one switch, which has every VIP, and one router.
type network struct {
	hosts    []*host
	router   *host
	stranger *host // unplugged while there is none
	// strangersVIP is the one that the stranger answers for.
	strangersVIP vip

	loss    float64 // also the chance that a message comes twice
	lossyAt moment
	jitter  time.Duration // the most by which a message is late
	// echoLoss and echoDelay affect only echoes and path probes.
	echoLoss  float64
	echoDelay time.Duration
}

// A host is anything with a port on the network.
type host struct {
	name      string
	mac       table.MAC
	unplugged bool
	// behindRouter puts it on a second switch, which only IP packets reach.
	behindRouter bool
	// deafTo has the hosts whose frames do not reach this one, and since when.
	deafTo map[*host]moment
	// missed says when the latest of each announcement failed to reach this host, if it did.
	missed map[announcement]moment
}

// A filter is what a machine's switch port drops.
type filter string

const (
	filterNothing filter = ""
	filterTries   filter = "tries"   // frames with a client's address, to or from another node
	filterAnswers filter = "answers" // frames from a VIP
	filterState   filter = "state"   // tries, and answers to what has not come in by the same port
	filterTunnel  filter = "tunnel"  // tries, whether bare or wrapped
)

func (f filter) passesTries() bool { return f == filterNothing || f == filterAnswers }

const linkMTU table.MTU = 1500

func (w *world) startNetwork() {
	w.jitter, w.lossyAt = wireDelay, never
	w.router, w.stranger = w.addHost("router"), w.addHost("stranger")
	w.stranger.unplugged = true
}

func (w *world) addHost(name string) *host {
	h := &host{name: name, mac: table.MAC{2, 0, 0, 0, 0, byte(len(w.hosts))}, deafTo: map[*host]moment{}, missed: map[announcement]moment{}}
	w.hosts = append(w.hosts, h)
	return h
}

func (w *world) hostAt(mac table.MAC) *host { return w.hosts[mac[5]] }

// machineAt returns nil for a MAC that is not a machine's.
func (w *world) machineAt(mac table.MAC) *machine {
	i := int(mac[5]) - (len(w.hosts) - len(w.machines))
	if i < 0 {
		return nil
	}
	return w.machines[i]
}

// machineOf returns the machine that has an address, or once had it.
func (w *world) machineOf(address netip.Addr) *machine { return w.machines[address.As4()[3]-1] }

// recipient returns the machine that a frame leads to, or nil. The router goes by the address.
func (w *world) recipient(from *machine, mac table.MAC, address netip.Addr) *machine {
	if mac == w.router.mac && !isVIP(address) {
		return w.machineOf(address)
	}
	to := w.machineAt(mac)
	if to == nil || !from.sharesSwitch(to.host) {
		return nil
	}
	return to
}

func (w *world) delay() time.Duration { return wireDelay + w.upTo(w.jitter) }

func (h *host) sharesSwitch(other *host) bool { return h.behindRouter == other.behindRouter }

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
	return from == to || from.talksWith(to) && !w.chance(w.loss) && !w.chance(w.loss)
}
