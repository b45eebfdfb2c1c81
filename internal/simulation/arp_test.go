package simulation

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/loader/table"
)

// A vip is one of the world's virtual addresses, counted from zero. Scripts count from v1.
type vip int

const firstVIP = 200 // the last byte of its address, which is above every machine's

func vipAt(address netip.Addr) vip { return vip(address.As4()[3]) - firstVIP }

func isVIP(address netip.Addr) bool { return vipAt(address) >= 0 }

func (v vip) address() netip.Addr { return netip.AddrFrom4([4]byte{10, 0, 0, byte(firstVIP + v)}) }

func (v vip) String() string { return fmt.Sprintf("v%d", int(v)+1) }

// An announcement is one host's gratuitous ARP for one VIP.
type announcement struct {
	from *host
	vip  vip
}

func (w *world) announce(from *host, v vip, except ...*host) {
	tell := func(to *host, arrive func()) {
		delete(to.missed, announcement{from, v})
		addressed := to != from && to.sharesSwitch(from) && !slices.Contains(except, to)
		if addressed && !w.send(from, to, arrive) {
			to.missed[announcement{from, v}] = w.now
		}
	}
	for _, c := range w.clients {
		tell(c.host, func() { w.learn(c, v, from.mac) })
	}
	for _, m := range w.machines {
		tell(m.host, func() { m.noteRival(v, from.mac) })
	}
}

// interject has the stranger come, announce once and go. Its frame reaches one machine at this very moment.
func (w *world) interject(at *machine, v vip) {
	w.logf("the stranger announces %s during %s's step", v, at.name)
	wasAway := w.stranger.unplugged
	w.stranger.unplugged = false
	w.announce(w.stranger, v, at.host)
	if w.stranger.reaches(at.host) {
		at.noteRival(v, w.stranger.mac)
	}
	w.stranger.unplugged = wasAway
}

func (w *world) learn(c *client, v vip, mac table.MAC) {
	if c.cache[v] != mac {
		c.cache[v] = mac
		w.logf("%s points to %s for %s", c.name, w.hostAt(mac).name, v)
		w.exerciseAll()
	}
}

// answerers returns the hosts that would answer an ARP request for a VIP.
func (w *world) answerers(v vip) (hosts []*host) {
	for _, m := range w.machines {
		if m.answersARP(v) || m.answersByProxy(v) {
			hosts = append(hosts, m.host)
		}
	}
	if !w.stranger.unplugged && w.strangersVIP == v {
		hosts = append(hosts, w.stranger)
	}
	return hosts
}

// spread plays a router that has a route to every node. It changes its mind at every packet, except where
// the connection has a flow under NAT, which nothing promises to carry through such a change.
func (w *world) spread(c *connection) *machine {
	available := func(m *machine) bool {
		return m.entry(c.vip) != nil && m.kernel.routes[c.vip] && !m.unplugged && m.onSubnet() && w.routesTo(m, c.vip)
	}
	if c.translator != nil && available(c.translator.machine) {
		return c.translator.machine
	}
	start := w.random.IntN(len(w.machines))
	for i := range w.machines {
		if m := w.machines[(start+i)%len(w.machines)]; available(m) {
			return m
		}
	}
	return nil
}

// nextHop follows a client's ARP cache, or the provider.
func (w *world) nextHop(c *client, v vip) *machine {
	if w.announceBy[v] == config.AnnounceByNotify {
		return w.providers[v].target
	}
	if c.cache[v] == (table.MAC{}) {
		for _, h := range w.answerers(v) {
			if w.asks(c.host, h) {
				c.cache[v] = h.mac
			}
		}
	}
	return w.machineAt(c.cache[v])
}

func (m *machine) answersARP(v vip) bool {
	entry := m.entry(v)
	return entry != nil && entry.Holder && !m.kernel.claims[v].yielded()
}

func (m *machine) answersByProxy(v vip) bool {
	return m.proxiesARP && m.kernel != nil && m.entry(v) == nil
}

func (m *machine) noteRival(v vip, mac table.MAC) {
	if m.entry(v) == nil {
		return
	}
	if !m.leased() && m.answersARP(v) {
		m.world.logf("%s's dataplane yields %s", m.name, v)
	}
	claims := &m.kernel.claims[v]
	claims.mac = mac
	claims.seen++
	if !m.leased() {
		claims.unattended = claims.seen
	}
}
