package e2e

import (
	"fmt"
	"net/netip"
	"testing"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/control/doctor"
	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/lab"
	"github.com/xdplb/xdplb/lab/fleet"
	"github.com/xdplb/xdplb/lab/labtest"
	"github.com/xdplb/xdplb/lab/workload"
)

// It is short enough for an emulated machine.
func TestTheTunnelCarriesEitherFamilyOverEither(t *testing.T) {
	t.Parallel()
	for _, row := range []struct {
		name     string
		attach   config.Attach
		offloads bool
		own      int // which of its two addresses each node keeps
	}{
		{"native_over_IPv4", config.AttachNative, false, 0},
		{"native_over_IPv6", config.AttachNative, false, 1},
		{"generic_offloads_over_IPv6", config.AttachGeneric, true, 1},
		{"tc_offloads_over_IPv4", config.AttachTC, true, 0},
	} {
		t.Run(row.name, func(t *testing.T) {
			t.Parallel()
			d := newDeployment(t, "interface: eth0\nattach: "+string(row.attach)+
				"\nvips: [{address: 10.0.0.10, forwarding: tunnel}, {address: \"fd00::10\", forwarding: tunnel}]\n")
			adjust := func(host *lab.HostConfig) {
				host.NICs[0].DefaultOffloads, host.NICs[0].Addrs = row.offloads, host.NICs[0].Addrs[row.own:][:1]
			}
			holder, other := d.addPreferredHolder(adjust), d.addBackendOnlyNodes(1, adjust)[0]
			for _, node := range d.Nodes {
				d.routeOnLink(node, "10.0.0.0/24", "fd00::/64")
			}
			client := d.addClient(row.offloads)
			d.launch(d.Nodes...)

			for _, service := range bothAPIs {
				d.awaitRoute(holder, service, route{plan.PathTunnel, plan.CauseConfigured}, other)
				d.expectTransfers(client, service, 256<<10, other)
			}
			d.expectCleanTunnel(d.Nodes...)
		})
	}
}

func TestAcrossRacksConnectionsSurviveARehashAndOthersDeaths(t *testing.T) {
	t.Parallel()
	for vip, attach := range map[netip.Addr]config.Attach{fleet.RoutedVIP: config.AttachNative, fleet.RoutedVIP6: config.AttachTC} {
		t.Run(vip.String(), func(t *testing.T) {
			t.Parallel()
			s := newSite(t, routedConfig(attach, "", vip), attach == config.AttachTC, 1, 2, 3)
			s.spread(vip, s.Nodes...)
			s.launch(s.Nodes...)
			s.awaitTunnels(apiOn(vip))

			stream := s.streamFrom(s.Client, apiOn(vip))
			s.expectSessionsOn(s.Nodes, stream)
			stream.expectTrueAddresses(apiOn(vip))
			for _, hops := range [][]*fleet.Node{s.Nodes[1:], s.Nodes[2:], s.Nodes} {
				s.spread(vip, hops...)
				s.awaitForwarders(hops, stream)
			}
			s.expectTransfers(s.Client, apiOn(vip), tunnelBulk, s.Nodes...)
			s.expectNoLoss(stream)

			victim := s.Nodes[0]
			s.expectOnlyLossOf(victim, func() {
				labtest.Check(t, victim.PowerOff())
				s.spread(vip, s.Except(victim)...)
			}, stream)
			s.expectCleanTunnel(s.Except(victim)...)
		})
	}
}

