package plan

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/loader/table"
)

// A VIPView is one VIP as this node sees it, for people and metrics. Its JSON is public.
type VIPView struct {
	Address    netip.Addr        `json:"address"`
	Forwarding config.Forwarding `json:"forwarding"`
	// Announce says that the VIP should have a holder. AnnounceBy is empty if xdplb does not announce it at all.
	Announce   bool              `json:"announce"`
	AnnounceBy config.AnnounceBy `json:"announceBy,omitempty"`
	// Announcing says that this node draws the VIP's traffic. Unless by ARP, that has been made known.
	Announcing bool `json:"announcing,omitempty"`
	// Unrouted says that members announce it, and yet this node's gateway sends it to none of them.
	Unrouted bool `json:"unrouted,omitempty"`
	// LacksWitness says that this node holds the VIP, and hears too little to let its hook move the address.
	LacksWitness bool `json:"lacksWitness,omitempty"`
	// Passive says why this node takes no part in the VIP. It is empty if it does.
	Passive   string         `json:"passive,omitempty"`
	Strangers []table.MAC    `json:"strangers,omitempty"`
	Holder    table.MemberID `json:"holder,omitzero"`
	Members   []MemberView   `json:"members"`
	Services  []ServiceView  `json:"services"`
	// Remote says that the VIP lies beyond a router, so this node can't hold it.
	Remote bool `json:"remote,omitempty"`
	// Unattended says that it is remote, should have a holder, and no live member can be that.
	Unattended bool `json:"unattended,omitempty"`
	// Unreachable lists the members that listen, and to which this node has no path.
	Unreachable []table.MemberID `json:"unreachable,omitempty"`
	// Shared lists the addresses and MACs that two live members both have.
	Shared []string `json:"shared,omitempty"`
	// Doubts are the ways in which this view may not be current. While there are any, the node resets nothing.
	Doubts []Doubt `json:"doubts,omitempty"`
}

// A MemberView is one member on a VIP's segment.
type MemberView struct {
	ID       table.MemberID  `json:"id"`
	Self     bool            `json:"self"`
	Hostname string          `json:"hostname"`
	Version  string          `json:"version"`
	Config   string          `json:"config"`
	Address  netip.Addr      `json:"address"`
	MAC      table.MAC       `json:"mac"`
	Attach   string          `json:"attach"`
	Priority config.Priority `json:"priority"`
	Live     bool            `json:"live"`
	Agent    bool            `json:"agent"`
	Drained  bool            `json:"drained"`
	// ConfigDiffers says that its shared settings are not this node's.
	ConfigDiffers bool `json:"configDiffers,omitempty"`
	// Anchored says that it keeps the VIP for the sake of connections that no other holder could deliver.
	Anchored bool `json:"anchored,omitempty"`
	// Announced says that it announces the VIP by bgp, route or notify.
	Announced bool `json:"announced,omitempty"`
	// Gone says that it is taken for dead.
	Gone bool `json:"gone,omitempty"`
	// Unheard says that its dataplane tells of an agent, whose reports do not arrive.
	Unheard bool `json:"unheard,omitempty"`
	// EchoesBlocked says that it is not Live, and yet answers other questions.
	EchoesBlocked bool `json:"echoesBlocked,omitempty"`
	// RoundTrip is that of the latest echo.
	RoundTrip time.Duration `json:"roundTripNanoseconds"`
	// Connections counts the open ones that it serves or translates, over all of its VIPs.
	Connections int `json:"connections"`
}

// A ServiceView is one port of a VIP.
type ServiceView struct {
	Name     string         `json:"name"`
	Port     uint16         `json:"port"`
	Protocol table.Protocol `json:"protocol,omitzero"`
	// Configured is false for a service that is not, or no longer, in this node's own config.
	Configured bool          `json:"configured"`
	Backends   []BackendView `json:"backends"`
	// OwnClientsFail says that other members serve it, and yet this member's own processes and pods can reach none.
	OwnClientsFail bool `json:"ownClientsFail,omitempty"`
}

// PortID names it among its VIP's.
func (s ServiceView) PortID() table.PortID { return table.PortID{Number: s.Port, Protocol: s.Protocol} }

// TakesConnections reports whether a new connection through this node would find a listener.
func (s ServiceView) TakesConnections() bool {
	return slices.ContainsFunc(s.Backends, func(b BackendView) bool { return b.Listening })
}

