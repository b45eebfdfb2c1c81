package plan_test

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/xdplb/xdplb/loader/table"
)

// A client's ARP cache never expires, so only announcements can put it right.
type client struct {
	*host
	cache table.MAC
}

type connection struct {
	client *client
	port   uint16
	hash   uint64
	owner  *machine
	kernel *kernel // the owner's, when it accepted
}

func (c *connection) ownerLives() bool { return c.owner.kernel == c.kernel }

// traffic is a stream of new connections beside some long-lived ones.
type traffic struct {
	pace        time.Duration // between new connections
	ports       []uint16
	capacity    int
	connections []*connection

	outage outage
	// excused counts the resets of live owners' connections, by why they could not be avoided.
	excused map[excuse]int
	// tolerated lists the excuses that are good enough at present.
	tolerated []excuse
}

// An outage is the span of the new connections that failed.
type outage struct {
	failures    int
	first, last moment
}

// An outcome is what became of a packet.
type outcome int

const (
	lost outcome = iota
	taken
	reset
)

func (w *world) startTraffic() {
	w.traffic = traffic{pace: 2 * time.Millisecond, ports: []uint16{apiPort}, capacity: 90, excused: map[excuse]int{}}
	var tick func()
	tick = func() {
		w.openOne()
		if len(w.connections) > 0 {
			w.exercise(w.random.IntN(len(w.connections)))
		}
		w.after(w.pace, tick)
	}
	w.after(0, tick)
}

func (w *world) openOne() {
	c, result := w.dial(w.clients[w.random.IntN(len(w.clients))], w.ports[w.random.IntN(len(w.ports))])
	if result != taken {
		if w.outage.failures++; w.outage.failures == 1 {
			w.outage.first = w.now
		}
		w.outage.last = w.now
		return
	}
	// Now and then a long-lived connection makes way, so that all ages are present.
	if len(w.connections) == w.capacity && w.chance(w.pace.Seconds()*5) {
		if i := w.random.IntN(w.capacity); w.connections[i].ownerLives() {
			w.closeAt(i)
		}
	}
	if len(w.connections) < w.capacity {
		w.connections = append(w.connections, &connection{c.client, c.port, c.hash, c.owner, c.kernel})
		c.kernel.sockets[netip.AddrPortFrom(vip, c.port)]++
	}
}

func (w *world) dial(from *client, port uint16) (connection, outcome) {
	c := connection{client: from, port: port, hash: w.random.Uint64()}
	result, at := w.transmit(&c)
	if result == taken {
		c.owner, c.kernel = at, at.kernel
	}
	return c, result
}

func (w *world) closeAt(i int) {
	c := w.connections[i]
	c.kernel.sockets[netip.AddrPortFrom(vip, c.port)]--
	w.connections = slices.Delete(w.connections, i, i+1)
}

// closeAll ends the connections of a backend that has died.
func (w *world) closeAll(k *kernel, port uint16) {
	for i, c := range slices.Backward(w.connections) {
		if c.kernel == k && c.port == port {
			w.closeAt(i)
		}
	}
}

// exerciseAll follows every change of a table or a cache, so that no state is too brief to be tried.
func (w *world) exerciseAll() {
	for i := range slices.Backward(w.connections) {
		w.exercise(i)
	}
}

func (w *world) exercise(i int) {
	c := w.connections[i]
	if result, at := w.transmit(c); result == reset {
		if c.ownerLives() {
			w.judgeReset(c, at)
		}
		w.closeAt(i)
	}
}

func (w *world) learn(c *client, mac table.MAC) {
	if c.cache != mac {
		c.cache = mac
		w.logf("%s points to %s", c.name, w.hosts[mac[5]].name)
		w.exerciseAll()
	}
}

// transmit sends one packet, which is a SYN if the connection has no owner yet.
func (w *world) transmit(c *connection) (outcome, *machine) {
	first := w.nextHop(c.client)
	if first.entry() == nil || !c.client.reaches(first.host) {
		return lost, nil
	}
	result, at := w.walk(first, c)
	if result == taken && !at.reaches(c.client.host) {
		return lost, nil
	}
	return result, at
}

// nextHop follows the ARP cache, or plays a router that spreads packets over the nodes.
func (w *world) nextHop(c *client) *machine {
	if len(w.machines) > 0 && !w.machines[0].vipConfig().Announce {
		start := w.random.IntN(len(w.machines))
		for i := range w.machines {
			if m := w.machines[(start+i)%len(w.machines)]; m.entry() != nil && !m.unplugged {
				return m
			}
		}
		return nil
	}
	if c.cache == (table.MAC{}) {
		for _, h := range w.answerers() {
			if w.asks(c.host, h) {
				c.cache = h.mac
			}
		}
	}
	return w.machineAt(c.cache)
}

// walk is bpf/walk.h: two passes over the row, by the first node's table alone.
func (w *world) walk(first *machine, c *connection) (outcome, *machine) {
	entry := first.entry()
	service, _ := entry.Service(c.port)
	passes := [2]table.Roles{table.Live, table.MayOwn}
	if c.owner == nil {
		passes = [2]table.Roles{table.Ready, table.Fallback}
	}

	row := rowOf(service.Backends, c.hash, make([]table.Backend, 0, 2*table.RowLength))
	for pass, role := range passes {
		// A machine that rebooted with a new address is two members, until the old one is Gone.
		tried := make([]table.MemberID, 0, table.RowLength)
		for _, backend := range row {
			if backend.Roles&role == 0 {
				continue
			}
			station := slices.IndexFunc(entry.Stations, func(s table.Station) bool { return s.Member == backend.Member })
			m := w.machineAt(entry.Stations[station].MAC)
			if slices.Contains(tried, backend.Member) || m == first && backend.Member != first.kernel.table.Self {
				w.fail(fmt.Errorf("%s's walk loops through %s", first.name, m.name))
			}
			tried = append(tried, backend.Member)
			switch {
			case m != first && (m.entry() == nil || !first.reaches(m.host)):
				return lost, nil
			case m.takes(c, pass == 1):
				return taken, m
			case m != first && !m.reaches(first.host):
				return lost, nil
			}
		}
	}
	hasSuspect := slices.ContainsFunc(row, func(b table.Backend) bool { return b.Roles&(table.MayOwn|table.Live) == table.MayOwn })
	switch {
	case first.takes(c, true):
		return taken, first
	case service.Patient && (c.owner != nil || hasSuspect):
		return lost, nil
	default:
		return reset, first
	}
}

// rowOf orders backends by a rendezvous hash that, unlike table.Rows, can be asked for one slot.
func rowOf(backends []table.Backend, hash uint64, buffer []table.Backend) []table.Backend {
	score := func(b table.Backend) uint64 {
		x := (hash ^ uint64(b.Member.As4()[3])*0x9e3779b97f4a7c15) * 0xbf58476d1ce4e5b9
		return (x ^ x>>29) * 0x94d049bb133111eb
	}
	buffer = append(buffer, backends...)
	slices.SortFunc(buffer, func(a, b table.Backend) int { return cmp.Compare(score(a), score(b)) })
	return buffer[:min(len(buffer), table.RowLength)]
}

func (m *machine) takes(c *connection, secondPass bool) bool {
	if c.owner != nil {
		return c.kernel == m.kernel
	}
	service, _ := m.entry().Service(c.port)
	return m.kernel.listens(c.port) && (service.Accepting || secondPass)
}
