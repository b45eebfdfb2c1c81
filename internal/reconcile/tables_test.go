package reconcile

import (
	"slices"
	"testing"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/loader/table"
)

func TestTheTableListsEveryAttachedInterfaceAndNoVIPWithoutOne(t *testing.T) {
	var full []table.Link
	for index := range table.Ifindex(config.MaxVIPs) {
		full = append(full, table.Link{Index: 100 + index})
	}
	stale, fresh, other := table.Link{Index: 2}, table.Link{Index: 2, MAC: table.MAC{2}}, table.Link{Index: 3}
	planned := table.Table{Links: []table.Link{fresh}, VIPs: []table.VIP{{Link: fresh.Index}}}

	for name, c := range map[string]struct {
		attached, links []table.Link
		vips            int
	}{
		"one that has changed":       {[]table.Link{stale}, []table.Link{fresh}, 1},
		"one that is yet to go":      {[]table.Link{other}, []table.Link{other, fresh}, 1},
		"no room before others have": {full, full, 0},
	} {
		if got := withLinks(planned, c.attached); !slices.Equal(got.Links, c.links) || len(got.VIPs) != c.vips {
			t.Errorf("%s: the table is %+v", name, got)
		}
	}
}
