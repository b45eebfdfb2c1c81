// Package liveness asks other nodes' dataplanes whether their kernels are reachable.
//
// An echo goes straight to a member's MAC, as a forwarded frame does, and this node's own dataplane
// records the reply. No agent, socket or firewall is on its path.
package liveness

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"time"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/control/frame"
	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/internal/tunnel"
	"github.com/xdplb/xdplb/loader"
	"github.com/xdplb/xdplb/loader/table"
)

// A Prober sends rounds of echoes and collects their replies.
type Prober struct {
	dataplane *loader.Dataplane
	sender    *frame.Sender
	token     uint64
	series    map[plan.Endpoint]*series
	unused    []loader.Probe
	links     []table.Link // of the last Send
	signature Signature
}

// A series is the echoes to one endpoint.
type series struct {
	probe loader.Probe
	// counted is when the latest echo that needs no more attention was sent.
	counted loader.KernelTime
	// sentAt is when the latest round's first echo was sent, and collected the last reply that Collect returned.
	sentAt    loader.KernelTime
	collected loader.EchoReply
}

// NewProber returns a prober. Its replies are recorded once the lease has its Token.
func NewProber(dataplane *loader.Dataplane, sender *frame.Sender) *Prober {
	p := &Prober{dataplane: dataplane, sender: sender, token: rand.Uint64(), series: map[plan.Endpoint]*series{}}
	for probe := range loader.MaxProbes {
		p.unused = append(p.unused, probe)
	}
	return p
}

// Token tells replies to this prober from those to an earlier one, and from guesses.
func (p *Prober) Token() uint64 { return p.token }

// Collect returns the replies that have arrived since it was last called.
func (p *Prober) Collect() (map[plan.Endpoint]plan.Echo, error) {
	echoes := make(map[plan.Endpoint]plan.Echo, len(p.series))
	for endpoint, s := range p.series {
		reply, err := p.dataplane.EchoReply(s.probe)
		if err != nil {
			return nil, fmt.Errorf("read echo replies: %w", err)
		}
		if reply.SentAt > s.counted {
			s.counted, s.collected = reply.SentAt, reply
			echoes[endpoint] = plan.Echo{
				Instance:     reply.Instance,
				Revision:     plan.Revision(reply.Revision),
				AgentPresent: reply.AgentPresent,
				RoundTrip:    reply.RoundTrip,
				Connections:  int(reply.Connections),
			}
		}
	}
	return echoes, nil
}

// Send sends an echo for each time that an endpoint is listed, and forgets all other endpoints. The echoes to one
// endpoint are one series, of which Collect returns the latest reply. One that can't be sent goes unanswered, which
// is all that the caller needs to know.
func (p *Prober) Send(links []table.Link, endpoints []plan.Endpoint) {
	p.links = links
	p.track(endpoints)
	p.send(endpoints, loader.Now())
}

// A Signature makes an echo a heartbeat, unless it is zero.
type Signature struct {
	Instance table.Instance
	// Calm says that every member has answered the last round as before.
	Calm bool
}

// Sign sets that of the echoes from now on.
func (p *Prober) Sign(signature Signature) { p.signature = signature }

// Repeat sends another echo to these among the endpoints of the last Send, if each has answered its latest
// as it did at the last Collect. Otherwise it changes nothing. Collect still gets the other endpoints' replies.
func (p *Prober) Repeat(endpoints []plan.Endpoint) (sent bool, err error) {
	for _, endpoint := range endpoints {
		s := p.series[endpoint]
		if s == nil {
			return false, nil
		}
		reply, err := p.dataplane.EchoReply(s.probe)
		if err != nil {
			return false, fmt.Errorf("read echo replies: %w", err)
		}
		last := s.collected
		if reply.SentAt < s.sentAt || reply.Instance != last.Instance || reply.Revision != last.Revision || reply.AgentPresent != last.AgentPresent {
			return false, nil
		}
	}
	now := loader.Now()
	for _, endpoint := range endpoints {
		p.series[endpoint].counted = now - 1
	}
	p.send(endpoints, now)
	return true, nil
}

