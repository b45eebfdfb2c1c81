package simulation

import (
	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/internal/agent"
)

const queryInterval = goneAfter / 40

// followQueries is the source of signs of life and of witnesses. The router is the only witness.
func (p *process) followQueries() {
	wanted := len(p.state.Plan.Queries)+len(p.state.Plan.WitnessesOn) > 0
	if wanted && !p.querying {
		p.querying = true
		p.after(p.world.delay(), p.query)
	}
}

func (p *process) query() {
	w, asked := p.world, p.state.Plan
	p.querying = len(asked.Queries)+len(asked.WitnessesOn) > 0
	if !p.querying {
		return
	}
	p.after(queryInterval, p.query)

	rest := plan.RestAfterSign(goneAfter)
	signs, witnessed, answered := p.facts.Signs, p.facts.Witnessed, false
	for _, query := range asked.Queries {
		to := w.machineOf(query.Address)
		due := w.clock().Sub(signs[query.Address].At) >= rest
		if due && to.kernel != nil && to.address == query.Address && w.asks(p.host, to.host) {
			isMember := query.MAC != plan.LifeQuery{}.MAC
			sign := plan.Sign{At: w.clock(), Vacated: isMember && to.gossiper() == nil, Own: to == p.machine}
			signs, answered = with(signs, query.Address, sign), true
		}
	}
	for _, link := range asked.WitnessesOn {
		if w.clock().Sub(witnessed[link]) >= rest && w.asks(p.host, w.router) {
			witnessed, answered = with(witnessed, link, w.clock()), true
		}
	}
	if answered {
		p.post(func(facts *agent.Facts) { facts.Signs, facts.Witnessed = signs, witnessed })
	}
}
