package plan_test

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/loader/table"
)

// sampleSize is how many connections show where new ones go.
const sampleSize = 1200

func (w *world) expect(words []string) error {
	switch what, args := words[0], words[1:]; what {
	case "holder":
		holder, err := w.soleHolder()
		if err != nil {
			return err
		}
		return same("the holder is", []string{holder.name}, args)
	case "answering":
		return same("the VIP is answered by", names(w.answerers()), args)
	case "served-by":
		return w.expectServers(w.clients, args)
	case "client":
		return w.expectServers([]*client{w.clients[strings.Index("xy", args[0])]}, args[2:])
	case "refused":
		if _, result := w.dial(w.clients[0], w.ports[0]); result != reset {
			return errors.New("a new connection is not refused")
		}
		return nil
	case "outage":
		return w.expectOutage(args)
	case "owners":
		return same("the open connections belong to", w.owners(), args)
	case "resets":
		if w.excused[excuse(args[0])] == 0 {
			return fmt.Errorf("no connection was reset as %s", args[0])
		}
		return nil
	case "quiet":
		return w.quietFor(w.parseDuration(args[0]))
	case "refusal":
		if w.refusal == nil || !strings.Contains(w.refusal.Error(), strings.Join(args, " ")) {
			return fmt.Errorf("the last refusal of a report is %q", fmt.Sprint(w.refusal))
		}
		return nil
	default:
		return w.expectOf(w.machinesNamed(words[:1]), args)
	}
}

// expectOf checks one machine's table or view.
func (w *world) expectOf(machines []*machine, words []string) error {
	if len(machines) == 0 {
		return nil // The unknown name has been reported.
	}
	m, args := machines[0], words[1:]
	switch words[0] {
	case "rows":
		service, _ := m.entry().Service(w.ports[0])
		var rows []string
		for _, backend := range service.Backends {
			rows = append(rows, w.nameOf(backend.Member))
		}
		return same("the rows have", rows, args)
	case "dials":
		service, _ := m.entry().Service(w.ports[0])
		var peers []string
		for _, peer := range service.Peers {
			peers = append(peers, w.nameOf(table.MemberID{Addr: peer.Addr()}))
		}
		if service.Accepting || len(peers) == 0 {
			peers = []string{m.name}
		}
		return same("its own clients go to", peers, args)
	case "sees":
		return same("its state is", w.statesOf(m, args[0]), args[1:])
	case "passive":
		view := m.agent.planner.View()[0]
		if m.entry() != nil || view.Passive != plan.PassiveStranger || !slices.Equal(view.Strangers, []table.MAC{w.stranger.mac}) {
			return fmt.Errorf("it is passive because %q, and names %v", view.Passive, view.Strangers)
		}
		return nil
	case "exited":
		if m.agent != nil {
			return errors.New("its agent still runs")
		}
		return nil
	default:
		return fmt.Errorf("unknown expectation %q", words[0])
	}
}

func (w *world) statesOf(m *machine, member string) (states []string) {
	for _, service := range m.agent.planner.View()[0].Services {
		for _, backend := range service.Backends {
			if service.Port == w.ports[0] && w.nameOf(backend.Member) == member {
				states = append(states, string(backend.State))
			}
		}
	}
	return states
}

// expectServers checks that every new connection succeeds, and that the servers share them evenly.
func (w *world) expectServers(clients []*client, want []string) error {
	shares := map[string]int{}
	for i := range sampleSize {
		c, result := w.dial(clients[i%len(clients)], w.ports[0])
		if result != taken {
			return errors.New("a new connection failed")
		}
		shares[c.owner.name]++
	}
	for _, share := range shares {
		if even := sampleSize / len(shares); share < even*2/3 || share > even*4/3 {
			return fmt.Errorf("new connections are shared unevenly: %v", shares)
		}
	}
	return same("new connections go to", slices.Collect(maps.Keys(shares)), want)
}

// expectOutage takes "none" or "under 100ms", and starts a new measurement.
func (w *world) expectOutage(words []string) error {
	found := w.outage
	w.outage = outage{}
	if found.failures == 0 || words[0] == "under" && found.last-found.first < w.parseDuration(words[1]) {
		return nil
	}
	return fmt.Errorf("%d new connections failed, from %s to %s", found.failures, found.first, found.last)
}

// owners names the machines whose connections the clients still have open.
func (w *world) owners() (owners []string) {
	for _, c := range w.connections {
		owners = append(owners, c.owner.name)
	}
	slices.Sort(owners)
	return slices.Compact(owners)
}

func same(what string, got, want []string) error {
	want = slices.DeleteFunc(slices.Clone(want), func(word string) bool { return word == "nobody" })
	slices.Sort(got)
	slices.Sort(want)
	if !slices.Equal(got, want) {
		return fmt.Errorf("%s %v, want %v", what, got, want)
	}
	return nil
}