func TestMastersOnOtherSubnetsKeepTheirConnectionsWhenTheHolderDies(t *testing.T) {
	t.Parallel()
	service := netip.MustParseAddrPort("10.2.1.10:6443")
	for name, want := range map[string]route{"0": acrossSubnets, "1": {plan.PathBothWays, plan.CauseReversePath}} {
		t.Run("rp_filter="+name, func(t *testing.T) {
			t.Parallel()
			s := newSite(t, "attach: native\nvips: [{address: 10.2.1.10}]\n", false, 1, 1, 2, 3)
			labtest.Check(t, s.router().SetSysctl("net.ipv4.conf.all.rp_filter", name))
			s.launch(s.Nodes...)
			holder, remote := s.holder(service.Addr(), s.Nodes...), s.Nodes[2:]
			s.awaitRoute(holder, service, want, remote...)
			s.expectTransfers(s.Client, service, tunnelBulk, remote[0])
			if want.cause == plan.CauseReversePath {
				expectMentions(t, s.statusText(holder), "by tunnel both ways", "strict reverse-path filtering")
				s.expectDiagnosis(holder, nil,
					symptom{doctor.Warning, "path 10.2.1.10 to 10.2.2.13", "reverse-path"}, symptom{doctor.Warning, "path 10.2.1.10 to 10.2.3.14", "reverse-path"})
			}

			stream := s.streamFrom(s.Client, service)
			stream.expectTrueAddresses(service)
			s.failOver(service.Addr(), s.Nodes, stream)
		})
	}
}

func TestBehindPortFiltersConnectionsSurviveTheHoldersDeath(t *testing.T) {
	t.Parallel()
	for _, row := range []struct {
		name     string
		filter   portFilter
		want     route
		attach   config.Attach
		offloads bool
	}{
		{"sources_generic_offloads", portSecurity, pastAFilter, config.AttachGeneric, true},
		{"stateful_native", securityGroup, bothWays, config.AttachNative, false},
		{"stateful_tc_offloads", securityGroup, bothWays, config.AttachTC, true},
	} {
		t.Run(row.name, func(t *testing.T) {
			t.Parallel()
			d := newDeployment(t, dualStackConfig(row.attach))
			offloads := func(host *lab.HostConfig) { host.NICs[0].DefaultOffloads = row.offloads }
			holder, others, client := d.addPreferredHolder(offloads), d.addNodes(2, offloads), d.addClient(row.offloads)
			d.filterPorts(row.filter, d.Nodes...)
			d.launch(d.Nodes...)

			var streams []*stream
			for _, service := range bothAPIs {
				d.awaitHolder(service.Addr(), holder, others...)
				d.awaitRoute(holder, service, row.want, others...)
				d.expectTransfers(client, service, tunnelBulk, d.Nodes...)
				streams = append(streams, d.streamFrom(client, service))
				streams[len(streams)-1].expectTrueAddresses(service)
			}
			d.failOver(fleet.VIP, d.Nodes, streams...)
			d.expectCleanTunnel(others...)
		})
	}
}

func TestTheVIPLeavesAHolderThatHasNoRouteForTheRepliesItCarries(t *testing.T) {
	t.Parallel()
	d := newDeployment(t, dualStackConfig(config.AttachNative))
	holder, others, service := d.addPreferredHolder(), d.addNodes(2), apiOn(fleet.VIP6)
	d.filterPorts(securityGroup, d.Nodes...)
	d.launch(d.Nodes...)
	d.awaitHolder(fleet.VIP6, holder, others...)
	d.awaitRoute(holder, service, bothWays, others...)
	s := d.streamFrom(d.Client, service)
	d.awaitSpread(d.Nodes, s)

	labtest.Check(t, holder.RunScript(t.Context(), "ip route add blackhole "+d.Client.AddrLike(fleet.VIP6).String()))
	d.awaitHolder(fleet.VIP6, others[0], holder, others[1])
	d.awaitSpread(others, s)
}

