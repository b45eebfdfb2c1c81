package plan

import (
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
	Announce   bool              `json:"announce"`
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
	// RoundTrip is that of the latest echo.
	RoundTrip time.Duration `json:"roundTripNanoseconds"`
	// Connections counts the open ones that it serves or translates, over all of its VIPs.
	Connections int `json:"connections"`
}

// A ServiceView is one port of a VIP.
type ServiceView struct {
	Name string `json:"name"`
	Port uint16 `json:"port"`
	// Configured is false for a service that is not, or no longer, in this node's own config.
	Configured bool          `json:"configured"`
	Backends   []BackendView `json:"backends"`
}

// A BackendView is one member's backend for a service.
type BackendView struct {
	Member table.MemberID `json:"member"`
	State  table.State    `json:"state"`
	Reason string         `json:"reason,omitempty"` // why it is not Ready
	// Since is when this node first saw that state and reason. The planner leaves it to the agent.
	Since time.Time `json:"since,omitzero"`
	// Listening says that it would take new connections if no backend were Ready.
	Listening bool `json:"listening"`
	// Path is how this node would reach it, and PathReason why not by direct return.
	Path       Path   `json:"path,omitempty"`
	PathReason string `json:"pathReason,omitempty"`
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
	for i, vip := range p.vips {
		views[i] = VIPView{
			Address:    vip.config.Address,
			Forwarding: vip.config.Forwarding,
			Announce:   vip.config.Announce,
			Passive:    vip.passiveReason(p.settled),
			Strangers:  vip.strangers,
			Remote:     vip.segment.Remote,
			Members:    []MemberView{},
			Services:   []ServiceView{},
		}
		if vip.attached && p.settled {
			vip.fillView(&views[i], p.participants(vip))
		}
	}
	return views
}

func (v *vipState) passiveReason(settled bool) string {
	switch {
	case !v.attached && settled:
		return PassiveNoInterface
	case v.active && settled:
		return ""
	case v.segment.VIPIsAddress:
		return PassiveAddress
	case len(v.strangers) > 0:
		return PassiveStranger
	default:
		return PassiveStarting
	}
}

func (v *vipState) fillView(view *VIPView, members []participant) {
	if v.active {
		view.Strangers = nil
	}
	if holder, held := holderOf(members); held {
		view.Holder = holder.report.ID
	}
	candidate := slices.ContainsFunc(members, func(m participant) bool { return m.reach == reachLive && m.vip.Candidate })
	view.Unattended = v.introduced && v.segment.Remote && v.config.Announce && !candidate && !view.Holder.IsValid()
	view.Shared = v.shared()
	slices.SortFunc(members, func(a, b participant) int { return a.report.ID.Compare(b.report.ID) })
	for _, member := range members {
		view.Members = append(view.Members, v.memberView(member))
		listens := slices.ContainsFunc(member.vip.Services, func(s ServiceReport) bool { return s.Status.listens() })
		if member.path == PathNone && member.reach == reachLive && listens {
			view.Unreachable = append(view.Unreachable, member.report.ID)
		}
	}
	for _, described := range v.services() {
		_, configured := v.service(described.Port)
		service := ServiceView{Name: described.Name, Port: described.Port, Configured: configured, Backends: []BackendView{}}
		for _, member := range members {
			if report, has := member.vip.service(described.Port); has && report.Reason != reasonUnlisted {
				service.Backends = append(service.Backends, v.viewByPath(member, report))
			}
		}
		for _, listed := range v.machines[described.Port] {
			listed.Path, listed.PathReason = PathNAT, "it has no agent"
			if listed.Listening && (listed.hop == table.MAC{} || !v.canTranslate()) {
				listed.State, listed.Reason, listed.Listening = table.StateDraining, "no way to it from the VIP's interface", false
			}
			service.Backends = append(service.Backends, listed.BackendView)
		}
		view.Services = append(view.Services, service)
	}
}

// viewByPath describes a backend as far as this node can reach it.
func (v *vipState) viewByPath(member participant, report ServiceReport) BackendView {
	backend := member.backendView(report)
	backend.Path, backend.PathReason = member.path, v.whyNAT(member)
	if member.path == "" && backend.State == table.StateReady {
		backend.State, backend.Reason = table.StateDraining, "its path is being tested"
	}
	if member.path == PathNAT && backend.Listening && !member.takesNAT(report) {
		backend.State, backend.Reason, backend.Listening = table.StateDraining, "NAT needs it to listen on its address beside the VIP", false
	}
	if member.path == PathNone && backend.Listening {
		backend.State, backend.Reason, backend.Listening = table.StateDraining, "direct return does not reach its subnet", false
	}
	return backend
}

func (v *vipState) memberView(m participant) MemberView {
	view := MemberView{
		ID: m.report.ID, Self: m.self, Hostname: m.report.Hostname, Version: m.report.Version, Config: m.report.Config,
		Address: m.vip.Address, MAC: m.vip.MAC, Attach: m.vip.Attach, Priority: m.report.Priority,
		Live: m.reach == reachLive, Agent: m.agent, Drained: m.report.Drained,
	}
	if i := slices.IndexFunc(v.peers, func(p *peer) bool { return p.vip == m.vip }); i >= 0 && view.Live {
		view.RoundTrip, view.Connections = v.peers[i].roundTrip, v.peers[i].connections
	}
	return view
}

func (m participant) backendView(service ServiceReport) BackendView {
	view := BackendView{Member: m.report.ID, State: table.StateDraining, Reason: service.Reason}
	view.Listening = m.reach == reachLive && service.Status.listens()
	switch {
	case m.reach == reachGone:
		view.State, view.Reason = table.StateGone, "no member hears it"
	case m.reach == reachSuspect:
		view.State, view.Reason = table.StateSuspect, "echoes go unanswered"
	case !m.agent && m.behind && m.agentAnswers:
		view.Reason = "its reports do not arrive"
	case !m.agent:
		view.Reason = "no agent"
	case service.Status == StatusReady:
		view.State = table.StateReady
	}
	return view
}

func (v *vipState) whyNAT(m participant) string {
	switch {
	case m.path != PathNAT:
		return ""
	case v.config.Forwarding == config.ForwardingNAT:
		return "the config says so"
	case m.routed():
		return "it is on another subnet"
	default:
		return "the network filters direct return"
	}
}
