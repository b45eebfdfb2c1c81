package simulation

import (
	"maps"
	"net/netip"
	"reflect"
	"slices"
	"time"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/internal/agent"
	"github.com/xdplb/xdplb/internal/masters"
	"github.com/xdplb/xdplb/loader/table"
)

const (
	linkIndex table.Ifindex = 2
	// netlinkTime is the most that a source or a reconciler waits for a kernel that is not blocked.
	netlinkTime    = 3 * time.Millisecond
	lookUpInterval = time.Second

	surveyQuestions  = 4
	questionInterval = 150 * time.Millisecond
)

// sources are internal/source.
type sources struct {
	surveys  [config.MaxVIPs]survey
	checkers map[plan.Check]*checker
	// answeredAt has when each backend last answered a check, or else when its checks began.
	answeredAt  map[netip.AddrPort]moment
	hopsWanted  []netip.Addr
	querying    bool
	masterLists map[table.ServiceID]*masters.List
}

func (p *process) startSources() {
	w := p.world
	p.checkers, p.answeredAt = map[plan.Check]*checker{}, map[netip.AddrPort]moment{}
	p.facts.Place = p.place()
	p.every(w.delay(), lookUpInterval, p.lookUpNames)
	if p.isClient() {
		p.facts.Learnt = p.memory.For(*p.settings()).Services
		p.every(w.delay(), masters.RoundInterval, p.askMasters)
	} else {
		p.every(w.upTo(5*probeInterval), checkInterval, p.checkOwn)
		p.every(questionInterval, questionInterval, p.survey)
		p.every(w.delay(), joinInterval, p.joinPeers)
	}
}

// reload refuses a change of role, which takes a restart.
func (p *process) reload() {
	p.viaNetlink(func() {
		if p.config.Role != p.settings().Role {
			return
		}
		p.post(func(facts *agent.Facts) {
			facts.Settings = &agent.Settings{Config: p.config}
			facts.Place = p.place()
		})
		p.after(p.world.delay(), p.lookUpNames)
	})
}

func (p *process) followHost() {
	p.viaNetlink(func() { p.post(func(facts *agent.Facts) { facts.Place = p.place() }) })
}

func (p *process) place() agent.Place {
	if p.isClient() {
		return agent.Place{}
	}
	place := agent.Place{ID: p.id(), Segments: map[netip.Addr]plan.Segment{}, IdleAnswerers: map[netip.Addr][]table.MAC{}}
	link := table.Link{Index: linkIndex, MAC: p.mac, IPv4: p.address}
	for _, entry := range p.settings().VIPs {
		place.Segments[entry.Address] = plan.Segment{Link: link, Address: p.address, Carrier: !p.unplugged, MTU: linkMTU, Remote: !p.onSubnet()}
		if p.proxiesARP {
			place.IdleAnswerers[entry.Address] = []table.MAC{p.mac}
		}
	}
	return place
}

type survey struct {
	questions int
	answerers []table.MAC
}

// survey asks who answers for the VIPs on which the node is passive.
func (p *process) survey() {
	w := p.world
	for v := range w.vips {
		s, address := &p.surveys[v], v.address()
		if !slices.Contains(p.state.Plan.Passive, address) || !p.facts.Segments[address].Carrier {
			*s = survey{}
			if _, posted := p.facts.Answerers[address]; posted {
				p.post(func(facts *agent.Facts) { facts.Answerers = without(facts.Answerers, address) })
			}
			continue
		}
		for _, h := range w.answerers(v) {
			if p.sharesSwitch(h) && w.asks(p.host, h) && !slices.Contains(s.answerers, h.mac) {
				s.answerers = append(s.answerers, h.mac)
			}
		}
		s.questions++
		if s.questions == surveyQuestions {
			p.post(func(facts *agent.Facts) { facts.Answerers = with(facts.Answerers, address, s.answerers) })
			*s = survey{}
		}
	}
}

func (p *process) lookUpNames() {
	if listings := p.listings(); !reflect.DeepEqual(listings, p.facts.Listings) {
		p.post(func(facts *agent.Facts) { facts.Listings = listings })
	}
}

// resolve looks names up. One that no machine has yet comes to nothing.
func (p *process) resolve(peers []config.Peer) []*machine {
	return those(p.world.machines, func(m *machine) bool { return slices.Contains(peers, config.Peer{Name: m.name}) })
}

func (p *process) listings() map[table.ServiceID]plan.Listing {
	listings := map[table.ServiceID]plan.Listing{}
	for _, entry := range p.settings().VIPs {
		for _, service := range entry.Services {
			names := service.Backends
			if len(names) == 0 && p.isClient() {
				names = p.settings().Peers
			}
			listing := plan.Listing{Complete: true}
			for _, m := range p.resolve(names) {
				if m == p.machine && !p.isClient() {
					listing.IncludesSelf = true
				} else {
					listing.Addresses = append(listing.Addresses, m.address)
				}
			}
			id := service.PortID().On(entry.Address)
			listings[id] = p.facts.Learnt[id].Apply(listing)
		}
	}
	return listings
}

// followDestinations finds the MAC that leads to each listed machine, and to each member on another subnet.
func (p *process) followDestinations(destinations []plan.Destination) {
	for _, destination := range destinations {
		to := p.world.machineOf(destination.Address)
		isNeighbour := to.subnet() == p.subnet()
		if destination.Member && isNeighbour || slices.Contains(p.hopsWanted, destination.Address) {
			continue
		}
		hop := p.world.router.mac
		if isNeighbour {
			hop = to.mac
		}
		p.hopsWanted = append(p.hopsWanted, destination.Address)
		p.viaNetlink(func() {
			p.post(func(facts *agent.Facts) { facts.Hops = with(facts.Hops, destination.Address, hop) })
		})
	}
}

// with and without return a changed copy, since a fact is never modified.
func with[Key comparable, Value any](old map[Key]Value, key Key, value Value) map[Key]Value {
	changed := map[Key]Value{}
	maps.Copy(changed, old)
	changed[key] = value
	return changed
}

func without[Key comparable, Value any](old map[Key]Value, key Key) map[Key]Value {
	changed := maps.Clone(old)
	delete(changed, key)
	return changed
}
