package backend

import (
	"errors"
	"maps"
	"net/netip"
	"runtime"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xdplb/xdplb/control/cluster"
	"github.com/xdplb/xdplb/control/config"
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
	// Lists has the open ones whose clients are on other machines, by VIP.
	Lists map[netip.Addr]*cluster.ConnectionList
}

func newCensus(vips []netip.Addr) Census {
	census := Census{
		Sockets: map[netip.AddrPort]int{}, Open: map[netip.AddrPort]int{}, Flows: map[netip.AddrPort]int{},
		Lists: map[netip.Addr]*cluster.ConnectionList{},
	}
	for _, vip := range vips {
		census.Lists[vip] = &cluster.ConnectionList{VIP: vip}
	}
	return census
}

// TotalOpen counts the open connections over all services.
func (c Census) TotalOpen() (total int) {
	for _, count := range c.Open {
		total += count
	}
	return total
}

type censusTaker struct {
	dataplane *loader.Dataplane
	conntrack netfilter.Conntrack

	last         Census
	lastAccepted uint64
	taken        time.Time
	took         time.Duration
}

// take returns the last census, or a new one if that is forced or worth its cost.
func (t *censusTaker) take(vips []config.VIP, force bool) (census Census, fresh bool, err error) {
	accepted, err := t.dataplane.Accepted()
	if err != nil {
		return Census{}, false, err
	}
	if !force && time.Since(t.taken) < t.rest(accepted != t.lastAccepted) {
		return t.last, false, nil
	}

	var addresses []netip.Addr
	for _, vip := range vips {
		addresses = append(addresses, vip.Address)
	}
	census = newCensus(addresses)
	took, err := cpuTime(func() error {
		return errors.Join(sockets.VisitConnections(addresses, census.addSocket), t.addTranslations(&census, vips), t.dataplane.SweepFlows(census.addFlow))
	})
	t.last, t.lastAccepted, t.taken, t.took = census, accepted, time.Now(), took
	return census, true, err
}

// addTranslations spares the kernel a walk through conntrack's table where the dataplane has never found anything there.
func (t *censusTaker) addTranslations(census *Census, vips []config.VIP) error {
	found, err := t.dataplane.Translated()
	if err != nil || found == 0 && loader.AsksConntrack() {
		return err
	}
	err = t.conntrack.VisitTranslations(slices.Collect(maps.Keys(census.Lists)), func(translation netfilter.Translation) {
		census.Translated++
		census.addSocket(sockets.Connection{Local: translation.Service, Remote: translation.Client, Open: translation.Open})
	})
	if !errors.Is(err, netfilter.ErrNoConntrack) {
		return err
	}
	if found > 0 {
		census.Incomplete = err
		// Any service may have some, and must keep its place in the rows.
		for _, vip := range vips {
			for _, service := range vip.Services {
				census.Sockets[netip.AddrPortFrom(vip.Address, service.Port)]++
			}
		}
	}
	return nil
}

// rest is how long the last census stands.
func (t *censusTaker) rest(accepting bool) time.Duration {
	switch {
	case accepting:
		return censusRestFactor * t.took
	case len(t.last.Sockets)+len(t.last.Flows) == 0:
		return emptyCensusInterval
	default:
		return max(quietCensusInterval, censusRestFactor*t.took, min(quietRestFactor*t.took, emptyCensusInterval))
	}
}

func (c Census) addSocket(connection sockets.Connection) {
	c.Sockets[connection.Local]++
	if connection.Open {
		c.addOpen(connection.Local, connection.Remote)
	}
}

// addFlow keeps a flow unless its VIP has left the config.
func (c Census) addFlow(flow loader.Flow) (keep bool) {
	c.Flows[flow.Service]++
	if flow.State == loader.FlowOpen {
		c.addOpen(flow.Service, flow.Client)
	}
	return c.Lists[flow.Service.Addr()] != nil
}

func (c Census) addOpen(service, client netip.AddrPort) {
	c.Open[service]++
	if list := c.Lists[service.Addr()]; list != nil && client.Addr() != list.VIP {
		list.Add(service.Port(), client)
	}
}

// cpuTime measures work without the time that it waited for a CPU, of which a busy node has plenty.
func cpuTime(work func() error) (time.Duration, error) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()

	var start, end unix.Timespec
	err := errors.Join(unix.ClockGettime(unix.CLOCK_THREAD_CPUTIME_ID, &start), work(), unix.ClockGettime(unix.CLOCK_THREAD_CPUTIME_ID, &end))
	return time.Duration(end.Nano() - start.Nano()), err
}
