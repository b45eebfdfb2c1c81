package simulation

import (
	"cmp"
	"slices"

	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/loader/table"
)

// A prober is control/liveness, with the dataplanes at both ends.
type prober struct {
	*machine
	replies []reply
}

// A reply is an echo's answer on its way back.
type reply struct {
	from      plan.Endpoint
	arrivesAt moment
	echo      plan.Echo
}

func isPathProbe(endpoint plan.Endpoint) bool { return isVIP(endpoint.Address) }

func (*prober) Token() uint64 { return 0 }

func (p *prober) Collect() (map[plan.Endpoint]plan.Echo, error) {
	now := p.world.now
	echoes := make(map[plan.Endpoint]plan.Echo, len(p.replies))
	for _, r := range p.replies {
		if r.arrivesAt > now {
			continue
		}
		echoes[r.from] = r.echo
		if !isPathProbe(r.from) {
			p.kernel.heardAt[r.echo.Instance] = now
		}
	}
	for try, echo := range echoes {
		answer := plan.Endpoint{Link: try.Link, Address: try.Address, MAC: try.MAC}
		if _, answered := echoes[answer]; answered && try.TryPort != 0 || try.Tunnel.Size != 0 {
			p.kernel.provenAt[path{vipAt(try.Address), echo.Instance}] = now
		}
	}
	p.replies = slices.DeleteFunc(p.replies, func(r reply) bool { return r.arrivesAt <= now })
	return echoes, nil
}

// Send forgets the endpoints that it is not given, and with them the replies that are under way.
func (p *prober) Send(_ []table.Link, endpoints []plan.Endpoint) {
	w := p.world
	p.replies = slices.DeleteFunc(p.replies, func(r reply) bool { return !slices.Contains(endpoints, r.from) })
	if !p.handlesEchoes() {
		return
	}
	for _, endpoint := range endpoints {
		w.pathsProbed = w.pathsProbed || endpoint.TryPort != 0
		peer, roundTrip := w.recipient(p.machine, endpoint.MAC, cmp.Or(endpoint.Tunnel.To, endpoint.Address)), 2*w.delay()+w.echoDelay
		if peer.answersProbe(p.machine, endpoint) && w.asks(p.host, peer.host) && !w.chance(w.echoLoss) {
			p.replies = append(p.replies, reply{endpoint, w.now + roundTrip, peer.echo(roundTrip)})
		}
	}
}
