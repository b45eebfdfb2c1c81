package simulation

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/xdplb/xdplb/loader/table"
)

// sampleSize is how many connections show where new ones go.
const sampleSize = 1200

// expect checks something about the VIP in focus, and the first port that is dialled.
func (w *world) expect(words []string) error {
	if and := slices.Index(words, "and"); and >= 0 {
		return errors.Join(w.expect(words[:and]), w.expect(words[and+1:]))
	}
	switch what, args := words[0], words[1:]; what {
	case "not":
		return errorUnless(w.expect(args) != nil, "it is so: "+strings.Join(args, " "))
	case "deaths":
		return same("the number of deaths told is", []string{strconv.Itoa(w.activity.deaths)}, args)
	case "no-path-probes":
		return errorUnless(!w.pathsProbed, "a path was probed")
	case "holder":
		holder, err := w.soleHolder(w.focus)
		if err != nil {
			return err
		}
		return same("the holder is", []string{holder.name}, args)
	case "answering":
		return same("the VIP is answered by", hostNames(w.answerers(w.focus)), args)
	case "announcers":
		return same("the VIP is announced by", machineNames(w.announcers(w.focus)...), args)
	case "routed-to":
		return same("the router uses", machineNames(those(w.machines, func(m *machine) bool { return w.routesTo(m, w.focus) })...), args)
	case "floats-to":
		return same("the provider points to", machineNames(w.providers[w.focus].target), args)
	case "calls":
		return w.expectCalls(args)
	case "served-by":
		return w.expectServers(w.clients, args)
	case "client":
		return w.expectServers([]*client{w.clients[strings.Index("xy", args[0])]}, args[2:])
	case "refused":
		if _, result := w.dial(w.clients[0], w.focus, w.ports[0]); result != reset {
			return errors.New("a new connection is not refused")
		}
		return nil
	case "outage":
		return w.expectOutage(args)
	case "owners":
		return same("the open connections belong to", w.owners(w.connections), args)
	case "flows-on":
		return w.expectFlowsOn(args)
	case "moves":
		return same("the number of moves of flows is", []string{strconv.Itoa(w.moves)}, args)
	case "resets":
		if w.excused[excuse(args[0])] == 0 {
			return fmt.Errorf("no connection was reset as %s", args[0])
		}
		return nil
	case "quiet":
		return w.quietFor(w.parseDuration(args[0]))
	case "refusal":
		refusals := fmt.Sprint(w.warnings.FilterMessage("report ignored").AllUntimed())
		return errorUnless(strings.Contains(refusals, strings.Join(args, " ")), "no report was refused with those words")
	default:
		machines := w.machinesNamed(words[:1])
		if len(machines) == 0 {
			return w.failure
		}
		return machines[0].expect(args[0], args[1:])
	}
}

// checkForbidden follows every change of a table.
func (w *world) checkForbidden() {
	for _, words := range w.forbidden {
		if w.expect(words) == nil {
			w.fail(fmt.Errorf("%q is forbidden", strings.Join(words, " ")))
		}
	}
}

// expectServers checks that every new connection succeeds, and that the servers share them evenly.
func (w *world) expectServers(clients []*client, want []string) error {
	shares := map[string]int{}
	for i := range sampleSize {
		c, result := w.dial(clients[i%len(clients)], w.focus, w.ports[0])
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
	found := w.outages[w.focus]
	w.outages[w.focus] = outage{}
	if found.failures == 0 || words[0] == "under" && found.last-found.first < w.parseDuration(words[1]) {
		return nil
	}
	return fmt.Errorf("%d new connections failed, from %s to %s", found.failures, found.first, found.last)
}

// owners names the machines whose backends accepted some connections.
func (w *world) owners(connections []*connection) (owners []string) {
	for _, c := range connections {
		if c.vip == w.focus {
			owners = append(owners, c.owner.name)
		}
	}
	slices.Sort(owners)
	return slices.Compact(owners)
}

// soleHolder checks that exactly one machine answers for a VIP, and that the clients know which.
func (w *world) soleHolder(v vip) (*machine, error) {
	answerers := w.answerers(v)
	if len(answerers) != 1 || answerers[0] == w.stranger {
		return nil, fmt.Errorf("%s is answered by %v, want one member", v, hostNames(answerers))
	}
	holder := w.machineAt(answerers[0].mac)
	for _, c := range w.clients {
		if cached := c.cache[v]; cached != holder.mac && cached != (table.MAC{}) {
			return nil, fmt.Errorf("%s holds %s, but %s points to %s", holder.name, v, c.name, w.hostAt(cached).name)
		}
	}
	return holder, nil
}

// quietFor lets time pass, and checks that nothing happens in it but the holders' reminders.
func (w *world) quietFor(duration time.Duration) error {
	w.activity = activity{}
	w.wait(duration)
	reminders := int(w.vips) * (int(duration/(20*time.Second)) + 1)
	if w.activity != (activity{announcements: min(w.activity.announcements, reminders)}) {
		return fmt.Errorf("the cluster is not quiet: %+v in %s", w.activity, duration)
	}
	return nil
}

func same(what string, got, want []string) error {
	want = those(want, func(word string) bool { return word != "nobody" })
	slices.Sort(got)
	slices.Sort(want)
	if !slices.Equal(got, want) {
		return fmt.Errorf("%s %v, want %v", what, got, want)
	}
	return nil
}
