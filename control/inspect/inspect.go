// Package inspect finds out what this node is doing, with or without an agent, and changes nothing.
package inspect

import (
	"context"
	"errors"
	"net"

	"github.com/xdplb/xdplb/control/admin"
	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/internal/supervisor"
	"github.com/xdplb/xdplb/loader"
	"github.com/xdplb/xdplb/loader/table"
)

// Status returns the agent's status, or else what the dataplane is doing without one.
func Status(ctx context.Context) (admin.Status, error) {
	status, err := admin.Client{}.Status(ctx)
	if !errors.Is(err, admin.ErrNoAgent) {
		return status, err
	}

	status = admin.Status{Role: config.RoleMember, VIPs: []admin.VIP{}, Events: []admin.Event{}}
	dataplane, err := loader.Open(loader.DefaultPins)
	switch {
	case errors.Is(err, loader.ErrNoDataplane):
		status.Warnings = []string{"no agent is running and no dataplane is loaded: " + supervisor.Explain(ctx).String()}
		err = nil
	case err != nil:
		return status, err
	default:
		defer dataplane.Close()
		status.Warnings = []string{"no agent is running, so the dataplane goes on by its last table: " + supervisor.Explain(ctx).OrCleanup().String()}
		err = describeDataplane(dataplane, &status)
	}
	status.Judge()
	if status.Condition == admin.Degraded || len(status.VIPs) == 0 {
		status.Reason = "no agent is running" // What else the last table shows may be long past.
	}
	return status, err
}

func describeDataplane(dataplane *loader.Dataplane, status *admin.Status) error {
	memo, memoErr := dataplane.Memo()
	rivals, rivalsErr := dataplane.Rivals()
	counters, countersErr := dataplane.Counters()
	t := dataplane.Table()

	status.Self, status.Drained, status.Counters = t.Self, memo.Drained, counters
	if !t.Self.IsValid() {
		status.Role = config.RoleClient
	}
	for _, vip := range t.VIPs {
		described := admin.VIP{VIPView: viewOfTable(t.Self, vip, dataplane.PinnedMode(vip.Link)), Connections: map[uint16]int{}}
		if device, err := net.InterfaceByIndex(int(vip.Link)); err == nil {
			described.Interface = device.Name
		}
		if vip.Holder && !rivals[vip.Address].Yielded {
			described.Holder = t.Self
		}
		status.VIPs = append(status.VIPs, described)
	}
	return errors.Join(memoErr, rivalsErr, countersErr)
}

func viewOfTable(self table.MemberID, vip table.VIP, mode loader.Mode) plan.VIPView {
	view := plan.VIPView{Address: vip.Address, Members: []plan.MemberView{}, Services: []plan.ServiceView{}}
	for _, station := range vip.Stations {
		member := plan.MemberView{ID: station.Member, Self: station.Member == self, Address: station.Address, MAC: station.MAC}
		if member.Self {
			member.Live, member.Attach = true, string(mode)
		}
		view.Members = append(view.Members, member)
	}
	for _, service := range vip.Services {
		described := plan.ServiceView{Name: service.Name, Port: service.Port, Protocol: service.Protocol, Configured: true, Backends: []plan.BackendView{}}
		for _, backend := range service.Backends {
			state := backend.Roles.State()
			station, _ := vip.Station(backend.Member)
			described.Backends = append(described.Backends, plan.BackendView{
				Member: backend.Member, State: state, Path: pathOf(backend, station), TunnelMTU: station.TunnelMTU,
				Listening: state != table.StateSuspect && backend.Roles&(table.Ready|table.Fallback) != 0,
			})
		}
		if !self.IsValid() {
			for _, peer := range service.Peers {
				described.Backends = append(described.Backends, plan.BackendView{
					Member: table.MemberID{Addr: peer.Addr()}, State: table.StateReady, Listening: true,
				})
			}
		}
		view.Services = append(view.Services, described)
	}
	return view
}

func pathOf(backend table.Backend, station table.Station) plan.Path {
	switch {
	case backend.Roles&table.NAT != 0:
		return plan.PathNAT
	case station.BothWays:
		return plan.PathBothWays
	case station.TunnelMTU != 0:
		return plan.PathTunnel
	default:
		return plan.PathDirect
	}
}
