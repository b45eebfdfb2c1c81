package plan

import (
	"net/netip"

	"github.com/xdplb/xdplb/loader/table"
)

const (
	// leastMTU is what every IP network carries.
	leastMTU table.MTU = 576
	// leastIPv6MTU is the size below which no sender of IPv6 goes, whatever it is told.
	leastIPv6MTU table.MTU = 1280
	// sizeFailures is how many rounds a size must fail in a search. A wrong verdict only makes packets smaller
	// until the next search.
	sizeFailures = 3
)

// A gauge finds the largest packet that gets to a member and back. It asks no router, whose errors are often lost.
type gauge struct {
	// mtu is the result of the last search. It stands while the next is under way.
	mtu     table.MTU
	ceiling table.MTU // the interface's own
	// A search is under way while tooLarge is not zero.
	fits, tooLarge int
	test           pathTest
}

// step judges the last round's probes, and returns this round's. They are the given one, padded.
func (g *gauge) step(at *moment, liveness, probe Endpoint, ceiling table.MTU, testable bool) []Endpoint {
	if ceiling = max(ceiling, leastMTU); ceiling != g.ceiling {
		g.ceiling, g.mtu = ceiling, min(g.mtu, ceiling)
		g.search()
	}
	g.test.judge(at, liveness)
	g.conclude()

	for i, size := range g.sizes() {
		g.test.probes[i].Endpoint = probe
		g.test.probes[i].Tunnel.Size = size
	}
	return g.test.ask(at, liveness, testable)
}

func (g *gauge) isTooNarrow(vip, to netip.Addr) bool {
	return vip.Is6() && g.mtu != 0 && g.mtu < leastIPv6MTU+table.TunnelOverhead(to)
}

func (g *gauge) search() { g.fits, g.tooLarge, g.test = int(leastMTU), int(g.ceiling)+1, pathTest{} }

// sizes returns those to probe. Between searches they show whether the path has become narrower, or wider.
func (g *gauge) sizes() [len(pathProbes{})]table.MTU {
	switch middle := table.MTU((g.fits + g.tooLarge) / 2); {
	case g.tooLarge == 0:
		return [...]table.MTU{g.mtu, min(g.mtu, g.ceiling-1) + 1}
	case g.tooLarge > int(g.ceiling):
		return [...]table.MTU{g.ceiling, g.ceiling} // On most networks the search ends here.
	default:
		return [...]table.MTU{middle, middle}
	}
}

func (g *gauge) conclude() {
	first, second := g.test.records[0], g.test.records[1]
	switch {
	case g.tooLarge == 0:
		if first.failed() && g.mtu > leastMTU || second.passed && g.mtu < g.ceiling {
			g.search()
		}
		return
	case first.passed:
		g.fits = int(g.sizes()[0])
	case first.failures >= sizeFailures:
		g.tooLarge = int(g.sizes()[0])
	default:
		return
	}
	g.test = pathTest{}
	if g.tooLarge-g.fits <= 1 {
		g.mtu, g.tooLarge = table.MTU(g.fits), 0
	}
}
