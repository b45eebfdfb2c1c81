package selftest

import (
	"fmt"
	"os"
	"strconv"
	"strings"
)

// readOverflows returns how many SYNs the stack has dropped because a listener had no room for them.
func readOverflows() (uint64, error) {
	netstat, err := os.ReadFile("/proc/thread-self/net/netstat")
	if err != nil {
		return 0, err
	}
	return sumOverflows(string(netstat))
}

// sumOverflows reads pairs of lines, of which the first names the counters in the second.
func sumOverflows(netstat string) (sum uint64, err error) {
	lines := strings.Split(netstat, "\n")
	for i := 0; i+1 < len(lines); i += 2 {
		names, values := strings.Fields(lines[i]), strings.Fields(lines[i+1])
		for j := range min(len(names), len(values)) {
			if names[j] != "ListenOverflows" && names[j] != "TCPReqQFullDrop" {
				continue
			}
			count, err := strconv.ParseUint(values[j], 10, 64)
			if err != nil {
				return 0, fmt.Errorf("read the counter %s: %w", names[j], err)
			}
			sum += count
		}
	}
	return sum, nil
}
