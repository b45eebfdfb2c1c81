package admin

import (
	"context"
	"flag"
	"fmt"
	"net/netip"
	"os"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/prometheus/client_golang/prometheus/testutil/promlint"
	dto "github.com/prometheus/client_model/go"
	"github.com/prometheus/common/expfmt"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/internal/balance"
	"github.com/xdplb/xdplb/loader"
	"github.com/xdplb/xdplb/loader/table"
)

var update = flag.Bool("update", false, "rewrite the table in docs/metrics.md")

// A stillAgent always has the same status, and three flows.
type stillAgent struct {
	status Status
	err    error
	visits int
}

func (a *stillAgent) Status(context.Context) (Status, error) { return a.status, a.err }
func (a *stillAgent) SetDrained(context.Context, bool) error { return a.err }

func (a *stillAgent) VisitFlows(visit func(loader.Flow)) error {
	a.visits++
	for _, state := range []loader.FlowState{loader.FlowOpen, loader.FlowClosed, loader.FlowOpen} {
		visit(loader.Flow{State: state})
	}
	return nil
}

func (a *stillAgent) metrics() *Metrics {
	metrics := NewMetrics(a)
	metrics.CountFlows(a)
	return metrics
}

// exampleAgent gives rise to every metric.
func exampleAgent() *stillAgent {
	self, peer := table.MemberID{Addr: netip.MustParseAddr("10.0.0.11")}, table.MemberID{Addr: netip.MustParseAddr("10.0.0.12")}
	view := plan.VIPView{
		Address: netip.MustParseAddr("10.0.0.10"), Announce: true, AnnounceBy: config.AnnounceByNotify, Announcing: true, Holder: self,
		Members: []plan.MemberView{{ID: self, Self: true, Live: true, Agent: true}, {ID: peer, Live: true, RoundTrip: 2 * time.Millisecond}},
		Services: []plan.ServiceView{{Port: 6443, Configured: true, Backends: []plan.BackendView{
			{Member: self, State: table.StateReady, Path: plan.PathDirect},
			{Member: peer, State: table.StateDraining, Path: plan.PathNAT, TunnelMTU: 1448, Unreachable: plan.Fault{Obstacle: plan.ObstacleNoRoute}},
		}}},
	}
	return &stillAgent{status: Status{
		Condition: Degraded, Agent: true, Role: config.RoleMember, Self: self, Version: "v1.2.3",
		VIPs: []VIP{
			{VIPView: view, Failovers: 5, Connections: map[uint16]int{6443: 6}, Notify: &Notify{Error: "locked", Succeeded: 31, Failed: 32}},
			{VIPView: plan.VIPView{Address: netip.MustParseAddr("10.9.0.10"), AnnounceBy: config.AnnounceByBGP, Unrouted: true}},
		},
		BGP:    []BGPSession{{Neighbor: "gateway", Interface: "eth0", Established: true, Drops: 41, BFD: &loader.BFDSession{Failures: 42}}},
		Closed: 51,
		Masters: []Masters{{
			Service: table.TCP.At(netip.MustParseAddrPort("10.0.0.10:6443")), Known: []netip.Addr{self.Addr, peer.Addr}, From: []netip.Addr{peer.Addr},
		}},
		Loads: []balance.Load{{
			Service: table.TCP.At(netip.MustParseAddrPort("10.0.0.10:6443")), SkewedSince: time.Unix(1, 0), Backends: []balance.Backend{{Member: self, Weight: 52, Open: 53}},
		}},
		Reloads: Reloads{Applied: 7, Refused: 8, Error: "a typo"},
		Counters: loader.Counters{
			Reasons:  map[loader.Reason]uint64{"accepted": 11, "miss_no_socket": 12, "drop_suspect": 13, "refused": 14, "reset": 15},
			Backends: map[table.MemberID]loader.BackendCounters{peer: {Packets: 21, Bytes: 22, SYNs: 23, Misses: 24}},
		},
	}}
}

func must[T any](value T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
		return value
	}
}

func ownFamilies(t *testing.T, agent *stillAgent) (own []*dto.MetricFamily) {
	t.Helper()
	for _, family := range must(agent.metrics().Gather())(t) {
		if strings.HasPrefix(family.GetName(), "xdplb_") {
			own = append(own, family)
		}
	}
	return own
}

func exposition(t *testing.T, agent *stillAgent) string {
	t.Helper()
	var text strings.Builder
	for _, family := range ownFamilies(t, agent) {
		must(expfmt.MetricFamilyToText(&text, family))(t)
	}
	return text.String()
}

