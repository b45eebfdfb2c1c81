package masters

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"github.com/xdplb/xdplb/control/admin"
	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/loader/table"
)

// Status says what the list has learnt, from whom, and what keeps it from learning.
func (l *List) Status(service table.ServiceID) admin.Masters {
	status := admin.Masters{
		Service: service, Known: append([]netip.Addr{}, l.record.Masters...), From: []netip.Addr{},
		Former: slices.DeleteFunc(slices.Clone(l.peers), func(peer netip.Addr) bool { return !l.record.isFormer(peer) }),
	}
	for _, address := range l.addresses() {
		if l.believes(l.contacts[address]) {
			status.From = sortedSet(append(status.From, cmp.Or(l.record.Aliases[address], address)))
		} else if l.isStranger(address) && !l.record.isFormer(address) {
			status.Strangers = append(status.Strangers, address)
		}
	}

	switch {
	case len(status.Strangers) > 0:
		status.Problem = fmt.Sprintf("%s answers under another key than the masters had", status.Strangers[0])
		status.Remedy = "if it has left the cluster, run `xdplb forget` on a master and take it out of `peers`; " +
			"if the cluster has a new key, " + startAnew
	case len(status.From) == 0 && (len(status.Known) == 0 || l.isStranded()):
		status.Problem, status.Remedy = l.whyUnanswered()
	}
	return status
}

const startAnew = "remove " + Path + " and run `xdplb restart`"

func (l *List) addresses() []netip.Addr {
	return slices.SortedFunc(maps.Keys(l.contacts), netip.Addr.Compare)
}

func (l *List) whyUnanswered() (problem, remedy string) {
	var listing []netip.Addr
	problem = fmt.Sprintf("no master answers on UDP port %d", config.GossipPort)
	remedy = "let that pass from this node to the masters, whose agents must be of this version or later"
	if len(l.record.Masters) > 0 {
		remedy += "; if all have been replaced, put the new ones in `peers`"
	}
	for _, address := range l.addresses() {
		switch c := l.contacts[address]; {
		case c.err != nil:
			problem, remedy = fmt.Sprintf("%s replies, but %v", address, c.err), "find the port's owner with `ss -ulpn` there"
		case c.answer == nil, l.isStranger(address):
		case len(c.answer.Masters) == 0:
			problem, remedy = fmt.Sprintf("%s does not know the service", address), "compare `xdplb config print` on both"
		default:
			listing = append(listing, address)
		}
	}
	if _, votes := l.commonestKey(listing); len(listing) > 1 && votes == 0 {
		return fmt.Sprintf("the peers %v answer under different keys", listing), "leave only one cluster's masters in `peers`"
	}
	return problem, remedy
}
