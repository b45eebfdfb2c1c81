package simulation

import (
	"cmp"
	"slices"

	"github.com/xdplb/xdplb/control/liveness"
	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/loader/table"
)

// A prober is control/liveness, with the dataplanes at both ends.
type prober struct {
	*machine
	replies []reply
	// collected has what the last Collect returned.
	collected map[plan.Endpoint]plan.Echo
	signature liveness.Signature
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
	p.collected = echoes
	return echoes, nil
}

func (p *prober) Sign(signature liveness.Signature) { p.signature = signature }

func (p *prober) Repeat(endpoints []plan.Endpoint) (bool, error) {
	for _, endpoint := range endpoints {
		asBefore := func(r reply) bool {
			last := p.collected[endpoint]
			last.RoundTrip = r.echo.RoundTrip
			return r.from == endpoint && r.arrivesAt <= p.world.now && r.echo == last
		}
		if !slices.ContainsFunc(p.replies, asBefore) {
			return false, nil
		}
	}
	for _, endpoint := range endpoints {
		p.kernel.heardAt[p.collected[endpoint].Instance] = p.world.now
	}
	p.replies = slices.DeleteFunc(p.replies, func(r reply) bool { return slices.Contains(endpoints, r.from) })
	p.kernel.plannedAt = p.world.now // It stands by its table, so no excuse for a stalled agent applies.
	p.send(endpoints)
	return true, nil
}

// Send forgets the endpoints that it is not given, and with them the replies that are under way.
func (p *prober) Send(_ []table.Link, endpoints []plan.Endpoint) {
	p.replies = slices.DeleteFunc(p.replies, func(r reply) bool { return !slices.Contains(endpoints, r.from) })
	p.send(endpoints)
}

func (p *prober) send(endpoints []plan.Endpoint) {
	w := p.world
	if !p.handlesEchoes() {
		return
	}
	for _, endpoint := range endpoints {
		w.pathsProbed = w.pathsProbed || endpoint.TryPort != 0
		peer, roundTrip := w.recipient(p.machine, endpoint.MAC, cmp.Or(endpoint.Tunnel.To, endpoint.Address)), 2*w.delay()+w.echoDelay
		if !peer.answersProbe(p.machine, endpoint) {
			continue
		}
		answered := w.asks(p.host, peer.host) && !w.chance(w.echoLoss)
		if answered {
			p.replies = append(p.replies, reply{endpoint, w.now + roundTrip, peer.echo(roundTrip)})
		}
		// Where either way could have lost it, each is as likely.
		if signature, k := p.signature, peer.kernel; signature.Instance != 0 && p.reaches(peer.host) && (answered || !peer.reaches(p.host) || w.chance(0.5)) {
			w.after(roundTrip/2, func() { k.noteHeartbeat(signature) })
		}
	}
}