func TestAChangeOfPathBreaksNoConnection(t *testing.T) {
	t.Parallel()
	d := newDeployment(t, nativeConfig)
	holder, other := d.addPreferredHolder(), d.addBackendOnlyNodes(1)[0]
	d.launch(d.Nodes...)
	conns := []*workload.Conn{d.connectTo(other, d.Client, fleet.API)}
	change := func(want route) {
		t.Helper()
		d.awaitRoute(holder, fleet.API, want, other)
		conns = append(conns, d.connectTo(other, d.Client, fleet.API))
		for _, conn := range conns {
			d.expectTransferOn(conn, tunnelBulk)
		}
	}

	// The first connection has agreed on segments that no longer fit, in either direction.
	sources := labtest.Must(portSecurity(other.NIC(0)))(t)
	change(pastAFilter)
	if d.countOf("too_big", holder) == 0 {
		t.Error("the client was never told that its segments are too big")
	}
	expectMentions(t, d.statusText(holder), "by tunnel: the network filters direct return")
	expectMentions(t, d.succeed(holder, "maps", "dump", "vips"), "by tunnel, MTU 1448")
	expectMentions(t, d.succeed(holder, "trace", conns[0].Local.String()), "is offered to 10.0.0.12 (by tunnel, through "+other.MAC().String())
	expectMentions(t, labtest.Must(holder.Monitoring(t.Context(), "/metrics"))(t),
		`xdplb_backend_path{backend="10.0.0.12",path="tunnel",port="6443",vip="10.0.0.10"} 1`, `xdplb_tunnel_mtu_bytes{backend="10.0.0.12",port="6443",vip="10.0.0.10"} 1448`)

	answers := labtest.Must(other.NIC(0).RestrictSources())(t)
	change(bothWays)
	expectMentions(t, d.succeed(other, "maps", "dump", "vips"), "replies go through the tunnel to 10.0.0.11")

	// Neither dataplane needs its agent for that, and the next agents take it over.
	for _, node := range d.Nodes {
		labtest.Check(t, node.Agent.Kill())
	}
	d.expectTransferOn(conns[0], tunnelBulk)
	expectMentions(t, d.statusText(holder), "by tunnel both ways")
	for _, node := range d.Nodes {
		labtest.Check(t, node.StartAgent())
	}
	change(bothWays)

	labtest.Check(t, answers.Remove())
	labtest.Check(t, sources.Remove())
	change(directRoute)
	if flows := d.dumpFlows(holder); len(flows) > 0 {
		t.Errorf("NAT was used on the way: %v", flows)
	}
	d.expectCleanTunnel(d.Nodes...)
}

func TestTheTunnelFitsANarrowPathBetweenRacks(t *testing.T) {
	t.Parallel()
	for attach, offloads := range map[config.Attach]bool{config.AttachNative: false, config.AttachTC: true} {
		t.Run(string(attach), func(t *testing.T) {
			t.Parallel()
			vips := []netip.Addr{fleet.RoutedVIP, fleet.RoutedVIP6}
			s := newSite(t, routedConfig(attach, "", vips...), offloads, 1, 2)
			forwarder, backend := s.Nodes[0], s.Nodes[1]
			s.launch(s.Nodes...)
			var early []*workload.Conn
			for _, vip := range vips {
				s.spread(vip, forwarder)
				s.awaitTunnels(apiOn(vip))
				early = append(early, s.connectTo(backend, s.Client, apiOn(vip)))
			}

			// The router's errors about replies must find their way to the backend, and the forwarder's to the client.
			s.narrowRoutes(s.router(), 1400, "10.2.2.0/24", "fd02:2::/64")
			s.narrowRoutes(s.router(), 1380, "10.2.0.0/24", "fd02::/64")
			for i, vip := range vips {
				s.expectTransferOn(early[i], tunnelBulk)
				s.expectTransfers(s.Client, apiOn(vip), tunnelBulk, backend)
			}
			expectMentions(t, s.succeed(forwarder, "maps", "dump", "vips"), "by tunnel, MTU 1348", "by tunnel, MTU 1328")
			s.expectCleanTunnel(s.Nodes...)
		})
	}
}

func TestAnIPv6VIPGetsNATWhereTheTunnelIsTooNarrow(t *testing.T) {
	t.Parallel()
	vip := fleet.RoutedVIP6
	s := newSite(t, routedConfig(config.AttachTC, "", vip), false, 1, 2)
	s.narrowRoutes(s.router(), 1300, "fd02:2::/64")
	s.spread(vip, s.Nodes[0])
	s.launch(s.Nodes...)
	s.awaitRoute(s.Nodes[0], apiOn(vip), route{plan.PathNAT, plan.CauseTunnelNarrow}, s.Nodes[1])
	s.expectDownloads(s.Client, apiOn(vip), 1, s.Nodes[0], s.Nodes[1:], s.Nodes[:1])
}

