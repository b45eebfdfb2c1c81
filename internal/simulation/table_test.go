package simulation

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/loader/table"
)

// maxNodes is the room for members in the dataplane's table.
const maxNodes = 127

// checkTable returns why the loader could not take a table.
func checkTable(t table.Table) error {
	members, err := distinct(t.Members, func(m table.Member) table.MemberID { return m.ID })
	if err != nil {
		return err
	}
	if t.Self.IsValid() && !members[t.Self] || len(members) > maxNodes {
		return fmt.Errorf("its %d members are too many, or lack the node itself", len(members))
	}
	services := 0
	for _, entry := range t.VIPs {
		linked := slices.ContainsFunc(t.Links, func(link table.Link) bool { return link.Index == entry.Link })
		if linked != t.Self.IsValid() {
			return fmt.Errorf("VIP %s has no link on a member, or one on a client", entry.Address)
		}
		if err := checkEntry(entry, members); err != nil {
			return err
		}
		services += len(entry.Services)
	}
	if services > config.MaxServices {
		return fmt.Errorf("it has %d services", services)
	}
	return nil
}

func checkEntry(entry table.VIP, members map[table.MemberID]bool) error {
	stations, stationsErr := distinct(entry.Stations, func(s table.Station) table.MemberID { return s.Member })
	_, portsErr := distinct(entry.Services, func(s table.Service) table.PortID { return s.PortID() })
	errs := []error{stationsErr, portsErr}
	for _, station := range entry.Stations {
		if !members[station.Member] {
			errs = append(errs, fmt.Errorf("station %s is not a member", station.Member))
		}
	}
	for _, service := range entry.Services {
		_, err := distinct(service.Backends, func(b table.Backend) table.MemberID { return b.Member })
		errs = append(errs, err)
		for _, backend := range service.Backends {
			if !stations[backend.Member] || backend.Roles&(table.MayOwn|table.NAT) == 0 {
				errs = append(errs, fmt.Errorf("backend %s has no station, or no reason to be in the rows", backend.Member))
			}
			if backend.Roles&table.NAT != 0 && (!service.Translating || backend.NATPort == 0) {
				errs = append(errs, fmt.Errorf("backend %s is under NAT without a port, or without a flow table", backend.Member))
			}
		}
	}
	return errors.Join(errs...)
}

func distinct[T any, Key comparable](items []T, keyOf func(T) Key) (map[Key]bool, error) {
	keys := make(map[Key]bool, len(items))
	for _, item := range items {
		if keys[keyOf(item)] {
			return nil, fmt.Errorf("%v appears twice", keyOf(item))
		}
		keys[keyOf(item)] = true
	}
	return keys, nil
}

// describeRoles names those that a backend's state does not tell.
func describeRoles(roles table.Roles) (text string) {
	for i, name := range []string{"/nat", "/sought", "/taker"} {
		if roles&(table.NAT<<i) != 0 {
			text += name
		}
	}
	return text
}

func (w *world) describeTable(t table.Table) string {
	if len(t.VIPs) == 0 {
		return " passive"
	}
	var text strings.Builder
	for _, entry := range t.VIPs {
		fmt.Fprintf(&text, " %s", vipAt(entry.Address))
		if entry.Holder {
			text.WriteString(" HOLDER")
		}
		if entry.ReplyVia.MTU != 0 {
			fmt.Fprintf(&text, " via %s", w.nameOf(entry.ReplyVia.Address))
		}
		for _, service := range entry.Services {
			fmt.Fprintf(&text, " :%s", service.PortID())
			for _, backend := range service.Backends {
				fmt.Fprintf(&text, " %s=%s", w.nameOf(backend.Member.Addr), backend.Roles.State())
				text.WriteString(describeRoles(backend.Roles))
				if station, _ := entry.Station(backend.Member); station.TunnelMTU != 0 {
					text.WriteString("/tunnel")
				}
			}
			if !service.Accepting && len(service.Peers) > 0 {
				fmt.Fprintf(&text, " dials %v", w.namesOf(service.Peers))
			}
			if service.Patient {
				text.WriteString(" patient")
			}
		}
	}
	return text.String()
}
