package control

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"sync/atomic"

	"github.com/xdplb/xdplb/control/cluster"
	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/control/frame"
	"github.com/xdplb/xdplb/control/host"
	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/internal/duplicates"
	"github.com/xdplb/xdplb/loader/table"
)

// discovery finds other members, by their beacons and from the config's peers, and lets them find this one.
type discovery struct {
	cluster    *cluster.Cluster
	listener   *cluster.BeaconListener
	sender     *frame.Sender
	duplicates *duplicates.Detector
	stop       context.CancelFunc // nil until it listens
	ended      chan error
	// neighbourhood is written by the loop and read on each beacon.
	neighbourhood atomic.Pointer[neighbourhood]
	beacons       int
}

type neighbourhood struct {
	network host.Network
	sites   host.Sites
	// joined has the addresses of the live members.
	joined map[netip.Addr]bool
}

func (d *discovery) update(network host.Network, sites host.Sites, views []plan.VIPView) {
	joined := map[netip.Addr]bool{}
	for _, view := range views {
		for _, member := range view.Members {
			if member.Live {
				joined[member.ID.Addr], joined[member.Address] = true, true
			}
		}
	}
	d.neighbourhood.Store(&neighbourhood{network, sites, joined})
}

func (n *neighbourhood) isNew(address netip.Addr) bool {
	return !n.joined[address] && !n.network.Has(address)
}

// open listens at once, ahead of the agent's other tasks, because the start needs to hear of duplicates.
func (d *discovery) open(members *cluster.Cluster, sender *frame.Sender) (err error) {
	d.cluster, d.sender, d.duplicates = members, sender, duplicates.NewDetector(sender.Broadcast)
	if d.listener, err = cluster.ListenForBeacons(); err != nil {
		return err
	}
	d.listener.Others = d.duplicates

	ctx, stop := context.WithCancel(context.Background())
	d.stop, d.ended = stop, make(chan error, 1)
	go func() {
		d.ended <- d.listener.Run(ctx, d.hearBeacon)
		close(d.ended)
	}()
	return nil
}

// watch returns the listener's failure, if it has one before ctx ends.
func (d *discovery) watch(ctx context.Context) error {
	select {
	case <-ctx.Done():
		return nil
	case err := <-d.ended:
		return err
	}
}

// close returns once the sender is no longer in use.
func (d *discovery) close() {
	if d.stop != nil {
		d.stop()
		<-d.ended
	}
}

// hearBeacon joins whoever shares a VIP. Anyone can send a beacon, so only its own segment is dialled.
func (d *discovery) hearBeacon(from netip.Addr, vips []netip.Addr) {
	around := d.neighbourhood.Load()
	if around == nil {
		return // The agent is still starting.
	}
	if _, isVIP := around.sites[from]; isVIP || !around.isNew(from) {
		return
	}
	if slices.ContainsFunc(vips, func(vip netip.Addr) bool { return around.sites[vip].Interface.MayNeighbour(from) }) {
		d.cluster.FollowBeacon(from)
	}
}

func (d *discovery) joinPeers(peers []netip.Addr) {
	around := d.neighbourhood.Load()
	for _, peer := range peers {
		if around.isNew(peer) {
			d.cluster.JoinPeer(peer)
		}
	}
}

// sendBeacons sends one from each of this node's addresses. They offer its Ready services in turn.
func (d *discovery) sendBeacons(sites host.Sites, own plan.Report) {
	beacons := map[netip.Addr]*cluster.Beacon{}
	links := map[netip.Addr]table.Link{}
	for vip, site := range sites {
		if beacons[site.Address] == nil {
			beacons[site.Address], links[site.Address] = new(cluster.Beacon), site.Link
		}
		beacons[site.Address].VIPs = append(beacons[site.Address].VIPs, vip)
	}

	d.beacons++
	for address, beacon := range beacons {
		if offers := offersAt(address, own); len(offers) > 0 {
			offer := offers[d.beacons%len(offers)]
			beacon.Offer, beacon.TargetPort = offer.Offer, offer.TargetPort
		}
		_ = beacon.Send(d.sender, links[address], address) // Without carrier it fails, and the next is a second away.
	}
}

func offersAt(address netip.Addr, own plan.Report) (offers []cluster.Beacon) {
	for _, vip := range own.VIPs {
		for _, service := range vip.Services {
			if service.Status == plan.StatusReady && service.Target.Addr() == address && !own.Stopping {
				offers = append(offers, cluster.Beacon{Offer: netip.AddrPortFrom(vip.VIP, service.Port), TargetPort: service.Target.Port()})
			}
		}
	}
	return offers
}

// warnings says what keeps members apart.
func (d *discovery) warnings(views []plan.VIPView) (warnings []string) {
	if d.cluster.PortTaken() {
		warnings = append(warnings, takenPortWarning(config.GossipPort, "other members can't call this one, and their news comes late"))
	}
	if d.listener.PortTaken() {
		warnings = append(warnings, takenPortWarning(config.EchoPort, "this node hears no beacons"))
	}
	if err := d.duplicates.Err(); err != nil {
		warnings = append(warnings, err.Error())
	}
	return append(warnings, d.joinWarnings(views)...)
}

// joinWarnings names the nodes that can't be joined. A peer that is down is left out while it is a known member.
func (d *discovery) joinWarnings(views []plan.VIPView) (warnings []string) {
	const most = 4

	failures := d.cluster.Failures()
	for _, view := range views {
		for _, member := range view.Members {
			if !errors.Is(failures[member.ID.Addr], cluster.ErrOtherKey) {
				delete(failures, member.ID.Addr)
				delete(failures, member.Address)
			}
		}
	}
	if len(failures) > most {
		return []string{fmt.Sprintf("more than %d nodes can't be joined: check their keys, and that TCP and UDP port 7460 are open", most)}
	}
	for _, address := range slices.SortedFunc(maps.Keys(failures), netip.Addr.Compare) {
		warnings = append(warnings, fmt.Sprintf("%s can't be joined, because %v", address, failures[address]))
	}
	return warnings
}
