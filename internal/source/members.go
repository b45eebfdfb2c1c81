package source

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/xdplb/xdplb/control/admin"
	"github.com/xdplb/xdplb/control/cluster"
	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/control/frame"
	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/internal/agent"
	"github.com/xdplb/xdplb/internal/duplicates"
	"github.com/xdplb/xdplb/internal/masters"
	"github.com/xdplb/xdplb/loader/table"
)

const (
	// A node that is about to join asks so often, and so far apart, whether a member has its address or MAC.
	duplicateQuestions, duplicateQuestionGap = 3, 40 * time.Millisecond
	// One that has joined asks with the first State after this interval, and so about once a second.
	duplicateQuestionInterval = 850 * time.Millisecond
)

// Members is the agent.Members of a real cluster. It finds the others, by their beacons and from the config's
// peers, and lets them find this node. It also tells the workers that ask who they are.
type Members struct {
	*cluster.Cluster
	listener   *cluster.BeaconListener
	sender     *frame.Sender
	duplicates *duplicates.Detector
	answerer   *masters.Answerer
	stop       context.CancelFunc
	ended      chan error
	// state is written by the loop and read on each beacon. It is nil until the first step.
	state atomic.Pointer[agent.State]

	// The loop's own.
	beacons      int
	lastQuestion time.Time
}

// ListenForMembers listens at once, ahead of Run, because the start needs to hear of duplicates.
func ListenForMembers(options cluster.Options, sender *frame.Sender) (*Members, error) {
	answerer := masters.NewAnswerer()
	options.Answer = answerer.Answer
	gossip, err := cluster.Listen(options)
	if err != nil {
		return nil, err
	}
	listener, err := cluster.ListenForBeacons()
	if err != nil {
		return nil, errors.Join(err, gossip.Close())
	}
	ctx, stop := context.WithCancel(context.Background())
	m := &Members{
		Cluster: gossip, listener: listener, sender: sender, duplicates: duplicates.NewDetector(sender.Broadcast),
		answerer: answerer, stop: stop, ended: make(chan error, 1),
	}
	listener.Others = m.duplicates
	go func() {
		m.ended <- listener.Run(ctx, m.hearBeacon)
		close(m.ended)
	}()
	return m, nil
}

// Run gossips until ctx ends, or beacons can no longer be heard.
func (m *Members) Run(ctx context.Context) error {
	both, ctx := errgroup.WithContext(ctx)
	both.Go(func() error { return m.Cluster.Run(ctx) })
	both.Go(func() error {
		select {
		case <-ctx.Done():
			return nil
		case err := <-m.ended:
			return err
		}
	})
	return both.Wait()
}

// Close returns once the sender is no longer in use.
func (m *Members) Close() error {
	m.stop()
	<-m.ended
	return m.Cluster.Close()
}

// AskForDuplicate gives the members time to say that one of them has an address or a MAC of these interfaces.
func (m *Members) AskForDuplicate(links []table.Link, keys [][]byte) {
	for range duplicateQuestions {
		m.duplicates.Ask(links, keys)
		time.Sleep(duplicateQuestionGap)
	}
}

// Duplicate returns an error if one has lately said so.
func (m *Members) Duplicate() error { return m.duplicates.Err() }

// Follow joins those of the config's peers that are not yet live members.
func (m *Members) Follow(state *agent.State) {
	m.state.Store(state)
	m.answerer.Set(state.Settings.Keys, state.Masters)
	for _, peer := range state.Resolved.Addresses {
		if isNew(peer, state) {
			m.JoinPeer(peer)
		}
	}
	if time.Since(m.lastQuestion) >= duplicateQuestionInterval {
		m.lastQuestion = time.Now()
		m.duplicates.Ask(state.Sites.KnownAs(state.Settings.Config.VIPs), state.Settings.Keys)
	}
}

func isNew(address netip.Addr, state *agent.State) bool {
	isLive := func(m plan.MemberView) bool { return m.Live && (m.ID.Addr == address || m.Address == address) }
	joined := slices.ContainsFunc(state.Views, func(view plan.VIPView) bool { return slices.ContainsFunc(view.Members, isLive) })
	return !joined && !state.Network.Has(address)
}

