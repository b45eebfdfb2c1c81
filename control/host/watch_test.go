package host

import (
	"net/netip"
	"syscall"
	"testing"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

func TestOnlyLocalAndOnLinkRoutesCauseAScan(t *testing.T) {
	for _, tc := range []struct {
		to           string
		table        uint8
		routed, want bool
	}{
		{to: "10.0.0.10/32", table: unix.RT_TABLE_LOCAL, want: true},
		{to: "10.0.0.0/24", table: unix.RT_TABLE_MAIN, want: true},
		{to: "fd00::/64", table: unix.RT_TABLE_MAIN, want: true},
		{to: "10.244.0.5/32", table: unix.RT_TABLE_MAIN},
		{to: "10.244.1.0/24", table: unix.RT_TABLE_MAIN, routed: true},
		{to: "10.0.0.0/24", table: 100},
	} {
		to, route := netip.MustParsePrefix(tc.to), nl.NewRtMsg()
		route.Table, route.Dst_len = tc.table, uint8(to.Bits())
		data := append(route.Serialize(), nl.NewRtAttr(unix.RTA_DST, to.Addr().AsSlice()).Serialize()...)
		if tc.routed {
			data = append(data, nl.NewRtAttr(unix.RTA_GATEWAY, []byte{10, 0, 0, 1}).Serialize()...)
		}
		if got := matters(syscall.NetlinkMessage{Header: syscall.NlMsghdr{Type: unix.RTM_NEWROUTE}, Data: data}); got != tc.want {
			t.Errorf("%+v: got %t", tc, got)
		}
	}
}
