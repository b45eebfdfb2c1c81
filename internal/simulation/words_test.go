package simulation

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/xdplb/xdplb/loader/table"
)

func (w *world) hostsNamed(words []string) (hosts []*host) {
	for _, word := range words {
		i := slices.IndexFunc(w.hosts, func(h *host) bool { return h.name == word })
		if i >= 0 {
			hosts = append(hosts, w.hosts[i])
		} else {
			w.fail(fmt.Errorf("unknown host %q", word))
		}
	}
	return hosts
}

func (w *world) machinesNamed(words []string) (machines []*machine) {
	for _, h := range w.hostsNamed(words) {
		machines = append(machines, w.machineAt(h.mac))
	}
	return machines
}

func (w *world) nameOf(address netip.Addr) string { return w.machineOf(address).name }

func (w *world) namesOf(targets []netip.AddrPort) (names []string) {
	for _, target := range targets {
		names = append(names, w.nameOf(target.Addr()))
	}
	return names
}

func hostNames(hosts []*host) (names []string) {
	for _, h := range hosts {
		names = append(names, h.name)
	}
	return names
}

// expandRanges turns w1..3 into w1 w2 w3.
func expandRanges(words []string) (expanded []string) {
	for _, word := range words {
		var prefix rune
		var first, last int
		if !strings.Contains(word, "..") {
			expanded = append(expanded, word)
		} else if _, err := fmt.Sscanf(word, "%c%d..%d", &prefix, &first, &last); err != nil {
			panic(fmt.Sprintf("bad range %q", word))
		}
		for i := first; i > 0 && i <= last; i++ {
			expanded = append(expanded, string(prefix)+strconv.Itoa(i))
		}
	}
	return expanded
}

func (w *world) parseDuration(word string) time.Duration {
	duration, err := time.ParseDuration(word)
	w.fail(err)
	return duration
}

func (w *world) parseNumber(word string) int {
	number, err := strconv.Atoi(word)
	w.fail(err)
	return number
}

func (w *world) parsePercentage(word string) float64 {
	return float64(w.parseNumber(strings.TrimSuffix(word, "%"))) / 100
}

// parsePorts takes a list such as 80,1000-1031,53/udp.
func (w *world) parsePorts(word string) (ports []table.PortID) {
	for span := range strings.SplitSeq(word, ",") {
		numbers, suffix, _ := strings.Cut(span, "/")
		var protocol table.Protocol
		w.fail(protocol.UnmarshalText([]byte(cmp.Or(suffix, "tcp"))))
		first, last, _ := strings.Cut(numbers, "-")
		for port := w.parseNumber(first); port <= w.parseNumber(cmp.Or(last, first)); port++ {
			ports = append(ports, table.PortID{Number: uint16(port), Protocol: protocol})
		}
	}
	return ports
}
