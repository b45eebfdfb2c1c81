package admin

import (
	"context"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/loader"
	"github.com/xdplb/xdplb/loader/table"
)

// Metrics is the agent's Prometheus registry. The metrics' names are public. No label holds text from
// a peer or a backend, or anything about a client.
type Metrics struct {
	*prometheus.Registry
	checkDuration prometheus.Histogram
}

// NewMetrics returns metrics that ask the agent for its status at each scrape.
func NewMetrics(agent Agent) *Metrics {
	m := &Metrics{
		Registry: prometheus.NewRegistry(),
		checkDuration: prometheus.NewHistogram(prometheus.HistogramOpts{
			Name:    "xdplb_check_duration_seconds",
			Help:    "How long this node's health checks took.",
			Buckets: prometheus.ExponentialBuckets(0.00025, 4, 8),
		}),
	}
	m.MustRegister(m.checkDuration, statusCollector{agent},
		collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	return m
}

// ObserveCheck records how long a health check took.
func (m *Metrics) ObserveCheck(duration time.Duration) { m.checkDuration.Observe(duration.Seconds()) }

type metric struct {
	*prometheus.Desc
	kind prometheus.ValueType
}

func gauge(name, help string, labels ...string) metric {
	return metric{prometheus.NewDesc("xdplb_"+name, help, labels, nil), prometheus.GaugeValue}
}

func counter(name, help string, labels ...string) metric {
	return metric{prometheus.NewDesc("xdplb_"+name+"_total", help, labels, nil), prometheus.CounterValue}
}

var (
	buildInfo   = gauge("build_info", "Always 1.", "version", "role")
	condition   = gauge("condition", "1 for the verdict of `xdplb status` (serving, degraded or down), else 0.", "condition")
	drained     = gauge("drained", "Whether this node is drained.")
	warnings    = gauge("warnings", "How many warnings `xdplb status` shows.")
	relayed     = gauge("relayed_connections", "Open connections that pass through the agent, and would end with it.")
	configValid = gauge("config_valid", "Whether the config on disk is the one in use.")
	reloads     = counter("config_reloads", "Changed configs that were applied or refused.", "result")

	holder      = gauge("holder", "Whether this node holds the VIP. Absent on a client, and for a VIP that has no holder.", "vip")
	passive     = gauge("passive", "Whether this node takes no part in the VIP.", "vip")
	failovers   = counter("failovers", "Changes of holder that this agent has seen.", "vip")
	connections = gauge("connections", "Open connections that this node serves, or for a port such as 53/udp its flows of more than one datagram.", "vip", "port")
	skewed      = gauge("skewed", "Whether some Ready backend is more than a quarter off its share of the open connections, and further than by chance.", "vip", "port")
	awaited     = gauge("service_awaited", "Whether the service has never had a backend, while another of the VIP's takes connections.", "vip", "port")
	closed      = counter("closed_connections", "Connections that this node closed for `xdplb rebalance` and `xdplb drain --close`.")

	announcing    = gauge("announcing", "Whether this node announces the VIP, to get its traffic. Absent on a client, and with `announce: false`.", "vip")
	notifyCalls   = counter("notify_calls", "Calls of the VIP's notify hook that succeeded or failed.", "vip", "result")
	notifyFailing = gauge("notify_failing", "Whether the latest call of the VIP's notify hook failed.", "vip")

	unrouted = gauge("unrouted", "Whether members announce the VIP by bgp or route, and this node's gateway sends it to none of them.", "vip")

	bgpUp       = gauge("bgp_session_up", "Whether the session with a BGP neighbour is established.", "neighbor", "interface")
	bgpDrops    = counter("bgp_session_drops", "Established sessions with the neighbour that ended unasked.", "neighbor", "interface")
	bgpRoutes   = gauge("bgp_announced_routes", "How many VIPs the neighbour has been told of.", "neighbor", "interface")
	bfdUp       = gauge("bfd_session_up", "Whether the neighbour follows this node by BFD. Absent without `bfd`.", "neighbor", "interface")
	bfdFailures = counter("bfd_session_failures", "Times that BFD with the neighbour has ceased to be up.", "neighbor", "interface")

	memberLive  = gauge("member_live", "Whether the member's dataplane answers liveness probes.", "vip", "member")
	memberAgent = gauge("member_agent", "Whether the member has an agent that this node hears from.", "vip", "member")
	roundTrip   = gauge("echo_round_trip_seconds", "The latest liveness probe's round trip to a live member.", "vip", "member")

	mastersKnown     = gauge("masters_known", "How many masters a client has learnt of. Absent on a member.", "vip", "port")
	mastersAnswering = gauge("masters_answering", "How many masters have told a client their list within 5 s. At 0 it can't follow them.", "vip", "port")

	backendState       = gauge("backend_state", "1 for the backend's state (Ready, Draining, Suspect or Gone), else 0.", "vip", "port", "backend", "state")
	backendPath        = gauge("backend_path", "1 for the way this node would reach the backend (direct, tunnel, tunnel-both-ways or nat), else 0.", "vip", "port", "backend", "path")
	tunnelMTU          = gauge("tunnel_mtu_bytes", "The largest packet that the tunnel to the backend carries. Absent where there is none.", "vip", "port", "backend")
	backendUnreachable = gauge("backend_unreachable", "1 for the likely cause (firewall, no-route, dead-gateway or wrong-route) if clients can't reach the backend, else 0.", "vip", "port", "backend", "cause")
	backendConnections = gauge("backend_connections", "Open connections of a Ready backend, through whichever node they came.", "vip", "port", "backend")
	backendWeight      = gauge("backend_weight", "The weight of a Ready backend.", "vip", "port", "backend")
	backendPackets     = counter("backend_packets", "Packets that this node sent to the backend.", "backend")
	backendBytes       = counter("backend_bytes", "Bytes that this node sent to the backend.", "backend")
	backendSYNs        = counter("backend_syns", "New connections that this node offered to the backend.", "backend")
	backendMisses      = counter("backend_misses", "Packets that the backend sent back to this node.", "backend")

	misses = counter("dataplane_misses", "Packets that another node offered to this one, and that it sent back.", "reason")
	drops  = counter("dataplane_drops", "Packets that this node dropped.", "reason")
	resets = counter("dataplane_resets", "Packets that no backend took, left to this node's stack to reset.", "reason")
	events = counter("dataplane_events", "All else that the dataplane counts.", "reason")

	natFlows     = gauge("nat_flows", "Entries in the NAT table (opening, open or closed).", "state")
	natFlowLimit = gauge("nat_flows_limit", "How many entries the NAT table has room for.")
)

type statusCollector struct{ agent Agent }

// Describe sends nothing, which tells the registry not to ask for a status before the agent runs.
func (statusCollector) Describe(chan<- *prometheus.Desc) {}

func (c statusCollector) Collect(out chan<- prometheus.Metric) {
	ctx, cancel := context.WithTimeout(context.Background(), requestTimeout)
	defer cancel()
	status, err := c.agent.Status(ctx)
	if err != nil {
		out <- prometheus.NewInvalidMetric(buildInfo.Desc, err)
		return
	}

	s := sink(out)
	s.put(buildInfo, 1, status.Version, string(status.Role))
	putChoice(s, condition, status.Condition, conditions)
	s.put(drained, number(status.Drained))
	s.put(warnings, float64(len(status.Warnings)))
	s.put(relayed, float64(status.Relayed))
	s.put(configValid, number(status.Reloads.Error == ""))
	s.put(reloads, float64(status.Reloads.Applied), "applied")
	s.put(reloads, float64(status.Reloads.Refused), "refused")
	s.put(closed, float64(status.Closed))
	s.putLoads(status.Loads)
	s.putCounters(status.Counters)
	for _, session := range status.BGP {
		s.putSession(session)
	}
	for _, masters := range status.Masters {
		labels := []string{masters.Service.VIP.String(), masters.Service.Port.String()}
		s.put(mastersKnown, float64(len(masters.Known)), labels...)
		s.put(mastersAnswering, float64(len(masters.From)), labels...)
	}
	for _, vip := range status.VIPs {
		s.putBackends(vip)
		if status.Role == config.RoleMember {
			s.putMembership(vip, status.Self)
		}
	}
}

type sink chan<- prometheus.Metric

func (s sink) put(m metric, value float64, labels ...string) {
	s <- prometheus.MustNewConstMetric(m.Desc, m.kind, value, labels...)
}

// putChoice puts a series for each choice, which is the last label, so that none comes and goes.
func putChoice[T ~string](s sink, m metric, chosen T, choices []T, labels ...string) {
	for _, choice := range choices {
		s.put(m, number(choice == chosen), append(labels, string(choice))...)
	}
}

func (s sink) putSession(session BGPSession) {
	labels := []string{session.Neighbor, strings.ToValidUTF8(session.Interface, "?")}
	s.put(bgpUp, number(session.Established), labels...)
	s.put(bgpDrops, float64(session.Drops), labels...)
	s.put(bgpRoutes, float64(len(session.Announced)), labels...)
	if session.BFD != nil {
		s.put(bfdUp, number(session.BFD.State == loader.BFDUp), labels...)
		s.put(bfdFailures, float64(session.BFD.Failures), labels...)
	}
}

func (s sink) putCounters(counters loader.Counters) {
	for reason, count := range counters.Reasons {
		s.put(metricOf(reason), float64(count), string(reason))
	}
	for backend, counts := range counters.Backends {
		s.put(backendPackets, float64(counts.Packets), backend.String())
		s.put(backendBytes, float64(counts.Bytes), backend.String())
		s.put(backendSYNs, float64(counts.SYNs), backend.String())
		s.put(backendMisses, float64(counts.Misses), backend.String())
	}
}

func metricOf(reason loader.Reason) metric {
	switch kind, _, _ := strings.Cut(string(reason), "_"); kind {
	case "miss":
		return misses
	case "drop":
		return drops
	case "refused", "reset":
		return resets
	default:
		return events
	}
}

func (s sink) putBackends(vip VIP) {
	states := []table.State{table.StateReady, table.StateDraining, table.StateSuspect, table.StateGone}
	paths := []plan.Path{plan.PathDirect, plan.PathTunnel, plan.PathBothWays, plan.PathNAT}
	obstacles := []plan.Obstacle{plan.ObstacleFirewall, plan.ObstacleNoRoute, plan.ObstacleDeadGateway, plan.ObstacleWrongRoute}
	for _, service := range vip.Services {
		if service.Configured {
			s.put(awaited, number(vip.Awaits(service)), vip.Address.String(), portLabel(service))
		}
		for _, backend := range service.Backends {
			labels := []string{vip.Address.String(), portLabel(service), backend.Member.String()}
			putChoice(s, backendState, backend.State, states, labels...)
			putChoice(s, backendUnreachable, backend.Unreachable.Obstacle, obstacles, labels...)
			if backend.Path != "" {
				putChoice(s, backendPath, backend.Path, paths, labels...)
			}
			if backend.TunnelMTU != 0 {
				s.put(tunnelMTU, float64(backend.TunnelMTU), labels...)
			}
		}
	}
}

func (s sink) putMembership(vip VIP, self table.MemberID) {
	address := vip.Address.String()
	if vip.Announce {
		s.put(holder, number(self.IsValid() && vip.Holder == self), address)
	}
	if vip.AnnounceBy != "" {
		s.put(announcing, number(vip.Announcing), address)
	}
	if vip.AnnounceBy.IsRouted() {
		s.put(unrouted, number(vip.Unrouted), address)
	}
	if hook := vip.Notify; hook != nil {
		s.put(notifyCalls, float64(hook.Succeeded), address, "succeeded")
		s.put(notifyCalls, float64(hook.Failed), address, "failed")
		s.put(notifyFailing, number(hook.Error != ""), address)
	}
	s.put(passive, number(vip.Passive != ""), address)
	s.put(failovers, float64(vip.Failovers), address)
	for _, service := range vip.Services {
		s.put(connections, float64(vip.Open(service)), address, portLabel(service))
	}
	for _, member := range vip.Members {
		s.put(memberLive, number(member.Live), address, member.ID.String())
		s.put(memberAgent, number(member.Agent), address, member.ID.String())
		if member.Live && !member.Self {
			s.put(roundTrip, member.RoundTrip.Seconds(), address, member.ID.String())
		}
	}
}

func portLabel(service plan.ServiceView) string { return service.PortID().String() }

func number(holds bool) float64 {
	if holds {
		return 1
	}
	return 0
}
