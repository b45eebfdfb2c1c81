package netfilter

import (
	"os"
	"slices"
	"strings"

	"github.com/google/nftables"

	"github.com/xdplb/xdplb/internal/kernel"
)

// steeringSurvivesNAT has the kernels whose NAT leaves alone the listener that the dataplane chose for a
// SYN. One that runs xdplb and calls itself older is a vendor's, with the network stack of a much later one.
var steeringSurvivesNAT = kernel.Range{From: kernel.Version{5, 15}, Before: kernel.Version{6, 7}}

// usesNAT reports whether the host has a NAT chain for the family, which may be the one that an earlier agent left.
func (f *family) usesNAT(conn *connection) (bool, error) {
	legacyTables, _ := os.ReadFile(f.legacyTables) // It is missing without legacy iptables.
	if slices.Contains(strings.Fields(string(legacyTables)), "nat") {
		return true, nil
	}
	chains, err := conn.ListChains()
	return slices.ContainsFunc(chains, func(c *nftables.Chain) bool {
		return c.Type == nftables.ChainTypeNAT && (c.Table.Family == f.table.Family || c.Table.Family == nftables.TableFamilyINet)
	}), err
}

// filtersBridges reports whether br_netfilter runs the family's rules on a bridge, before the dataplane.
func (f *family) filtersBridges() bool {
	value, _ := os.ReadFile(f.bridgeSwitch) // It is missing without the module.
	return strings.TrimSpace(string(value)) == "1"
}
