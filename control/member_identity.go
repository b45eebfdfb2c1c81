package control

import (
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/xdplb/xdplb/control/admin"
	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/control/host"
	"github.com/xdplb/xdplb/loader/table"
)

// A node that is about to join asks so often, and so far apart, whether a member has its address or MAC.
const duplicateQuestions, duplicateQuestionInterval = 3, 40 * time.Millisecond

// refuseDuplicate keeps a new node from joining as another's duplicate. One that serves already goes on,
// and warns, because to leave would break its connections.
func (m *member) refuseDuplicate() error {
	if m.adopted {
		return nil
	}
	for range duplicateQuestions {
		m.discovery.duplicates.Ask(m.sites.KnownAs(m.settings.config.VIPs), m.settings.keys)
		time.Sleep(duplicateQuestionInterval)
	}
	return m.discovery.duplicates.Err()
}

// followAddress renames this member once the host has lost the address that is its ID. The successor comes
// from a VIP at which that address was in use, if there is one: the members may not reach any other.
func (m *member) followAddress(before host.Sites) error {
	if m.network.Has(m.id.Addr) {
		return nil
	}
	vips := m.settings.config.VIPs
	usedID := func(vip config.VIP) bool { return before[vip.Address].Address == m.id.Addr }
	anyUsedID := slices.ContainsFunc(vips, usedID)
	for _, vip := range vips {
		address := m.sites[vip.Address].Address
		if (usedID(vip) || !anyUsedID) && m.network.Has(address) && address.Is4() == m.id.Is4() {
			return m.rename(table.MemberID{Addr: address})
		}
	}
	return nil
}

// checkAddresses returns an error while an address at which the members know this node has no successor.
func (m *member) checkAddresses() error {
	known := []netip.Addr{m.id.Addr}
	for _, vip := range m.settings.config.VIPs {
		if site, located := m.sites[vip.Address]; located {
			known = append(known, site.Address)
		}
	}
	for _, address := range known {
		if !m.network.Has(address) {
			return fmt.Errorf("this node's address %s is gone, and the members know it by that: give it an address again", address)
		}
	}
	return nil
}

func (m *member) rename(id table.MemberID) error {
	if err := m.cluster.Rename(id); err != nil {
		return fmt.Errorf("gossip from the new address %s: %w", id, err)
	}
	m.journal.record(admin.Event{Member: id, Change: "this node is renamed", Cause: "its address " + m.id.String() + " is gone"})
	m.id = id
	m.planner.Rename(id)
	for _, peer := range m.last.Audience {
		m.cluster.Sync(peer.Addr)
	}
	return nil
}
