package chaos

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"testing"

	"github.com/xdplb/xdplb/control/admin"
	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/internal/lastrelease"
	"github.com/xdplb/xdplb/lab"
	"github.com/xdplb/xdplb/lab/fleet"
	"github.com/xdplb/xdplb/lab/labtest"
	"github.com/xdplb/xdplb/lab/workload"
	"github.com/xdplb/xdplb/loader"
	"github.com/xdplb/xdplb/loader/table"
)

// A rig is a settled dual-stack cluster under load. Its first nodes are the layout's members.
type rig struct {
	*fleet.Cluster
	t      *testing.T
	layout layout
	vips   []netip.Addr
	// loaded runs the load, and Client is outside the cluster. They may be the same.
	loaded    tunable
	loads     map[netip.Addr]*workload.Load
	twinLoads map[member][]*workload.Load
	entries   map[netip.Addr]func() []entry
}

// A tunable is a host or a pod.
type tunable interface {
	workload.Node
	SetSysctl(name, value string) error
}

func startRig(t *testing.T, l layout, settings []settings) *rig {
	t.Helper()
	labtest.RequirePrograms(t, "nft", "ip")
	r := &rig{Cluster: labtest.Must(fleet.New(labtest.New(t), l.binary(), ""))(t), t: t, layout: l, vips: []netip.Addr{fleet.VIP, fleet.VIP6}}
	r.addMembers()
	for m, own := range settings {
		labtest.Check(t, errors.Join(r.Nodes[m].Configure(r.config(own)), r.start(member(m))))
	}
	r.loaded = r.Client
	switch l.client {
	case onWorker:
		worker := labtest.Must(r.AddNode(r.NextHost()))(t)
		labtest.Check(t, errors.Join(worker.Configure("role: client\n"+r.config(calmSettings)), worker.StartAgent()))
		r.loaded = worker.Host
	case inPod:
		host := r.Nodes[l.clientsHost().members()[0]]
		r.loaded = labtest.Must(host.AddPod("client", host.PodAddrs(0)...))(t)
	case outside:
	}
	labtest.Check(t, forgetOldHandshakes(r.loaded))
	labtest.Eventually(t, r.settled)
	r.startLoads()
	return r
}

// addMembers builds the layout's network and hosts.
func (r *rig) addMembers() {
	t, nextHost := r.t, r.NextHost
	if r.layout.network == racks {
		site := labtest.Must(r.AddRacks(fleet.RacksConfig{Racks: r.layout.size(), Routers: 1}))(t)
		r.Client, r.Gateway, r.vips = site.Client, site.Routers[0], []netip.Addr{fleet.RoutedVIP, fleet.RoutedVIP6}
		nextHost = func() lab.HostConfig { return site.NextHost(len(r.Nodes) + 1) }
	}
	for _, m := range r.layout.everyone().members() {
		host := nextHost()
		if r.layout.released != 0 {
			// The last release can't reset idle clients through a firewall that drops invalid output.
			host.Profile = lab.NodeWithoutFirewall
		}
		node := labtest.Must(r.AddNode(host))(t)
		if r.layout.released.has(m) {
			node.Binary = lastrelease.Binary(t)
		}
	}

	switch r.layout.network {
	case filteredSegment, trackedSegment:
		for _, node := range r.Nodes {
			r.filterPort(node.NIC(0))
		}
	case racks:
		labtest.Require(t, "FRR", fleet.FRR.Installed())
		router := fleet.BGPRouter{ID: r.Gateway.Addr(), BFD: calmBFD, Peers: fleet.PeersAt(r.Nodes...)}
		labtest.Must(fleet.StartRouting(t.Context(), fleet.FRR, r.Gateway, router.Config(fleet.FRR)))(t)
	case oneSegment:
	}
}

func (r *rig) filterPort(nic *lab.NIC) {
	labtest.Must(nic.RestrictSources(r.vips...))(r.t)
	if r.layout.network != trackedSegment {
		return
	}
	_, err := nic.TrackConnections()
	if errors.Is(err, lab.ErrNoBridgeNetfilter) {
		r.t.Skip(err)
	}
	// It is liberal, as in Open vSwitch, and forgets a connection before the client's ports come round. docs/limits.md
	// says what happens otherwise.
	labtest.Check(r.t, errors.Join(err, nic.SetFilterSysctl("net.netfilter.nf_conntrack_tcp_be_liberal", "1")))
	for _, state := range []string{"syn_sent", "syn_recv", "established", "fin_wait", "close_wait", "last_ack", "time_wait"} {
		labtest.Check(r.t, nic.SetFilterSysctl("net.netfilter.nf_conntrack_tcp_timeout_"+state, "5"))
	}
}

// start runs what the member has.
func (r *rig) start(m member) (err error) {
	node := r.Nodes[m]
	if err := forgetOldHandshakes(node.Host); err != nil {
		return err
	}
	if r.layout.backends.has(m) {
		node.Backend, err = workload.StartBackend(node.Host, workload.BackendConfig{UDP: r.layout.udp})
	}
	if err == nil && r.layout.agents.has(m) {
		err = node.StartAgent()
	}
	return err
}

// forgetOldHandshakes keeps two habits of plain Linux from passing for faults of xdplb's.
func forgetOldHandshakes(node tunable) error {
	return errors.Join(
		// One slow handshake would make later connections wait seconds to repeat a packet.
		node.SetSysctl("net.ipv4.tcp_no_metrics_save", "1"),
		// The entry of an abandoned one makes the firewall drop the next connection from its port.
		node.SetSysctl("net.netfilter.nf_conntrack_tcp_timeout_syn_sent", "5"),
	)
}

func (r *rig) boot(m member) error {
	if err := r.Nodes[m].PowerOn(); err != nil {
		return err
	}
	return r.start(m)
}

func (r *rig) port() uint16 { return cmp.Or(r.layout.port, workload.DefaultPort) }

// withAgents includes a worker.
func (r *rig) withAgents() []*fleet.Node {
	return slices.DeleteFunc(slices.Clone(r.Nodes), func(node *fleet.Node) bool { return node.Agent == nil })
}

// settled looks at the one service that all members have.
func (r *rig) settled() error {
	for _, node := range r.withAgents() {
		status, err := node.Status(r.t.Context())
		if err != nil {
			return err
		}
		for _, vip := range status.VIPs {
			for _, service := range vip.Services {
				ready := slices.DeleteFunc(slices.Clone(service.Backends), func(b plan.BackendView) bool { return b.State != table.StateReady })
				if service.Port == r.port() && len(ready) != len(r.layout.backends.members()) {
					return fmt.Errorf("%s sees not all as Ready for %s: %+v", node.Name(), vip.Address, service.Backends)
				}
			}
			if hops, err := fleet.NextHops(r.Gateway, vip.Address); r.layout.network == racks && len(hops) == 0 {
				return errors.Join(err, fmt.Errorf("the router sends %s to %v", vip.Address, hops))
			}
		}
		if slices.ContainsFunc(status.BGP, func(s admin.BGPSession) bool { return !s.Established || s.BFD == nil || s.BFD.State != loader.BFDUp }) {
			return fmt.Errorf("%s has the sessions %+v", node.Name(), status.BGP)
		}
		if len(status.VIPs) != len(r.vips) {
			return fmt.Errorf("%s has not started", node.Name())
		}
	}
	if r.layout.agentless() {
		_, err := fleet.Holder(r.t.Context(), r.vips[0], r.withAgents()...)
		return err
	}
	return fleet.SettledOn(r.t.Context(), r.port(), r.Nodes[:r.layout.size()]...)
}
