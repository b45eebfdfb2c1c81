package simulation

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/loader/table"
)

// expect checks one machine's table, view or agent.
func (m *machine) expect(what string, args []string) error {
	w := m.world
	switch what {
	case "rows":
		return same("the rows have", m.backendsWith(^table.Roles(0)), args)
	case "translates":
		return same("it uses NAT for", m.backendsWith(table.NAT), args)
	case "seeks":
		return same("it seeks flows at", m.backendsWith(table.Sought), args)
	case "blames":
		var causes []string
		for _, backend := range m.viewsOf(args[0]) {
			causes = append(causes, string(backend.Cause))
		}
		return same("the cause of its state is", causes, args[1:])
	case "gives":
		return same("its roles are", m.rolesOf(args[0]), args[1:])
	case "reaches":
		views := m.viewsOf(args[0])
		if len(views) == 0 {
			return errors.New("it knows no such backend")
		}
		return same("its path is", strings.Fields(fmt.Sprint(views[0].Path, " ", views[0].PathCause)), args[1:])
	case "fits":
		return same("its tunnel carries", []string{fmt.Sprint(m.viewsOf(args[0])[0].TunnelMTU)}, args[1:])
	case "offers":
		return errorUnless(slices.Contains(m.backendsWith(table.Ready|table.Fallback|table.Live), args[0]), "it offers that backend nothing")
	case "keeps-flows":
		return errorUnless(m.kernel.table.Translates(), "it has no flow table")
	case "cannot-reach":
		var names []string
		for _, id := range m.view().Unreachable {
			names = append(names, w.nameOf(id.Addr))
		}
		return same("it has no path to", names, args)
	case "explains":
		explained := slices.ContainsFunc(m.viewsOf(args[0]), func(b plan.BackendView) bool { return b.Reason != "" })
		return errorUnless(explained, "it gives no reason for that backend's state")
	case "dials":
		peers := w.namesOf(m.service().Peers)
		if m.service().Accepting || len(peers) == 0 {
			peers = []string{m.name}
		}
		return same("its own clients go to", peers, args)
	case "connected-to":
		own := those(w.steered, func(c *connection) bool { return c.translator == m.kernel })
		return same("its own clients are connected to", w.owners(own), args)
	case "sees":
		var states []string
		for _, backend := range m.viewsOf(args[0]) {
			states = append(states, string(backend.State))
		}
		return same("its state is", states, args[1:])
	case "passive":
		view := m.view()
		if m.entry(w.focus) != nil || view.Passive != plan.PassiveStranger || !slices.Equal(view.Strangers, []table.MAC{w.stranger.mac}) {
			return fmt.Errorf("it is passive because %q, and names %v", view.Passive, view.Strangers)
		}
		return nil
	case "holds":
		return errorUnless(m.answersARP(w.focus), "it does not answer for the VIP")
	case "exports":
		return errorUnless(m.kernel.exported[w.focus] > 0, "it has no route for the router")
	case "called":
		return errorUnless(slices.Contains(w.providers[w.focus].calls, m.name), "it has not called the provider")
	case "lacks-witness":
		return errorUnless(m.view().LacksWitness, "it does not say that it lacks a witness")
	case "leased":
		return errorUnless(m.leased(), "its lease has run out")
	case "rests":
		_, isResting := m.agent.logic.NextRound()
		return errorUnless(isResting, "its agent takes every round")
	case "exited":
		return errorUnless(m.agent == nil, "its agent still runs")
	default:
		w.fail(fmt.Errorf("unknown expectation %q", what))
		return w.failure
	}
}

func errorUnless(holds bool, complaint string) error {
	if holds {
		return nil
	}
	return errors.New(complaint)
}

// service returns its table's entry for the VIP in focus and the first port that is dialled.
func (m *machine) service() table.Service {
	if m.kernel == nil {
		return table.Service{}
	}
	entry, _ := m.kernel.table.VIP(m.world.focus.address())
	service, _ := entry.ServiceOn(m.world.ports[0])
	return service
}

func (m *machine) backendsWith(anyOf table.Roles) (names []string) {
	for _, backend := range m.service().Backends {
		if backend.Roles&anyOf != 0 {
			names = append(names, m.world.nameOf(backend.Member.Addr))
		}
	}
	return names
}

func (m *machine) rolesOf(backend string) (roles []string) {
	for bit, name := range strings.Fields("Ready Fallback Live MayOwn NAT Sought Taker") {
		if slices.Contains(m.backendsWith(1<<bit), backend) {
			roles = append(roles, name)
		}
	}
	return roles
}

func (m *machine) view() plan.VIPView {
	return m.agent.logic.Status(m.world.clock()).VIPs[m.world.focus].VIPView
}

func (m *machine) viewsOf(member string) (views []plan.BackendView) {
	for _, service := range m.view().Services {
		for _, backend := range service.Backends {
			if service.PortID() == m.world.ports[0] && m.world.nameOf(backend.Member.Addr) == member {
				views = append(views, backend)
			}
		}
	}
	return views
}
