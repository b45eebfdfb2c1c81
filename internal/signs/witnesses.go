package signs

import (
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/loader/table"
)

// Of the neighbours that are asked at once, at most half are kept for having answered, and the rest take turns.
const maxNeighbours = 6

// A witness is a machine whose answer shows that the network works.
type witness struct {
	subject
	// isRouter says that a queried machine lies behind it.
	isRouter bool
	// isOutside says that it is known to be neither an insider under another address, nor a guest of this host.
	isOutside bool
}

// A panel is the witnesses for one of the plan's interfaces. They are the first of these that there are:
//
//  1. The routers that lead to the queried machines. All must answer, since nobody else can speak for them.
//  2. A default gateway that has ever answered.
//  3. Any default gateway, and a few neighbours.
type panel struct {
	// link is zero for the interface by which the queried machines are routed.
	link      table.Ifindex
	witnesses map[neighbour]*witness
	// proven has the gateways that have ever answered.
	proven map[neighbour]bool
	// uplinks are the ports of this host's bridges on which insiders have been seen.
	uplinks map[table.Ifindex]bool
	turn    int
}

func newPanel(link table.Ifindex) *panel {
	return &panel{link: link, proven: map[neighbour]bool{}, uplinks: map[table.Ifindex]bool{}}
}

// witnessed returns when the network was last seen to work, or zero.
func (p *panel) witnessed() time.Time {
	var routers, others []time.Time
	for _, w := range p.witnesses {
		switch {
		case w.isRouter:
			routers = append(routers, w.sign.At)
		case w.isOutside:
			others = append(others, w.sign.At)
		}
	}
	if len(routers) > 0 {
		return slices.MinFunc(routers, time.Time.Compare)
	}
	return slices.MaxFunc(append(others, time.Time{}), time.Time.Compare)
}

// choose appoints the witnesses afresh. Those that stay keep their record.
func (p *panel) choose(now time.Time, around surroundings, request Request, hints Hints, pace pace) {
	for id, w := range p.witnesses {
		if w.isGateway && w.isOutside && !w.sign.At.IsZero() {
			p.proven[id] = true
		}
	}
	c := choice{panel: p, now: now, around: around, previous: p.witnesses}
	p.witnesses = map[neighbour]*witness{}

	link, routers := p.routes(around, request)
	for _, router := range routers {
		w := c.appoint(router)
		w.isGateway, w.isRouter = true, true
	}
	if len(routers) > 0 || link == 0 {
		return
	}

	c.screen = newScreen(link, around, request.Insiders, p.uplinks)
	if !c.appointGateways(link) {
		c.appointNeighbours(link, hints, pace)
	}
}

// routes returns the interface to look on, and the routers that queried machines lie behind.
func (p *panel) routes(around surroundings, request Request) (link table.Ifindex, routers []neighbour) {
	link = p.link
	for _, query := range request.Queries {
		if query.Link != p.link {
			continue
		}
		to := around.wayTo(query.Address, query.Link)
		if link == 0 {
			link = to.link.Index
		}
		if _, isInsider := request.Insiders[to.gateway]; to.gateway.IsValid() && !isInsider {
			routers = append(routers, neighbour{to.link.Index, to.gateway})
		}
	}
	return link, routers
}

// A choice is one appointing of a panel's witnesses.
type choice struct {
	*panel
	now      time.Time
	around   surroundings
	screen   screen
	previous map[neighbour]*witness
}

func (c choice) appoint(id neighbour) *witness {
	w := c.previous[id]
	if w == nil {
		w = &witness{subject: subject{LifeQuery: plan.LifeQuery{Address: id.address, Link: id.link}, since: c.now}}
	}
	w.follow(c.around.wayTo(id.address, id.link))
	w.isGateway, w.isRouter = false, false
	c.witnesses[id] = w
	return w
}

// appointGateways reports whether one of them has ever answered.
func (c choice) appointGateways(link table.Ifindex) (proven bool) {
	for _, address := range c.around.defaultGateways(link) {
		if c.screen.isInsider(address) {
			continue
		}
		id := neighbour{link, address}
		w := c.appoint(id)
		w.isGateway, w.isOutside = true, c.screen.admitsGateway(w.mac())
		proven = proven || c.proven[id]
	}
	return proven
}

func (c choice) appointNeighbours(link table.Ifindex, hints Hints, pace pace) {
	seats, heardLately := maxNeighbours, false
	seat := func(address netip.Addr) {
		w := c.appoint(neighbour{link, address})
		w.isOutside = c.screen.admitsNeighbour(w.mac())
		heardLately = heardLately || w.isOutside && c.now.Sub(w.sign.At) < 2*pace.rest
		seats--
	}
	isFree := func(address netip.Addr) bool {
		return c.witnesses[neighbour{link, address}] == nil && !c.screen.isInsider(address)
	}

	latestFirst := func(a, b *witness) int { return b.sign.At.Compare(a.sign.At) }
	for _, w := range slices.SortedFunc(maps.Values(c.previous), latestFirst) {
		hasAnswered := w.Link == link && !w.sign.At.IsZero() && c.screen.admitsNeighbour(w.mac())
		if hasAnswered && isFree(w.Address) && seats > maxNeighbours/2 {
			seat(w.Address)
		}
	}
	if heardLately {
		return
	}

	// One that has just been seated has not had its chance yet.
	for _, w := range c.previous {
		if w.Link == link && c.now.Sub(w.since) < pace.locate && isFree(w.Address) && seats > 0 {
			seat(w.Address)
		}
	}
	candidates := c.candidates(link, hints)
	for range candidates {
		if seats == 0 {
			return
		}
		c.turn = (c.turn + 1) % len(candidates)
		if isFree(candidates[c.turn]) {
			seat(candidates[c.turn])
		}
	}
}

// candidates are the neighbours that the kernel knows, and clients. A standby has spoken to none of those.
func (c choice) candidates(link table.Ifindex, hints Hints) []netip.Addr {
	candidates := c.around.neighboursOn(link)
	if hints.Clients != nil {
		candidates = append(candidates, hints.Clients(link)...)
	}
	return slices.DeleteFunc(candidates, func(address netip.Addr) bool {
		mac, known := c.around.macs[neighbour{link, address}]
		return known && !c.screen.admitsNeighbour(mac)
	})
}
