package loader

import (
	"errors"
	"net/netip"

	"github.com/xdplb/xdplb/loader/table"
)

// A layout says where in a table's arrays its contents lie.
type layout struct {
	links    placement[table.Ifindex]
	nodes    placement[table.MemberID]
	vips     placement[netip.Addr]
	services placement[table.ServiceID]
}

func layoutOf(raw *bpfTable) layout {
	var l layout
	for i := range raw.Links {
		l.links = append(l.links, table.Ifindex(raw.Links[i].Ifindex))
	}
	for i := range raw.Nodes {
		l.nodes = append(l.nodes, table.MemberID{Addr: raw.Nodes[i].Id.decode()})
	}
	for i := range raw.Vips {
		l.vips = append(l.vips, raw.Vips[i].Address.decode())
	}
	l.services = make(placement[table.ServiceID], len(raw.Services))
	for i := range raw.Services {
		if key := serviceKey(raw.Services[i].Key); key != 0 && key.vip() < len(l.vips) {
			l.services[i] = key.port().On(l.vips[key.vip()])
		}
	}
	return l
}

// next lays a table out so that whatever it shares with the present one stays in place.
func (l layout) next(t table.Table) (layout, error) {
	var wanted layout
	for _, link := range t.Links {
		wanted.links = append(wanted.links, link.Index)
	}
	for _, member := range t.Members {
		wanted.nodes = append(wanted.nodes, member.ID)
	}
	for _, vip := range t.VIPs {
		wanted.vips = append(wanted.vips, vip.Address)
		for _, service := range vip.Services {
			wanted.services = append(wanted.services, service.PortID().On(vip.Address))
		}
	}

	var errs [4]error
	l.links, errs[0] = l.links.next("interfaces", wanted.links, 0)
	l.nodes, errs[1] = l.nodes.next("members", wanted.nodes, 1)
	l.vips, errs[2] = l.vips.next("VIPs", wanted.vips, 0)
	l.services, errs[3] = l.services.next("services", wanted.services, 0)
	return l, errors.Join(errs[:]...)
}
