package netfilter

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

const conntrackDelete = 2

// forgetStaleUDP deletes the entries that lead a UDP service's flows elsewhere than the rules now do. Conntrack applies
// a rule only to a flow's first datagram, and a client that keeps sending would keep its entry for ever.
func forgetStaleUDP(vips []VIP) error {
	targets := map[netip.AddrPort]netip.AddrPort{}
	for _, vip := range vips {
		for _, service := range vip.Services {
			if id := service.Port.On(vip.Address); id.IsUDP() && !service.Redirected {
				targets[id.AddrPort()] = cmp.Or(service.SteerTo, id.AddrPort())
			}
		}
	}
	if len(targets) == 0 {
		return nil
	}

	var stale [][]byte
	err := conntrackRequest(conntrackGet, unix.NLM_F_DUMP).ExecuteIter(unix.NETLINK_NETFILTER, 0, func(message []byte) bool {
		t, protocol := parseEntry(message)
		if target, listed := targets[t.Service]; listed && protocol == unix.IPPROTO_UDP && t.Backend != target {
			stale = append(stale, slices.Clone(message))
		}
		return true
	})
	if err != nil && !errors.Is(err, nl.ErrDumpInterrupted) {
		return fmt.Errorf("list conntrack's entries: %w", err)
	}
	for _, entry := range stale {
		request := nl.NewNetlinkRequest(unix.NFNL_SUBSYS_CTNETLINK<<8|conntrackDelete, unix.NLM_F_ACK)
		request.AddRawData(entry)
		if _, err := request.Execute(unix.NETLINK_NETFILTER, 0); err != nil && !errors.Is(err, unix.ENOENT) {
			return fmt.Errorf("delete an entry from conntrack: %w", err)
		}
	}
	return nil
}
