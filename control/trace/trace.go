// Package trace finds out where this node would send a connection's packets, by giving them to the
// real program and answering each of its tries with a miss.
package trace

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/xdplb/xdplb/control/frame"
	"github.com/xdplb/xdplb/loader"
	"github.com/xdplb/xdplb/loader/table"
)

// A Trace is the way of one connection. Its JSON is public.
type Trace struct {
	Client   netip.AddrPort `json:"client"`
	Service  netip.AddrPort `json:"service"`
	Protocol table.Protocol `json:"protocol,omitzero"`
	// Holder says that this node answers for the VIP. If not, the holder's table is the one that counts.
	Holder bool      `json:"holder"`
	Slot   int       `json:"slot"`
	Row    []Backend `json:"row"`
	// For UDP every datagram has one way, so the two are alike.
	SYN   Walk `json:"syn"`
	Later Walk `json:"later"`
}

// A Backend is one place in the row.
type Backend struct {
	Member table.MemberID `json:"member"`
	State  table.State    `json:"state"`
	Self   bool           `json:"self"`
}

// A Walk is what becomes of one packet for as long as no other node takes it.
type Walk struct {
	Tries []Try   `json:"tries"`
	End   Outcome `json:"end"`
	// NATBackend is where it goes if it ends as Translated.
	NATBackend netip.AddrPort `json:"natBackend,omitzero"`
	// PassedOver counts the Ready backends at the start of the row that a SYN leaves out, for having more than their share.
	PassedOver int `json:"passedOver,omitempty"`
}

// A Try is the packet's trip to another node.
type Try struct {
	Member     table.MemberID `json:"member"`
	MAC        table.MAC      `json:"mac"`
	SecondPass bool           `json:"secondPass"`
	// Tunnel says that it is wrapped, and then the MAC may be a router's.
	Tunnel bool `json:"tunnel,omitempty"`
	// Hinted says that it goes there first because the connection was last found there.
	Hinted bool `json:"hinted,omitempty"`
}

// An Outcome is how a walk ends.
type Outcome string

// The outcomes.
const (
	Taken      Outcome = "taken"      // by this node's backend
	Translated Outcome = "translated" // by NAT
	Refused    Outcome = "refused"    // by this node's stack
	Dropped    Outcome = "dropped"
)

// Run is Follow for TCP.
func Run(dataplane *loader.Dataplane, client, service netip.AddrPort) (Trace, error) {
	return Follow(dataplane, client, table.TCP.At(service))
}

// Follow traces a connection or a flow. If service is zero, it is the only one of the client's family, with TCP ahead of UDP.
func Follow(dataplane *loader.Dataplane, client netip.AddrPort, service table.ServiceID) (Trace, error) {
	t := dataplane.Table()
	service, err := chooseService(t, client.Addr(), service)
	if err != nil {
		return Trace{}, err
	}
	vip, _ := t.VIP(service.VIP)
	link := slices.IndexFunc(t.Links, func(link table.Link) bool { return link.Index == vip.Link })
	if link < 0 {
		return Trace{}, errors.New("this node forwards nothing for that VIP: trace on a member, such as its holder")
	}

	trace := Trace{Client: client, Service: service.AddrPort(), Protocol: service.Port.Protocol, Holder: vip.Holder, Row: []Backend{}}
	w := walker{dataplane: dataplane, link: t.Links[link], vip: vip, client: client, service: service}
	var row []table.MemberID
	if trace.Slot, row, err = dataplane.RowFor(client, service); err != nil {
		return Trace{}, err
	}
	entry, _ := vip.ServiceOn(service.Port)
	for _, member := range row {
		backend := entry.Backends[slices.IndexFunc(entry.Backends, func(b table.Backend) bool { return b.Member == member })]
		trace.Row = append(trace.Row, Backend{member, backend.Roles.State(), member == t.Self})
	}

	var errs [2]error
	if !service.IsUDP() {
		trace.SYN, errs[0] = w.walk(frame.SYN)
	}
	trace.Later, errs[1] = w.walk(frame.ACK)
	if service.IsUDP() {
		trace.SYN = trace.Later
	}
	return trace, errors.Join(errs[:]...)
}