// hearBeacon joins whoever shares a VIP. Anyone can send a beacon, so only its own segment is dialled.
func (m *Members) hearBeacon(from netip.Addr, vips []netip.Addr) {
	state := m.state.Load()
	if state == nil {
		return
	}
	if _, isVIP := state.Sites[from]; isVIP || !isNew(from, state) {
		return
	}
	if slices.ContainsFunc(vips, func(vip netip.Addr) bool { return state.Sites[vip].Interface.MayNeighbour(from) }) {
		m.FollowBeacon(from)
	}
}

// Beacon sends one from each of this node's addresses. They offer its Ready TCP services in turn.
func (m *Members) Beacon() {
	state := m.state.Load()
	beacons := map[netip.Addr]*cluster.Beacon{}
	links := map[netip.Addr]table.Link{}
	for vip, site := range state.Sites {
		if beacons[site.Address] == nil {
			beacons[site.Address], links[site.Address] = new(cluster.Beacon), site.Link
		}
		beacons[site.Address].VIPs = append(beacons[site.Address].VIPs, vip)
	}

	m.beacons++
	for address, beacon := range beacons {
		if offers := offersAt(address, state.Plan.Report); len(offers) > 0 {
			offer := offers[m.beacons%len(offers)]
			beacon.Offer, beacon.TargetPort = offer.Offer, offer.TargetPort
		}
		_ = beacon.Send(m.sender, links[address], address) // Without carrier it fails, and the next is a second away.
	}
}

func offersAt(address netip.Addr, own plan.Report) (offers []cluster.Beacon) {
	for _, vip := range own.VIPs {
		for _, service := range vip.Services {
			if service.Status == plan.StatusReady && service.Target.Addr() == address && !own.Stopping && service.Protocol == table.TCP {
				offers = append(offers, cluster.Beacon{Offer: netip.AddrPortFrom(vip.VIP, service.Port), TargetPort: service.Target.Port()})
			}
		}
	}
	return offers
}

// Describe says what keeps members apart.
func (m *Members) Describe(status *admin.Status) {
	if m.PortTaken() {
		status.Warn(TakenPort(config.GossipPort, "other members can't call this one, and their news comes late"))
	}
	if m.listener.PortTaken() {
		status.Warn(TakenPort(config.EchoPort, "this node hears no beacons"))
	}
	status.Warn(m.Duplicate())
	status.Warn(m.joinFailures(status.VIPs)...)
}

// joinFailures names the nodes that can't be joined. A peer that is down is left out while it is a known member.
func (m *Members) joinFailures(vips []admin.VIP) (errs []error) {
	const most = 4

	failures := m.Failures()
	if refusers := failedBy(failures, cluster.ErrOtherKey); cluster.IsOddOneOut(len(refusers), withAgents(vips)) {
		errs = append(errs, fmt.Errorf("%d nodes have another key than this one, so its own is probably the wrong one: "+
			"compare the key that `xdplb status` shows on %s, and copy that node's key file here", len(refusers), refusers[0]))
		maps.DeleteFunc(failures, func(address netip.Addr, _ error) bool { return slices.Contains(refusers, address) })
	}
	for _, vip := range vips {
		for _, member := range vip.Members {
			if !errors.Is(failures[member.ID.Addr], cluster.ErrOtherKey) {
				delete(failures, member.ID.Addr)
				delete(failures, member.Address)
			}
		}
	}
	if len(failures) > most {
		return append(errs, fmt.Errorf("more than %d nodes can't be joined: check their keys, and that TCP and UDP port 7460 are open", most))
	}
	for _, address := range slices.SortedFunc(maps.Keys(failures), netip.Addr.Compare) {
		errs = append(errs, fmt.Errorf("%s can't be joined, because %w", address, failures[address]))
	}
	return errs
}

func failedBy(failures map[netip.Addr]error, cause error) []netip.Addr {
	return slices.DeleteFunc(slices.SortedFunc(maps.Keys(failures), netip.Addr.Compare), func(a netip.Addr) bool { return !errors.Is(failures[a], cause) })
}

// withAgents counts the other members whose reports this node can read.
func withAgents(vips []admin.VIP) int {
	heard := map[table.MemberID]bool{}
	for _, vip := range vips {
		for _, member := range vip.Members {
			if member.Agent && !member.Self {
				heard[member.ID] = true
			}
		}
	}
	return len(heard)
}

// TakenPort is the warning that another process has one of the agent's ports.
func TakenPort(port uint16, consequence string) error {
	return fmt.Errorf("port %d is in use, so %s: find its owner with `ss -tulpn` and stop it", port, consequence)
}
