package reconcile

import (
	"net/netip"
	"testing"

	"github.com/xdplb/xdplb/control/host"
	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/loader/table"
)

func TestTrialNeedsFreshTestimonyThatAgrees(t *testing.T) {
	// A capital is a step before which echoes were answered.
	for steps, want := range map[string]testimony{
		"HHHH": heard, "UUUU": unheard, "UUUHHHH": heard, "UuUuUuU": unheard,
		"UUU": noTestimony, "UUUHUUU": noTestimony, "Uuuuuuuu": noTestimony, "hhhhhhhh": noTestimony,
	} {
		var tr trial
		var answered uint64
		var got testimony
		for _, step := range steps {
			if step == 'H' || step == 'U' {
				answered++
			}
			got = tr.weigh(map[rune]testimony{'H': heard, 'h': heard, 'U': unheard, 'u': unheard}[step], answered)
		}
		if got != want {
			t.Errorf("%s ends in verdict %d, want %d", steps, got, want)
		}
	}
}

func TestOnlyMembersThatCouldHearThisNodeTestify(t *testing.T) {
	const link, self = 2, 1
	vip, elsewhere := netip.MustParseAddr("10.0.0.10"), netip.MustParseAddr("10.0.1.10")
	sites := host.Sites{
		vip:       {Interface: host.Interface{Carrier: true}, Link: table.Link{Index: link}},
		elsewhere: {Interface: host.Interface{Carrier: true}, Link: table.Link{Index: link + 1}},
	}
	report := func(member byte, parts ...plan.VIPReport) plan.Report {
		id := table.MemberID{Addr: netip.AddrFrom4([4]byte{10, 0, 0, member})}
		return plan.Report{ID: id, Instance: table.Instance(member), VIPs: parts}
	}
	own := report(self, plan.VIPReport{VIP: vip, Active: true}, plan.VIPReport{VIP: elsewhere, Active: true})
	deaf := report(2, plan.VIPReport{VIP: vip})
	earlierBoot := report(self, plan.VIPReport{VIP: vip})
	earlierBoot.Instance = 9

	for name, c := range map[string]struct {
		reports []plan.Report
		want    testimony
	}{
		"alone":                {[]plan.Report{own}, noTestimony},
		"its own earlier boot": {[]plan.Report{earlierBoot, own}, noTestimony},
		"passive":              {[]plan.Report{deaf, report(self, plan.VIPReport{VIP: vip})}, noTestimony},
		"none hears":           {[]plan.Report{deaf, own}, unheard},
		"one of two hears":     {[]plan.Report{deaf, report(3, plan.VIPReport{VIP: vip, Hears: []table.Instance{self}}), own}, heard},
		"heard on another NIC": {[]plan.Report{deaf, report(3, plan.VIPReport{VIP: elsewhere, Hears: []table.Instance{self}}), own}, unheard},
	} {
		if _, got := gatherTestimony(link, sites, c.reports, self); got != c.want {
			t.Errorf("%s: got testimony %d, want %d", name, got, c.want)
		}
	}
}
