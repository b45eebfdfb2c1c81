package plan

import "github.com/xdplb/xdplb/loader/table"

// roundaboutRounds is for how many rounds of each test the echo is repeated, and so how long its way may be.
const roundaboutRounds rounds = 5

// A roundabout tests whether the routers have taken up the announcements of a VIP, which a filter may drop
// without a word. It sends an echo to the VIP by way of this node's gateway, and any member may answer.
type roundabout struct {
	answered bool // in this test
	// overdue says that the last test has had a round, and no answer.
	overdue bool
	// proven says that it has ever been answered, so that no filter explains a silence.
	proven bool
	// silent counts the rounds without an answer while some member announced.
	silent rounds
}

// step takes one round, and returns the echo to send in it, if any.
func (r *roundabout) step(at *moment, from origin, announced bool) []Endpoint {
	gateway, found := at.Hops[table.FarawayLike(from.config.Address)]
	if !found || !announced || !from.sharesFamily() || !from.segment.Carrier {
		*r = roundabout{proven: r.proven}
		return nil
	}
	echo := Endpoint{Link: from.segment.Link.Index, Address: from.config.Address, MAC: gateway, Roundabout: true}
	r.silent++
	if _, answered := at.Echoes[echo]; answered {
		*r = roundabout{answered: true, proven: true}
	}

	into := at.round % pathRounds
	r.overdue = !r.answered
	r.answered = r.answered && into > 0
	if r.answered || into >= roundaboutRounds {
		return nil
	}
	return []Endpoint{echo}
}

// fails allows for a router that is slow to install a route.
func (r *roundabout) fails(t timers) bool { return r.silent >= max(t.rounds(stableFor), 2*pathRounds) }
