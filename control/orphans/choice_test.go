package orphans

import (
	"slices"
	"testing"

	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/loader/table"
)

func TestChooseAllStores(t *testing.T) {
	// Each letter is a member: s is this node, h the holder, p has a high priority, d is drained,
	// o is of the last release, a is any other and - has no agent.
	for members, want := range map[string][]table.MemberID{
		"sh":       {member(1)},
		"hasaa":    {member(3), member(4), member(0), member(1)},
		"aasaaph":  {member(3), member(4), member(6), member(5)},
		"d-oaasoh": {member(6), member(7), member(3), member(4)},
	} {
		var view plan.VIPView
		for i, kind := range members {
			shown := plan.MemberView{ID: member(i), Self: kind == 's', Agent: kind != '-', Drained: kind == 'd'}
			if kind == 'p' {
				shown.Priority++
			}
			if kind == 'h' {
				view.Holder = shown.ID
			}
			view.Members = append(view.Members, shown)
		}
		isNew := func(id table.MemberID) bool { return members[id.As4()[3]] != 'o' }
		if got := ChooseAllStores(view, isNew); !slices.Equal(got, want) {
			t.Errorf("among %q: got %v, want %v", members, got, want)
		}
	}
}