// The masters' replies then pass no program that could lower the MSS, so uploads depend on "too big".
func TestUploadsFitTheTunnelWhenRepliesLeaveByAnotherNIC(t *testing.T) {
	t.Parallel()
	d := newDeployment(t, "attach: native\nvips: [{address: 10.0.0.10, forwarding: tunnel}, {address: \"fd00::10\", forwarding: tunnel}]\n")
	back := labtest.Must(d.Lab.AddSwitch())(t)
	far := labtest.Must(d.Lab.AddSwitch())(t)
	labtest.Must(d.Lab.AddHost(lab.HostConfig{Name: "router", Router: true, NICs: []lab.NICConfig{
		d.Switch.NIC("10.0.0.1/24", "fd00::1/64"), far.NIC("10.1.0.1/24", "fd01::1/64"), back.NIC("10.3.0.1/24", "fd03::1/64"),
	}}))(t)
	gateways := func(ipv4, ipv6 string) []netip.Addr {
		return []netip.Addr{netip.MustParseAddr(ipv4), netip.MustParseAddr(ipv6)}
	}
	client := labtest.Must(d.Lab.AddHost(lab.HostConfig{
		Name: "remote", NICs: []lab.NICConfig{far.NIC("10.1.0.100/24", "fd01::100/64")}, Gateways: gateways("10.1.0.1", "fd01::1"),
	}))(t)
	twoNICs := func(host *lab.HostConfig) {
		number := 11 + len(d.Nodes)
		host.NICs = append(host.NICs, back.NIC(fmt.Sprintf("10.3.0.%d/24", number), fmt.Sprintf("fd03::%d/64", number)))
		host.Gateways = gateways("10.3.0.1", "fd03::1")
	}
	holder, other := d.addPreferredHolder(twoNICs), d.addBackendOnlyNodes(1, twoNICs)[0]
	d.launch(d.Nodes...)
	for _, service := range bothAPIs {
		d.awaitRoute(holder, service, route{plan.PathTunnel, plan.CauseConfigured}, other)
		d.expectTransfers(client, service, tunnelBulk, other)
	}
}

func TestPreferLocalSavesTheHopAndKeepsConnections(t *testing.T) {
	t.Parallel()
	vip := fleet.RoutedVIP
	s := newSite(t, routedConfig(config.AttachNative, ", preferLocal: true", vip), false, 1, 2, 3)
	s.spread(vip, s.Nodes[0])
	s.launch(s.Nodes...)
	s.awaitTunnels(apiOn(vip))
	stream := s.streamFrom(s.Client, apiOn(vip))
	s.expectSessionsOn(s.Nodes[:1], stream)

	s.spread(vip, s.Nodes[1])
	s.awaitSpread(s.Nodes[1:2], stream)
	s.succeed(s.Nodes[1], "drain")
	s.awaitSpread(s.Except(s.Nodes[1]), stream)
	s.stopWithoutLoss(stream)
}

func TestAMasterThatFailsItsClientsLeavesTheTunnelsRotation(t *testing.T) {
	t.Parallel()
	vip := fleet.RoutedVIP
	s := newSite(t, routedConfig(config.AttachTC, "", vip), false, 1, 2, 3)
	s.spread(vip, s.Nodes...)
	s.launch(s.Nodes...)
	s.awaitTunnels(apiOn(vip))
	stream := s.streamFrom(s.Client, apiOn(vip))

	// Its own clients are steered to the others meanwhile.
	walled := s.Nodes[1]
	s.nft(walled, "insert rule inet firewall input iifname != lo tcp dport 6443 ct state new drop")
	s.awaitReady(apiOn(vip), s.Except(walled), s.Nodes...)
	s.awaitSpread(s.Except(walled), stream)
	if own := labtest.Must(workload.RequestProcess(walled.Host, workload.RequestConfig{Target: apiOn(vip)}))(t); !own.OK() {
		t.Errorf("its own client failed: %s", own)
	}
	if sessions := labtest.Must(stream.Stop())(t).Sessions; len(sessions.Broken()) > 0 {
		t.Errorf("connections broke: %s", sessions)
	}
}