// HasBackend reports whether one listens, even if no path leads to it.
func (s ServiceView) HasBackend() bool {
	return slices.ContainsFunc(s.Backends, func(b BackendView) bool { return b.Listening || b.Cause.isRefusal() })
}

// A BackendView is one machine's backend for a service.
type BackendView struct {
	Member table.MemberID `json:"member"`
	State  table.State    `json:"state"`
	// Cause is why it is not Ready, and Reason says the same for people. A member of release 309003c gives no Cause.
	Cause  Cause  `json:"cause,omitempty"`
	Reason string `json:"reason,omitempty"`
	// Since is when this node first saw that state and reason. The planner leaves it to the agent.
	Since time.Time `json:"since,omitzero"`
	// Listening says that it would take new connections if no backend were Ready.
	Listening bool `json:"listening"`
	// Path is how this node would reach it, and PathReason why not by direct return.
	Path       Path   `json:"path,omitempty"`
	PathReason string `json:"pathReason,omitempty"`
	// PathCause is what rules out the next better path.
	PathCause Cause `json:"pathCause,omitempty"`
	// TunnelMTU is the largest packet that the tunnel to it carries.
	TunnelMTU table.MTU `json:"tunnelMTU,omitempty"`
	// Unreachable is the kind of client that it fails to serve, if there is one.
	Unreachable Fault `json:"unreachable,omitzero"`
}

// Ails reports whether it is silent, or listens and is not Ready. One that does not listen may well be meant not to:
// workers have no apiserver.
func (view BackendView) Ails() bool {
	return view.State == table.StateSuspect || view.State == table.StateGone || view.Listening && view.State != table.StateReady
}

// Reasons for which a node is passive.
const (
	PassiveNoInterface = "its interface is missing"
	PassiveAddress     = "the VIP is an address on this machine"
	PassiveStranger    = "another machine answers for it"
	PassiveStarting    = "starting"
)

// View describes the cluster as of the last step.
func (p *Planner) View() []VIPView {
	views := make([]VIPView, len(p.vips))
	for i, v := range p.vips {
		views[i] = VIPView{
			Address:    v.config.Address,
			Forwarding: v.config.Forwarding,
			Announce:   v.config.HasHolder() && !v.client,
			Passive:    passiveReason(v, p.settled()),
			Strangers:  v.standing.strangers,
			Remote:     v.segment.Remote,
			Doubts:     v.doubts.list(),
			Shared:     slices.Sorted(maps.Keys(v.peers.clashes)),
			Members:    []MemberView{},
			Services:   []ServiceView{},
		}
		if v.config.Announce && !v.client {
			views[i].AnnounceBy, views[i].Announcing = v.config.AnnounceBy, v.attached && v.announcing
			views[i].Unrouted = v.roundabout.fails(v.timers)
			views[i].LacksWitness = v.attached && v.assertions.unwitnessed >= v.timers.rounds(answerLimit)
		}
		j := slices.IndexFunc(p.pictures, func(seen picture) bool { return seen.config.Address == v.config.Address })
		if j >= 0 && (v.client || p.pictures[j].attached) {
			views[i].showMembers(p.pictures[j], &v.peers)
			views[i].showServices(p.pictures[j], &v.peers)
		}
	}
	return views
}

func passiveReason(v *vip, settled bool) string {
	switch {
	case settled && v.client:
		return ""
	case settled && !v.attached:
		return PassiveNoInterface
	case settled && v.standing.active:
		return ""
	case v.segment.VIPIsAddress:
		return PassiveAddress
	case len(v.standing.strangers) > 0:
		return PassiveStranger
	default:
		return PassiveStarting
	}
}

