package plan_test

import (
	"encoding/json"
	"net/netip"
	"os"
	"reflect"
	"slices"
	"testing"

	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/loader/table"
)

// Other versions read and write testdata/report.json's format. It may gain fields, and lose none.
func TestReportWireFormat(t *testing.T) {
	report := plan.Report{
		ID: table.MemberID{Addr: netip.MustParseAddr("10.0.0.11")}, Instance: 0xfedcba9876543210, Revision: 7,
		Hostname: "cp1", Version: "v1.2.3", Config: "0a1b2c3d", Priority: 100, Weight: 250, Drained: true, Stopping: true,
		Dismissed: []table.MemberID{{Addr: netip.MustParseAddr("10.0.0.13")}},
		VIPs: []plan.VIPReport{{
			VIP: netip.MustParseAddr("10.0.0.10"), Address: netip.MustParseAddr("10.0.0.11"), MAC: table.MAC{2, 0, 0, 0, 0, 0xb},
			Attach: "native", Active: true, Candidate: true, Fitness: 1, Claim: plan.Claim{Held: true, Term: 3, StandIn: true},
			Hears: []table.Instance{1},
			Services: []plan.ServiceReport{
				{Name: "kube-apiserver", Port: 443, Status: plan.StatusReady, Target: netip.MustParseAddrPort("10.0.0.11:6443")},
				{Name: "supervisor", Port: 9345, Status: plan.StatusListening, Reason: "drained"},
				{Name: "old", Port: 80, Status: plan.StatusOwning, Retired: true},
				{Name: "ingress", Port: 8080, Status: plan.StatusIdle},
				{Name: "quic", Port: 443, Protocol: table.UDP, Status: plan.StatusReady, Displaced: true},
			},
		}, {
			VIP: netip.MustParseAddr("fd00::10"), Address: netip.MustParseAddr("fd00::11"), MAC: table.MAC{2, 0, 0, 0, 0, 0xb}, Attach: "tc",
		}},
	}
	golden, err := os.ReadFile("testdata/report.json")
	if err != nil {
		t.Fatal(err)
	}

	encoded, err := json.MarshalIndent(report, "", "  ")
	if err != nil || string(encoded)+"\n" != string(golden) {
		t.Errorf("the report is encoded as\n%s\nwith error %v", encoded, err)
	}
	var decoded plan.Report
	if err := json.Unmarshal(golden, &decoded); err != nil || !reflect.DeepEqual(decoded, report) {
		t.Errorf("the report is decoded as %+v with error %v", decoded, err)
	}
}

func TestWireFormatOfLaterFields(t *testing.T) {
	const wire = `{"announced": true, "selfTested": true, "carries": [{"member": "0000000000000002", "mtu": 1448}], "repliesVia": "0000000000000003",
		"faults": [{"port": 443, "clients": "remote", "source": "203.0.113.9", "obstacle": "dead-gateway", "route": "via 10.0.0.77",
			"proven": true, "servesOthers": true, "takenOut": true}],
		"answers": [{"port": 443, "source": "203.0.113.9", "route": "directly", "proven": true}]}`
	client := netip.MustParseAddr("203.0.113.9")
	want := plan.VIPReport{
		Announced: true, SelfTested: true, Carries: []plan.Carried{{Member: 2, MTU: 1448}}, RepliesVia: 3,
		Faults: []plan.Fault{{
			Port: 443, Clients: plan.ClientsRemote, Source: client, Obstacle: plan.ObstacleDeadGateway, Route: "via 10.0.0.77",
			Proven: true, ServesOthers: true, TakenOut: true,
		}},
		Answers: []plan.Answer{{Port: 443, Source: client, Response: plan.Response{Route: "directly", Proven: true}}},
	}
	var decoded plan.VIPReport
	if err := json.Unmarshal([]byte(wire), &decoded); err != nil || !reflect.DeepEqual(decoded, want) {
		t.Errorf("the report is decoded as %+v with error %v", decoded, err)
	}
}

// Release 309003c knows only "services", and would take any that it found there for TCP ones.
func TestUDPServicesAreSentApart(t *testing.T) {
	dns := plan.ServiceReport{Name: "dns", Port: 53, Protocol: table.UDP, Status: plan.StatusReady, Displaced: true}
	syslog := plan.ServiceReport{Name: "syslog", Port: 514, Protocol: table.UDP, Status: plan.StatusIdle}
	transfers := plan.ServiceReport{Name: "transfers", Port: 53, Status: plan.StatusListening}
	type services = []plan.ServiceReport
	for name, test := range map[string]struct{ all, tcp, udp services }{
		"TCP alone": {all: services{transfers}, tcp: services{transfers}},
		"UDP alone": {all: services{dns, syslog}, udp: services{dns, syslog}},
		"both":      {all: services{dns, transfers, syslog}, tcp: services{transfers}, udp: services{dns, syslog}},
	} {
		t.Run(name, func(t *testing.T) {
			encoded, err := json.Marshal(plan.Report{VIPs: []plan.VIPReport{{Services: test.all}}})
			if err != nil {
				t.Fatal(err)
			}
			var sent struct {
				VIPs []struct{ Services, UDPServices services }
			}
			if err := json.Unmarshal(encoded, &sent); err != nil {
				t.Fatal(err)
			}
			sameName := func(a, b plan.ServiceReport) bool { return a.Name == b.Name }
			if lists := sent.VIPs[0]; !slices.EqualFunc(lists.Services, test.tcp, sameName) || !slices.EqualFunc(lists.UDPServices, test.udp, sameName) {
				t.Errorf("the report is encoded as %s", encoded)
			}

			var decoded plan.Report
			if err := json.Unmarshal(encoded, &decoded); err != nil || !slices.Equal(decoded.VIPs[0].Services, slices.Concat(test.tcp, test.udp)) {
				t.Errorf("the report is decoded as %+v with error %v", decoded, err)
			}
		})
	}
}