func chooseService(t table.Table, client netip.Addr, wanted table.ServiceID) (table.ServiceID, error) {
	var services []table.ServiceID
	for _, vip := range t.VIPs {
		for _, service := range vip.Services {
			if vip.Address.Is4() == client.Is4() {
				services = append(services, service.PortID().On(vip.Address))
			}
		}
	}
	forTCP := slices.DeleteFunc(slices.Clone(services), table.ServiceID.IsUDP)
	switch {
	case len(services) == 0:
		return wanted, fmt.Errorf("the dataplane has no VIP of the family of %s: `xdplb status` says what it has", client)
	case slices.Contains(services, wanted):
		return wanted, nil
	case !wanted.IsValid() && len(forTCP) == 1:
		return forTCP[0], nil
	case !wanted.IsValid() && len(services) == 1:
		return services[0], nil
	default:
		return wanted, fmt.Errorf("after the client, name one of these services: %v", services)
	}
}

type walker struct {
	dataplane *loader.Dataplane
	link      table.Link
	vip       table.VIP
	client    netip.AddrPort
	service   table.ServiceID
}

// clientMAC is any unicast address.
var clientMAC = table.MAC{0x02, 0, 0, 0, 0, 0x01}

func (w walker) walk(flags frame.TCPFlags) (Walk, error) {
	sandbox, err := w.dataplane.SandboxFor(w.link.Index, w.client, w.service)
	if err != nil {
		return Walk{}, err
	}
	defer sandbox.Close()

	walk := Walk{Tries: []Try{}}
	from, ttl := clientMAC, uint8(frame.DefaultTTL)
	var before loader.Counters
	for {
		packet := w.packet(flags, ttl)
		sent, err := sandbox.Run(frame.Ethernet(from, w.link.MAC, frame.TypeOf(w.client.Addr()), packet))
		if err != nil {
			return walk, err
		}
		// Whatever a tunnel puts before it, the packet ends the frame.
		step, tried := tryStep(sent[max(0, len(sent)-len(packet)):], w.client.Addr())
		if !tried {
			err = end(sandbox, sent != nil, &walk)
			return walk, err
		}

		after, err := sandbox.Counters()
		if err != nil {
			return walk, err
		}
		// The counters say whom it was for, which a router's MAC does not.
		i := slices.IndexFunc(w.vip.Stations, func(s table.Station) bool {
			return after.Backends[s.Member].Packets > before.Backends[s.Member].Packets && s.MAC == table.MAC(sent)
		})
		if i < 0 {
			return walk, errors.New("the table changed during the trace: run it again")
		}
		walk.Tries = append(walk.Tries, Try{
			Member: w.vip.Stations[i].Member, MAC: table.MAC(sent), SecondPass: step >= table.RowLength,
			Tunnel: len(sent) > frame.EthernetSize+len(packet), Hinted: after.Reasons[loader.ReasonHinted] > before.Reasons[loader.ReasonHinted],
		})
		from, ttl, before = sandbox.SenderMAC(w.vip.Stations[i].Member), frame.FirstMiss+step, after
	}
}

func (w walker) packet(flags frame.TCPFlags, ttl uint8) []byte {
	const unpadded = 12 // The tunnel would pad a smaller datagram.
	if w.service.IsUDP() {
		return frame.UDPWithTTL(w.client, w.service.AddrPort(), ttl, make([]byte, unpadded))
	}
	return frame.TCP(w.client, w.service.AddrPort(), flags, ttl, nil)
}

// tryStep reads a transmitted packet's mark.
func tryStep(sent []byte, client netip.Addr) (step uint8, tried bool) {
	const ipv4TTL, ipv6HopLimit = 8, 7
	if sent == nil {
		return 0, false
	}
	ttl := sent[ipv6HopLimit]
	if client.Is4() {
		ttl = sent[ipv4TTL]
	}
	return ttl - frame.FirstTry, frame.FirstTry <= ttl && ttl < frame.FirstMiss
}

func end(sandbox *loader.Sandbox, transmitted bool, walk *Walk) error {
	counters, err := sandbox.Counters()
	walk.PassedOver = int(counters.Reasons[loader.ReasonPassedOver])
	if transmitted {
		walk.End = Translated
		return errors.Join(err, sandbox.VisitFlows(func(flow loader.Flow) { walk.NATBackend = flow.Backend }))
	}
	switch reasons := counters.Reasons; {
	case reasons[loader.ReasonAccepted]+reasons[loader.ReasonDelivered] > 0:
		walk.End = Taken
	case reasons[loader.ReasonRefused]+reasons[loader.ReasonReset] > 0:
		walk.End = Refused
	default:
		walk.End = Dropped
	}
	return err
}