func TestMetricsSayWhatTheStatusSays(t *testing.T) {
	got := exposition(t, exampleAgent())
	for sample := range strings.Lines(`xdplb_build_info{role="member",version="v1.2.3"} 1
xdplb_closed_connections_total 51
xdplb_service_awaited{port="6443",vip="10.0.0.10"} 0
xdplb_masters_known{port="6443",vip="10.0.0.10"} 2
xdplb_masters_answering{port="6443",vip="10.0.0.10"} 1
xdplb_backend_weight{backend="10.0.0.11",port="6443",vip="10.0.0.10"} 52
xdplb_backend_connections{backend="10.0.0.11",port="6443",vip="10.0.0.10"} 53
xdplb_skewed{port="6443",vip="10.0.0.10"} 1
xdplb_condition{condition="degraded"} 1
xdplb_condition{condition="down"} 0
xdplb_config_valid 0
xdplb_unrouted{vip="10.9.0.10"} 1
xdplb_bgp_session_up{interface="eth0",neighbor="gateway"} 1
xdplb_bgp_session_drops_total{interface="eth0",neighbor="gateway"} 41
xdplb_bfd_session_up{interface="eth0",neighbor="gateway"} 0
xdplb_bfd_session_failures_total{interface="eth0",neighbor="gateway"} 42
xdplb_config_reloads_total{result="applied"} 7
xdplb_config_reloads_total{result="refused"} 8
xdplb_holder{vip="10.0.0.10"} 1
xdplb_announcing{vip="10.0.0.10"} 1
xdplb_notify_calls_total{result="succeeded",vip="10.0.0.10"} 31
xdplb_notify_calls_total{result="failed",vip="10.0.0.10"} 32
xdplb_notify_failing{vip="10.0.0.10"} 1
xdplb_failovers_total{vip="10.0.0.10"} 5
xdplb_connections{port="6443",vip="10.0.0.10"} 6
xdplb_member_live{member="10.0.0.12",vip="10.0.0.10"} 1
xdplb_member_agent{member="10.0.0.12",vip="10.0.0.10"} 0
xdplb_echo_round_trip_seconds{member="10.0.0.12",vip="10.0.0.10"} 0.002
xdplb_backend_state{backend="10.0.0.12",port="6443",state="Draining",vip="10.0.0.10"} 1
xdplb_backend_state{backend="10.0.0.12",port="6443",state="Ready",vip="10.0.0.10"} 0
xdplb_backend_path{backend="10.0.0.12",path="nat",port="6443",vip="10.0.0.10"} 1
xdplb_backend_unreachable{backend="10.0.0.11",cause="no-route",port="6443",vip="10.0.0.10"} 0
xdplb_backend_unreachable{backend="10.0.0.12",cause="firewall",port="6443",vip="10.0.0.10"} 0
xdplb_backend_unreachable{backend="10.0.0.12",cause="no-route",port="6443",vip="10.0.0.10"} 1
xdplb_backend_packets_total{backend="10.0.0.12"} 21
xdplb_backend_bytes_total{backend="10.0.0.12"} 22
xdplb_backend_syns_total{backend="10.0.0.12"} 23
xdplb_backend_misses_total{backend="10.0.0.12"} 24
xdplb_dataplane_events_total{reason="accepted"} 11
xdplb_dataplane_misses_total{reason="miss_no_socket"} 12
xdplb_dataplane_drops_total{reason="drop_suspect"} 13
xdplb_dataplane_resets_total{reason="refused"} 14
xdplb_dataplane_resets_total{reason="reset"} 15
xdplb_nat_flows{state="open"} 2
xdplb_nat_flows{state="opening"} 0
`) {
		if !strings.Contains(got, "\n"+sample) {
			t.Errorf("want %s", sample)
		}
	}
	if t.Failed() {
		t.Log(got)
	}
}

func TestOnlyANodeThatCouldHoldReportsOnHolding(t *testing.T) {
	client, routed := exampleAgent(), exampleAgent()
	client.status.Role = config.RoleClient
	routed.status.VIPs[0].Announce = false
	for _, agent := range []*stillAgent{client, routed} {
		if got := exposition(t, agent); strings.Contains(got, "xdplb_holder") || !strings.Contains(got, "xdplb_backend_state") {
			t.Errorf("want backends and no holder:\n%s", got)
		}
	}
}

func TestScrapesInARowReadTheNATTableOnce(t *testing.T) {
	agent := exampleAgent()
	metrics, start := agent.metrics(), time.Now()
	for range 10 {
		must(metrics.Gather())(t)
	}
	if most := 1 + int(time.Since(start)/recountInterval); agent.visits == 0 || agent.visits > most {
		t.Errorf("the table was read %d times", agent.visits)
	}
}

func TestMetricsFollowTheNamingRules(t *testing.T) {
	for _, problem := range must(promlint.NewWithMetricFamilies(ownFamilies(t, exampleAgent())).Lint())(t) {
		t.Errorf("%s: %s", problem.Metric, problem.Text)
	}
}

func TestAlertsAndDashboardNameOnlyMetricsThatExist(t *testing.T) {
	got := exposition(t, exampleAgent())
	for _, path := range []string{"../../manifests/alerts.yaml", "../../manifests/dashboard.json"} {
		names := regexp.MustCompile(`xdplb_\w+`).FindAllString(string(must(os.ReadFile(path))(t)), -1)
		if len(names) == 0 {
			t.Errorf("%s names no metric", path)
		}
		for _, name := range names {
			if !regexp.MustCompile(`(?m)^` + name + `\b`).MatchString(got) {
				t.Errorf("%s names %s, which does not exist", path, name)
			}
		}
	}
}

func TestTheReferenceListsEveryMetric(t *testing.T) {
	const path, header = "../../docs/metrics.md", "| metric | type | labels | meaning |\n|---|---|---|---|\n"
	rows := header
	for _, family := range ownFamilies(t, exampleAgent()) {
		var labels []string
		for _, label := range family.GetMetric()[0].GetLabel() {
			labels = append(labels, label.GetName())
		}
		rows += fmt.Sprintf("| `%s` | %s | %s | %s |\n",
			family.GetName(), strings.ToLower(family.GetType().String()), strings.Join(labels, ", "), family.GetHelp())
	}

	page := string(must(os.ReadFile(path))(t))
	listed := regexp.MustCompile(regexp.QuoteMeta(header) + `(\|.*\n)*`).FindString(page)
	if *update && listed != "" {
		if err := os.WriteFile(path, []byte(strings.Replace(page, listed, rows, 1)), 0o644); err != nil {
			t.Fatal(err)
		}
	} else if diff := cmp.Diff(listed, rows); diff != "" {
		t.Errorf("%s is stale; run `go test ./control/admin -update`:\n%s", path, diff)
	}
}
