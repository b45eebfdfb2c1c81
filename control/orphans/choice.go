package orphans

import (
	"cmp"
	"slices"

	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/loader/table"
)

const (
	// followersPerVIP is how many lists a member of release 309003c has room for.
	followersPerVIP = 2
	// storesPerVIP is all of the others in a cluster of five. It also bounds how many challenge a dead member's clients.
	storesPerVIP = 4
)

// ChooseStores picks the two members that follow this one in the order of addresses, which spreads the lists evenly.
func ChooseStores(vip plan.VIPView) []table.MemberID {
	self := slices.IndexFunc(vip.Members, func(m plan.MemberView) bool { return m.Self })
	var stores []table.MemberID
	for _, member := range slices.Concat(vip.Members[self+1:], vip.Members[:max(self, 0)]) {
		if member.Agent && len(stores) < followersPerVIP {
			stores = append(stores, member.ID)
		}
	}
	return stores
}

// ChooseAllStores adds the likely holders to ChooseStores, since it is the holder that resets a dead member's connections.
func ChooseAllStores(vip plan.VIPView, eligible func(table.MemberID) bool) []table.MemberID {
	stores := ChooseStores(vip)
	for _, member := range LikelyHolders(vip, eligible) {
		if len(stores) < storesPerVIP && !slices.Contains(stores, member) {
			stores = append(stores, member)
		}
	}
	return stores
}

// LikelyHolders picks, of the other eligible members that have an agent, the holder and the first few that would succeed it.
func LikelyHolders(vip plan.VIPView, eligible func(table.MemberID) bool) []table.MemberID {
	standing := func(m plan.MemberView) int {
		switch {
		case m.ID == vip.Holder:
			return 0
		case !m.Drained:
			return 1
		default:
			return 2
		}
	}
	byClaim := func(a, b plan.MemberView) int {
		return cmp.Or(cmp.Compare(standing(a), standing(b)), cmp.Compare(b.Priority, a.Priority), a.ID.Compare(b.ID))
	}
	var holders []table.MemberID
	for _, member := range slices.SortedFunc(slices.Values(vip.Members), byClaim) {
		canStore := member.Agent && !member.Self && eligible(member.ID)
		if canStore && len(holders) < storesPerVIP {
			holders = append(holders, member.ID)
		}
	}
	return holders
}
