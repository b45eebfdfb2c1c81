package host

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"sync"

	"github.com/mdlayher/ndp"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/xdplb/xdplb/loader/rtnetlink"
	"github.com/xdplb/xdplb/loader/table"
)

const (
	// RouteProtocol marks xdplb's routes. No routing daemon is registered for it.
	RouteProtocol netlink.RouteProtocol = 120
	// routeMetric keeps them apart from the kernel's, should other software make a VIP an address.
	routeMetric = 1024

	loopback = 1
)

// A Keeper makes the host accept traffic for the VIPs, and keeps it so. It is safe for concurrent use.
//
// A VIP is a local route, not an address, so that nothing mistakes it for the node's own.
type Keeper struct {
	mutex  sync.Mutex
	ledger Ledger
	vips   map[netip.Addr]table.Ifindex // nil until the first Serve
}

// NewKeeper returns a keeper that has changed nothing yet.
func NewKeeper(ledger Ledger) *Keeper { return &Keeper{ledger: ledger} }

// Serve arranges the host for exactly these VIPs on these interfaces, and undoes what any agent did
// for others. With none, it restores the host.
func (k *Keeper) Serve(vips map[netip.Addr]table.Ifindex) error {
	k.mutex.Lock()
	defer k.mutex.Unlock()

	network, err := ReadNetwork()
	if err != nil {
		return err
	}
	k.vips = map[netip.Addr]table.Ifindex{}
	maps.Copy(k.vips, vips)

	// A route must never be there without the sysctls that keep the kernel from answering for it.
	if err := k.removeOtherRoutes(network); err != nil {
		return err
	}
	_, err = k.arrange(network)
	return errors.Join(err, k.restoreOtherSysctls(network), k.leaveOtherGroups(network))
}

// Repair puts back what other software has removed or changed, and lists it. Its error also
// tells of harm that it can't undo.
func (k *Keeper) Repair(network Network) (repaired []string, err error) {
	k.mutex.Lock()
	defer k.mutex.Unlock()
	repaired, err = k.arrange(network)
	for vip := range k.vips {
		err = errors.Join(err, network.checkRejection(vip))
	}
	return repaired, err
}

func (k *Keeper) arrange(network Network) (changed []string, err error) {
	if changed, err = k.setSysctls(network); err != nil {
		return changed, err
	}
	var errs []error
	for vip, index := range k.vips {
		switch err := netlink.RouteAdd(localRoute(vip)); {
		case err == nil:
			changed = append(changed, "the local route to "+vip.String())
		case !errors.Is(err, unix.EEXIST):
			errs = append(errs, fmt.Errorf("add a local route to %s: %w", vip, err))
		}
		errs = append(errs, network.mirror(vip))

		// A NIC's filter hides solicitations from the dataplane unless the host is in their group.
		if device := network.byIndex(index); vip.Is6() && device != nil && !slices.Contains(device.joined, groupOf(vip)) {
			switch err := netlink.AddrAdd(linkOf(index), groupAddress(groupOf(vip))); {
			case err == nil:
				changed = append(changed, "the multicast group of "+vip.String())
			case !errors.Is(err, unix.EEXIST) && !errors.Is(err, unix.ENODEV):
				errs = append(errs, fmt.Errorf("join the multicast group of %s; is IPv6 disabled on %q? %w", vip, device.Name, err))
			}
		}
	}
	return changed, errors.Join(errs...)
}

func localRoute(vip netip.Addr) *netlink.Route {
	return &netlink.Route{
		Dst:       hostNetwork(vip),
		LinkIndex: loopback,
		Table:     unix.RT_TABLE_LOCAL,
		Type:      unix.RTN_LOCAL,
		Scope:     netlink.SCOPE_HOST,
		Protocol:  RouteProtocol,
		Priority:  routeMetric,
	}
}

// RoutedVIPs returns those that any agent has given a local route.
func RoutedVIPs() (vips []netip.Addr, err error) {
	routes, err := rtnetlink.Routes(unix.RT_TABLE_LOCAL, RouteProtocol)
	for _, route := range routes {
		if route.Type == unix.RTN_LOCAL {
			vips = append(vips, prefixOf(route.Dst).Addr())
		}
	}
	return vips, err
}

func (k *Keeper) removeOtherRoutes(network Network) error {
	routed, err := RoutedVIPs()
	if err != nil {
		return err
	}
	for _, vip := range routed {
		if _, wanted := k.vips[vip]; wanted {
			continue
		}
		if err := network.unmirror(vip); err != nil {
			return err
		}
		if err := netlink.RouteDel(localRoute(vip)); err != nil && !errors.Is(err, unix.ESRCH) {
			return fmt.Errorf("remove the local route to %s: %w", vip, err)
		}
	}
	return nil
}

func (k *Keeper) leaveOtherGroups(network Network) error {
	type membership struct {
		group netip.Addr
		index table.Ifindex
	}
	wanted := map[membership]bool{}
	for vip, index := range k.vips {
		if vip.Is6() {
			wanted[membership{groupOf(vip), index}] = true
		}
	}

	var errs []error
	for _, device := range network {
		for _, group := range device.joined {
			if !wanted[membership{group, device.Index}] {
				errs = append(errs, netlink.AddrDel(linkOf(device.Index), groupAddress(group)))
			}
		}
	}
	return errors.Join(errs...)
}

func groupOf(vip netip.Addr) netip.Addr {
	group, _ := ndp.SolicitedNodeMulticast(vip) // It fails only for an IPv4 address.
	return group
}

// groupAddress is an "autojoin" address: a membership that needs no socket, and so outlives the agent.
func groupAddress(group netip.Addr) *netlink.Addr {
	return &netlink.Addr{IPNet: hostNetwork(group), Flags: unix.IFA_F_MCAUTOJOIN | unix.IFA_F_NODAD | unix.IFA_F_NOPREFIXROUTE}
}

func linkOf(index table.Ifindex) netlink.Link {
	return &netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: int(index)}}
}
