package netfilter

import (
	"net/netip"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/xdplb/xdplb/loader/table"
)

func TestAMissingTableIsAProblemOnlyWhereTheConfigNeedsIt(t *testing.T) {
	plain := VIP{Address: netip.MustParseAddr("10.0.0.10"), Services: []Service{{Port: table.PortID{Number: 443}}}}
	guarded, steered := plain, plain
	guarded.DropOtherPorts = true
	steered.Services = []Service{{Port: table.PortID{Number: 443}, SteerTo: netip.MustParseAddrPort("10.0.0.11:6443")}}

	for _, c := range []struct {
		vip     VIP
		withNAT *family
		want    string
	}{
		{plain, ipv4, ""},
		{guarded, ipv4, "`otherPorts: drop` is not in force"},
		{steered, ipv4, "pass through the agent"},
		{steered, ipv6, ""},
	} {
		keeper := Keeper{withNAT: []*family{c.withNAT}}
		err := keeper.consequence([]VIP{c.vip}, unix.EINVAL)
		if (err == nil) != (c.want == "") || err != nil && !strings.Contains(err.Error(), c.want) {
			t.Errorf("%+v: want %q, got %v", c.vip, c.want, err)
		}
	}
}
