package simulation

import (
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/loader/table"
)

// A client's ARP cache never expires, so only announcements can put it right.
type client struct {
	*host
	cache [config.MaxVIPs]table.MAC
}

// A connection is a client's or, without one, that of a node's own process. One to a UDP port is a flow.
type connection struct {
	client   *client
	vip      vip
	port     table.PortID
	hash     uint64
	openedAt moment

	// enteredBy is the node that its latest packet reached first.
	enteredBy *machine
	// owner is the kernel whose backend accepted it, or took a flow's latest datagram, and forwarded says that it came there as a try.
	owner     *kernel
	forwarded bool
	// translator is the kernel that turned it from the VIP to a backend's own address: by NAT or, for an
	// own process, in the connect hook. It then goes from source to target.
	translator *kernel
	source     netip.Addr
	target     netip.AddrPort
	// mistaken says that the translator's table had an earlier instance at the target.
	mistaken bool
	// hint is where the kernel that last forwarded it found it.
	hint hint
	// notes are what the kernels that have taken a flow remember of it.
	notes []*flowNote
}

// translate notes that a node has had a new connection accepted at a backend's own address.
func (c *connection) translate(by, to *machine, target netip.AddrPort) {
	c.owner, c.translator, c.source, c.target = to.kernel, by.kernel, by.address, target
	c.mistaken = slices.ContainsFunc(by.kernel.table.Members, func(m table.Member) bool {
		return m.ID == to.id() && m.Instance != 0 && m.Instance != to.kernel.instance
	})
}

func (c *connection) String() string {
	text := fmt.Sprintf("a connection to %s:%s that %s accepted at %.4f", c.vip, c.port, c.owner.name, c.openedAt.Seconds())
	switch {
	case c.client == nil:
		return text + " from a process on " + c.translator.name
	case c.translator != nil:
		return text + " by NAT on " + c.translator.name
	default:
		return text
	}
}

func (c *connection) isUDP() bool { return c.port.Protocol == table.UDP }

// opens reports whether its next packet is a SYN.
func (c *connection) opens() bool { return c.owner == nil && !c.isUDP() }

func (c *connection) service() table.ServiceID { return c.port.On(c.vip.address()) }

// anchor is the kernel that a client's packets have to find.
func (c *connection) anchor() *kernel {
	if c.translator != nil {
		return c.translator
	}
	return c.owner
}

// viable reports whether all that it depends on is still there, so that a reset would do harm.
func (c *connection) viable() bool {
	if !c.owner.runs() || c.translator == nil {
		return c.owner.runs()
	}
	return c.translator.runs() && c.source == c.translator.address && c.target.Addr() == c.owner.address
}

// traffic is a stream of new connections beside some long-lived ones.
type traffic struct {
	clients  []*client
	pace     time.Duration // between new connections
	ports    []table.PortID
	capacity int
	// unannounced has the VIPs that a router spreads over the nodes.
	unannounced [config.MaxVIPs]bool
	announceBy  [config.MaxVIPs]config.AnnounceBy
	providers   [config.MaxVIPs]provider
	connections []*connection
	flows       []*flow
	// moves counts the times that a flow changed its backend.
	moves   int
	outages [config.MaxVIPs]outage

	// diallers are the machines whose own processes use the VIPs, and steered those processes' connections.
	diallers []*machine
	steered  []*connection
}

// An outage is the span of the new connections that failed.
type outage struct {
	failures    int
	first, last moment
}

func (w *world) startTraffic() {
	w.traffic = traffic{pace: 2 * time.Millisecond, ports: []table.PortID{tcp(apiPort)}, capacity: 90}
	w.clients = []*client{{host: w.addHost("x")}, {host: w.addHost("y")}}
	var tick func()
	tick = func() {
		v, port := vip(w.random.IntN(int(w.vips))), pick(w, w.ports...)
		w.open(v, port)
		if len(w.connections) > 0 {
			w.exercise(w.random.IntN(len(w.connections)))
		}
		if len(w.diallers) > 0 && port.Protocol == table.TCP {
			pick(w, w.diallers...).openOwn(v, port)
		}
		w.after(w.pace, tick)
	}
	w.after(0, tick)
}

func (w *world) open(v vip, port table.PortID) {
	c, result := w.dial(pick(w, w.clients...), v, port)
	if result == taken {
		if !c.isUDP() {
			w.keep(&w.connections, c)
		}
		return
	}
	outage := &w.outages[v]
	if outage.failures == 0 {
		outage.first = w.now
	}
	outage.failures++
	outage.last = w.now
}

func (w *world) dial(from *client, v vip, port table.PortID) (connection, outcome) {
	c := connection{client: from, vip: v, port: port, hash: w.random.Uint64(), openedAt: w.now}
	result, _ := w.transmit(&c)
	return c, result
}

// keep makes a connection long-lived if there is room. Now and then one makes way, so that all ages are present.
func (w *world) keep(open *[]*connection, c connection) {
	if len(*open) == w.capacity && w.chance(w.pace.Seconds()*5) {
		i := w.random.IntN(w.capacity)
		if (*open)[i].viable() {
			*open = slices.Delete(*open, i, i+1)
		}
	}
	if len(*open) < w.capacity {
		*open = append(*open, new(c))
	}
}

// closeAll ends the connections that meet a condition, whoever opened them.
func (w *world) closeAll(meets func(*connection) bool) {
	w.connections, w.steered = slices.DeleteFunc(w.connections, meets), slices.DeleteFunc(w.steered, meets)
}

// exerciseAll follows every change of a table or a cache, so that no state is too brief to be tried.
func (w *world) exerciseAll() {
	for i := range slices.Backward(w.connections) {
		w.exercise(i)
	}
	for _, f := range w.flows {
		if f.isBusy() {
			w.sendDatagram(f)
		}
	}
}

func (w *world) exercise(i int) {
	c := w.connections[i]
	result, at := w.transmit(c)
	if result != reset {
		return
	}
	if c.viable() {
		w.judge(c, at, w.excuseForReset(c, at))
	}
	w.connections = slices.Delete(w.connections, i, i+1)
}

// openOwn is bpf/connect.h. The connections stay idle, so only the node's agent can end one whose backend has died.
func (m *machine) openOwn(v vip, port table.PortID) {
	peers := m.steersTo(v, port)
	if len(peers) == 0 {
		return
	}
	w := m.world
	target := pick(w, peers...)
	to := w.machineOf(target.Addr())
	if m.connect(to, target) == taken {
		c := connection{vip: v, port: port, openedAt: w.now}
		c.translate(m, to, target)
		w.keep(&w.steered, c)
	}
}

// steersTo returns the peers that the node's own processes are sent to, if they are not left to its own backend.
func (m *machine) steersTo(v vip, port table.PortID) []netip.AddrPort {
	if m.kernel == nil {
		return nil
	}
	entry, _ := m.kernel.table.VIP(v.address())
	service, _ := entry.ServiceOn(port)
	if service.Accepting && m.kernel.backends[port].listening {
		return nil
	}
	return service.Peers
}
