package backend

import (
	"cmp"
	"errors"
	"maps"
	"net/netip"
	"runtime"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xdplb/xdplb/control/cluster"
	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/control/sockets"
	"github.com/xdplb/xdplb/internal/netfilter"
	"github.com/xdplb/xdplb/loader"
)

const (
	// quietCensusInterval notices connections closing, of which the dataplane says nothing.
	quietCensusInterval = time.Second
	// emptyCensusInterval replaces it when there are none. Only this node's own clients open any unseen.
	emptyCensusInterval = 5 * time.Second
	// censusRestFactor keeps the counting of very many sockets within 2% of a core.
	censusRestFactor = 50
	// quietRestFactor lets it rest longer when no connection is new.
	quietRestFactor = 400
)

// A Census is this node's sockets on the VIPs at one moment.
type Census struct {
	// Sockets counts them in every state, and Open those that the backend has not closed.
	Sockets, Open map[netip.AddrPort]int
	// Translated counts those among them that the host's netfilter leads to another port or address.
	Translated int
	// Incomplete says why translated connections could not be counted, although there have been some.
	Incomplete error
	// Flows counts the connections under NAT in every state. Open and Lists include the open ones.
	Flows map[netip.AddrPort]int
	// Served splits Open by where the connections end, and OwnClients counts those that also begin on this node.
	Served     map[Leg]int
	OwnClients map[netip.AddrPort]int
	// UDPFlows counts those of the UDP services, which all else here leaves out.
	UDPFlows map[netip.AddrPort]plan.UDPFlows
	// Lists has the open ones whose clients are on other machines, by VIP.
	Lists map[netip.Addr]*cluster.ConnectionList
}

// A Leg is a service's connections that end in one place.
type Leg struct {
	Service netip.AddrPort
	// Through is the backend of flows under NAT, and zero for this node's own.
	Through netip.Addr
}

func newCensus(vips []netip.Addr) Census {
	census := Census{
		Sockets: map[netip.AddrPort]int{}, Open: map[netip.AddrPort]int{}, Flows: map[netip.AddrPort]int{},
		UDPFlows: map[netip.AddrPort]plan.UDPFlows{},
		Served:   map[Leg]int{}, OwnClients: map[netip.AddrPort]int{}, Lists: map[netip.Addr]*cluster.ConnectionList{},
	}
	for _, vip := range vips {
		census.Lists[vip] = &cluster.ConnectionList{VIP: vip}
	}
	return census
}

// TotalOpen counts the open connections and UDP flows over all services.
func (c Census) TotalOpen() (total int) {
	for _, count := range c.Open {
		total += count
	}
	for _, flows := range c.UDPFlows {
		total += flows.Open
	}
	return total
}

// assumingConnections returns a copy in which every service has at least one open connection. A zero
// would take the node out of the rows and end `drain --wait`, and only a count may do that.
func (c Census) assumingConnections(vips []config.VIP) Census {
	c.Sockets, c.Open = atLeastOne(c.Sockets, vips), atLeastOne(c.Open, vips)
	c.UDPFlows = assumingUDPFlows(c.UDPFlows, vips)
	return c
}

func atLeastOne(counts map[netip.AddrPort]int, vips []config.VIP) map[netip.AddrPort]int {
	raised := map[netip.AddrPort]int{}
	for _, vip := range vips {
		for _, service := range vip.Services {
			if id := service.PortID().On(vip.Address); !id.IsUDP() {
				raised[id.AddrPort()] = 1
			}
		}
	}
	maps.Copy(raised, counts) // It has no zeros.
	return raised
}

// A censusTaker keeps a census as current as is worth its cost.
type censusTaker struct {
	kernel kernel

	// census is never part of a count: after a failure, which err then has, it rests on the last whole one.
	census Census
	err    error

	lastAccepted uint64
	taken        time.Time
	took         time.Duration
}

