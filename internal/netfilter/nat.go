package netfilter

import (
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/google/nftables"
	"golang.org/x/sys/unix"
)

// natUndoesSteering reports whether this kernel's NAT, once any chain uses it, takes away the listener
// that the dataplane chose for a SYN.
func natUndoesSteering() bool {
	var system unix.Utsname
	_ = unix.Uname(&system) // It fails only for a bad pointer.
	return releaseUndoesSteering(unix.ByteSliceToString(system.Release[:]))
}

// releaseUndoesSteering is true from Linux 6.7 on. A kernel that runs xdplb and calls itself older than
// 5.15 is a vendor's, with the network stack of a much later one.
func releaseUndoesSteering(release string) bool {
	version := make([]int, 2)
	_, _ = fmt.Sscanf(release, "%d.%d", &version[0], &version[1])
	return slices.Compare(version, []int{5, 15}) < 0 || slices.Compare(version, []int{6, 7}) >= 0
}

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