func (view *VIPView) showMembers(p picture, heard *peers) {
	if holder, held := holderOf(p.members); held {
		view.Holder = holder.member.ID
	}
	hasCandidate := slices.ContainsFunc(p.members, func(m machine) bool { return m.reach == reachLive && m.vip.Candidate })
	joined := !slices.Contains(view.Doubts, Unacknowledged)
	view.Unattended = joined && view.Remote && view.Announce && !hasCandidate && !view.Holder.IsValid()

	byID := func(a, b machine) int { return a.member.ID.Compare(b.member.ID) }
	for _, m := range slices.SortedFunc(slices.Values(p.members), byID) {
		shown := MemberView{
			ID: m.member.ID, Self: m.self, Hostname: m.report.Hostname, Version: m.report.Version,
			Config: cmp.Or(m.report.ConfigFull, m.report.Config), ConfigDiffers: configsDiffer(m.report, p.members[0].report),
			Address: m.address, MAC: m.mac, Attach: m.vip.Attach, Priority: m.report.Priority,
			Live: m.reach == reachLive, Gone: m.reach == reachGone, Agent: m.current, Drained: m.drained(), Anchored: m.vip.Anchored, Announced: m.vip.Announced,
		}
		if peer := heard.find(m.member.Instance); peer != nil && shown.Live {
			shown.RoundTrip, shown.Connections = peer.roundTrip, peer.connections
			shown.Unheard = peer.isUnreported()
		} else if peer != nil {
			shown.EchoesBlocked = peer.showsLife
		}
		view.Members = append(view.Members, shown)

		listens := slices.ContainsFunc(m.vip.Services, func(s ServiceReport) bool { return s.Status.listens() })
		if shown.Live && listens && m.way.path() == PathNone {
			view.Unreachable = append(view.Unreachable, m.member.ID)
		}
	}
}

// configsDiffer compares as much as both reports tell.
func configsDiffer(a, b *Report) bool {
	if a.ConfigFull != "" && b.ConfigFull != "" {
		return a.ConfigFull != b.ConfigFull
	}
	return a.Config != b.Config
}

func (view *VIPView) showServices(p picture, heard *peers) {
	membersFirst := func(a, b backend) int {
		return cmp.Or(compareBool(b.isMember(), a.isMember()), a.member.ID.Compare(b.member.ID))
	}
	for _, described := range p.services() {
		_, configured := serviceOn(p.config, described.PortID())
		service := ServiceView{Name: described.Name, Port: described.Port, Protocol: described.Protocol, Configured: configured, Backends: []BackendView{}}
		for _, b := range slices.SortedFunc(slices.Values(p.backends(described.PortID())), membersFirst) {
			if b.isMember() {
				if _, has := b.vip.service(b.PortID()); !has || b.Cause == CauseUnlisted {
					continue
				}
			}
			peer := heard.find(b.member.Instance)
			shown := b.viewByState(peer != nil && peer.record.agentAnswers)
			shown.Unreachable = b.shownFault()
			if p.attached {
				shown.showPath(b)
			}
			service.Backends = append(service.Backends, shown)
		}
		service.OwnClientsFail = p.failsOwnClients(described)
		view.Services = append(view.Services, service)
	}
}

// failsOwnClients reports whether a member without a backend has nobody to dial, as the others listen only on the VIP.
// Its clients can't go there as outside ones do, since on a member the VIP is a local route.
func (p picture) failsOwnClients(own ServiceReport) bool {
	if p.client || own.Cause != CauseNotListening && own.Cause != CauseUnlisted {
		return false
	}
	othersServe := slices.ContainsFunc(p.backends(own.PortID()), backend.listensOnVIPOnly)
	return othersServe && len(makeService(p, own).Peers) == 0
}

func (b backend) viewByState(agentAnswers bool) BackendView {
	view := BackendView{Member: b.member.ID, State: table.StateDraining, Cause: b.Cause, Reason: b.Reason, Listening: b.listens()}
	var cause Cause
	switch {
	case b.reach == reachGone:
		view.State, cause = table.StateGone, CauseGone
	case b.reach == reachSuspect:
		view.State, cause = table.StateSuspect, CauseSilent
	case !b.current && b.behind && agentAnswers:
		cause = CauseReportsLost
	case !b.current:
		cause = CauseAgentStopped
	case b.ready():
		view.State = table.StateReady
	}
	// The check of a machine without an agent says more.
	if cause != "" && b.isMember() {
		view.Cause, view.Reason = cause, cause.words("")
	}
	return view
}

// showPath narrows the view to what this node can reach.
func (view *BackendView) showPath(b backend) {
	view.Path = b.way.path()
	view.PathCause, view.PathReason, view.TunnelMTU = cmp.Or(b.setback, b.detour), b.detour.words(""), b.tunnelMTU
	if b.setback != "" {
		view.PathReason += ", and " + b.setback.words("")
	}
	obstacle := b.way.refusal(b)
	switch {
	case view.Listening && obstacle != "":
		view.Listening = false
	case view.State == table.StateReady && view.Path == "":
		obstacle = CausePathUntested
	case view.State == table.StateReady && b.repliesAstray:
		obstacle = CauseRepliesAstray
	default:
		return
	}
	view.State, view.Cause, view.Reason = table.StateDraining, obstacle, obstacle.words("")
}