// refresh counts again if that is forced or due, and reports whether it has tried.
func (t *censusTaker) refresh(vips []config.VIP, force bool) (tried bool) {
	accepted, err := t.kernel.Accepted()
	mayBeOutdated := accepted != t.lastAccepted || err != nil || t.err != nil
	if !force && time.Since(t.taken) < t.rest(mayBeOutdated) {
		return false
	}

	var census Census
	t.took = cpuTime(func() { census, t.err = t.count(vips) })
	if t.err != nil {
		census = t.census.assumingConnections(vips)
	}
	t.census, t.lastAccepted, t.taken = census, accepted, time.Now()
	return true
}

func (t *censusTaker) count(vips []config.VIP) (Census, error) {
	var addresses []netip.Addr
	for _, vip := range vips {
		addresses = append(addresses, vip.Address)
	}
	census := newCensus(addresses)
	socketsErr := t.kernel.VisitConnections(addresses, census.addSocket)
	translationsErr := t.addTranslations(&census, vips)
	flowsErr := t.kernel.SweepFlows(census.addFlow) // Expired flows must go even while sockets can't be listed.
	return census, cmp.Or(socketsErr, translationsErr, flowsErr, t.addUDPFlows(&census))
}

// addTranslations spares the kernel a walk through conntrack's table where the dataplane has never found anything there.
func (t *censusTaker) addTranslations(census *Census, vips []config.VIP) error {
	found, err := t.kernel.Translated()
	if err != nil || found == 0 && loader.AsksConntrack() {
		return err
	}
	err = t.kernel.VisitTranslations(slices.Collect(maps.Keys(census.Lists)), func(translation netfilter.Translation) {
		census.Translated++
		census.addSocket(sockets.Connection{Local: translation.Service, Remote: translation.Client, Open: translation.Open})
	})
	if !errors.Is(err, netfilter.ErrNoConntrack) {
		return err
	}
	if found > 0 {
		census.Incomplete = err
		// Any service may have some, and must keep its place in the rows.
		census.Sockets = atLeastOne(census.Sockets, vips)
	}
	return nil
}

// rest is how long the last census stands.
func (t *censusTaker) rest(mayBeOutdated bool) time.Duration {
	switch {
	case mayBeOutdated:
		return censusRestFactor * t.took
	case len(t.census.Sockets)+len(t.census.Flows)+len(t.census.UDPFlows) == 0:
		return emptyCensusInterval
	default:
		return max(quietCensusInterval, censusRestFactor*t.took, min(quietRestFactor*t.took, emptyCensusInterval))
	}
}

func (c Census) addSocket(connection sockets.Connection) {
	if connection.Remote.Port() == loader.SelfTestPort && !connection.Open {
		return
	}
	c.Sockets[connection.Local]++
	if connection.Open {
		c.addOpen(Leg{Service: connection.Local}, connection.Remote)
	}
}

// addFlow keeps a flow unless its VIP has left the config.
func (c Census) addFlow(flow loader.Flow) (keep bool) {
	c.Flows[flow.Service]++
	if flow.State == loader.FlowOpen {
		c.addOpen(Leg{flow.Service, flow.Backend.Addr()}, flow.Client)
	}
	return c.Lists[flow.Service.Addr()] != nil
}

func (c Census) addOpen(leg Leg, client netip.AddrPort) {
	c.Open[leg.Service]++
	c.Served[leg]++
	if client.Addr() == leg.Service.Addr() {
		c.OwnClients[leg.Service]++
	} else if list := c.Lists[leg.Service.Addr()]; list != nil {
		list.Add(leg.Service.Port(), client)
	}
}

// cpuTime measures work without the time that it waited for a CPU, of which a busy node has plenty.
func cpuTime(work func()) time.Duration {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()

	// Reading fails only for an unknown clock.
	var start, end unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_THREAD_CPUTIME_ID, &start)
	work()
	_ = unix.ClockGettime(unix.CLOCK_THREAD_CPUTIME_ID, &end)
	return time.Duration(end.Nano() - start.Nano())
}
