package simulation

import (
	"maps"
	"net/netip"
	"reflect"
	"slices"

	"github.com/xdplb/xdplb/internal/agent"
	"github.com/xdplb/xdplb/internal/masters"
	"github.com/xdplb/xdplb/loader/table"
)

// askMasters is one round of masters.Asker, around the real lists.
func (p *process) askMasters() {
	var peers []netip.Addr
	for _, m := range p.resolve(p.settings().Peers) {
		peers = append(peers, m.address)
	}
	lists := map[table.ServiceID]*masters.List{}
	records := p.memory.For(*p.settings()).Services
	for _, service := range slices.SortedFunc(maps.Keys(records), table.ServiceID.Compare) {
		list := p.masterLists[service]
		if list == nil {
			list = masters.NewList(records[service])
		}
		lists[service] = list
		round, asked := list.NextRound(peers)
		p.askEach(asked, service, list, round)
	}
	p.masterLists = lists
	p.postLearnt()
}

func (p *process) askEach(addresses []netip.Addr, service table.ServiceID, list *masters.List, round masters.Round) {
	for _, address := range addresses {
		p.askMaster(address, service, func(answer masters.Answer) {
			p.askEach(list.Hear(address, round, answer, nil), service, list, round)
		})
	}
}

func (p *process) askMaster(address netip.Addr, service table.ServiceID, hear func(masters.Answer)) {
	w, to := p.world, p.world.machineOf(address)
	w.send(p.host, to.host, func() {
		member := to.agent
		if member == nil || member.isClient() || member.stalled() || to.muted || to.address != address {
			return
		}
		answer := masters.Answer{Masters: member.state.Masters[service]}
		w.send(to.host, p.host, func() {
			p.do(func() {
				hear(answer)
				p.postLearnt()
			})
		})
	})
}

func (p *process) postLearnt() {
	memory := p.memory.For(*p.settings())
	for service, list := range p.masterLists {
		memory.Services[service] = list.Record()
	}
	p.memory = memory
	if !reflect.DeepEqual(memory.Services, p.facts.Learnt) {
		p.post(func(facts *agent.Facts) {
			facts.Learnt = memory.Services
			facts.Listings = p.listings()
		})
	}
}