func (p *Prober) send(endpoints []plan.Endpoint, now loader.KernelTime) {
	for _, endpoint := range endpoints {
		s := p.series[endpoint]
		if s == nil {
			continue
		}
		s.sentAt = now
		if i := slices.IndexFunc(p.links, func(link table.Link) bool { return link.Index == endpoint.Link }); i >= 0 {
			_ = p.sender.Send(p.links[i], endpoint.MAC, frame.TypeOf(cmp.Or(endpoint.Tunnel.To, endpoint.Address)), p.packet(p.links[i], endpoint, s.probe))
		}
	}
}

// track gives a series to each of the endpoints, as far as the probes go, and to no other.
func (p *Prober) track(endpoints []plan.Endpoint) {
	dropped := p.series
	p.series = make(map[plan.Endpoint]*series, len(endpoints))
	for _, endpoint := range endpoints {
		if s := dropped[endpoint]; s != nil {
			p.series[endpoint] = s
			delete(dropped, endpoint)
		}
	}
	for _, s := range dropped {
		p.unused = append(p.unused, s.probe)
	}
	for _, endpoint := range endpoints {
		if p.series[endpoint] == nil && len(p.unused) > 0 {
			// Replies to the probe's last user were sent before now, and so don't count.
			p.series[endpoint] = &series{probe: p.unused[0], counted: loader.Now() - 1}
			p.unused = p.unused[1:]
		}
	}
}

func (p *Prober) packet(link table.Link, to plan.Endpoint, probe loader.Probe) []byte {
	switch {
	case to.TryPort == 0:
		return frame.Control(frame.Source(link, to.Address), to.Address, p.request(probe))
	case to.Tunnel.To.IsValid():
		return p.wrapped(link, to, p.request(probe))
	default:
		return try(to, p.request(probe))
	}
}

// try is a SYN+ACK out of nowhere. It belongs to no socket, so it comes back as a miss. A stateful filter drops
// it, just as it would drop a connection of which it sees only one direction.
func try(to plan.Endpoint, payload []byte) []byte {
	from := table.FarawayLike(to.Address)
	return frame.TCP(netip.AddrPortFrom(from, config.EchoPort), netip.AddrPortFrom(to.Address, to.TryPort), frame.SYN|frame.ACK, frame.FirstTry, payload)
}

func (p *Prober) wrapped(link table.Link, to plan.Endpoint, request []byte) []byte {
	envelope := tunnel.Envelope{
		Kind: tunnel.Step, From: frame.Source(link, to.Tunnel.To), To: to.Tunnel.To,
		Sender: p.dataplane.Instance(), SentAt: time.Duration(loader.Now()),
	}
	inner := try(to, request)
	if padding := int(to.Tunnel.Size) - int(table.TunnelOverhead(envelope.To)) - len(inner); padding > 0 {
		inner = try(to, append(request, make([]byte, padding)...))
	}
	if to.Tunnel.AsReply {
		asker := netip.AddrPortFrom(frame.Source(link, to.Address), to.TryPort)
		envelope.Kind, inner = tunnel.Reply, frame.TCP(netip.AddrPortFrom(to.Address, to.TryPort), asker, frame.SYN|frame.ACK, frame.DefaultTTL, request)
	}
	return envelope.Wrap(p.dataplane.TunnelKey(), inner)
}

// request is struct echo in bpf/wire.h.
func (p *Prober) request(probe loader.Probe) []byte {
	request := make([]byte, 48)
	copy(request, frame.EchoRequest.Header())
	binary.BigEndian.PutUint32(request[8:], uint32(probe))
	binary.BigEndian.PutUint64(request[16:], p.token)
	binary.BigEndian.PutUint64(request[24:], uint64(loader.Now()))
	binary.BigEndian.PutUint64(request[32:], uint64(p.signature.Instance))
	if p.signature.Calm {
		request[5] = 1
	}
	return request
}
