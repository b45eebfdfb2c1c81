package doctor

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"net"
	"net/netip"
	"os"
	"slices"
	"time"

	"github.com/mdlayher/packet"
	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"

	"github.com/xdplb/xdplb/control/announce"
	"github.com/xdplb/xdplb/control/cluster"
	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/control/frame"
	"github.com/xdplb/xdplb/control/host"
	"github.com/xdplb/xdplb/loader/table"
)

const (
	// An echo counts as unanswered only after several.
	echoes       = 5
	echoInterval = 150 * time.Millisecond
	// beaconWait is a little more than the time between two beacons.
	beaconWait = 1200 * time.Millisecond

	// From struct echo in bpf/wire.h.
	echoSize                      = 48
	echoReply          frame.Kind = 2
	agentPresentOffset            = 5
	tokenOffset                   = 16
	tokenEnd                      = 24

	udpSize = 8
	// askerPort is the discard port. A reply to the echo port would be taken by this node's own dataplane.
	askerPort = 9
)

// An echo is what a dataplane said, if it answered.
type echo struct{ answered, agent bool }

// exchange sends an echo of the given size until it is answered. receive returns the next datagram.
func exchange(ctx context.Context, size int, send func([]byte) error, receive func(deadline time.Time) ([]byte, error)) echo {
	request := make([]byte, max(size, echoSize))
	copy(request, frame.EchoRequest.Header())
	token := request[tokenOffset:tokenEnd]
	rand.Read(token)

	for sent := 0; sent < echoes && ctx.Err() == nil; sent++ {
		_ = send(request) // One that can't be sent goes unanswered.
		for deadline := time.Now().Add(echoInterval); ; {
			reply, err := receive(deadline)
			if err != nil {
				break
			}
			if _, isReply := echoReply.Body(reply); isReply && len(reply) >= echoSize && bytes.Equal(reply[tokenOffset:tokenEnd], token) {
				return echo{answered: true, agent: reply[agentPresentOffset] != 0}
			}
		}
	}
	return echo{}
}

// echoByRoute asks the dataplane at an address, which takes no privileges.
func echoByRoute(ctx context.Context, address netip.Addr) echo {
	conn, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(netip.AddrPortFrom(address, config.EchoPort)))
	if err != nil {
		return echo{}
	}
	defer conn.Close()

	buffer := make([]byte, echoSize)
	send := func(request []byte) error {
		_, err := conn.Write(request)
		return err
	}
	return exchange(ctx, echoSize, send, func(deadline time.Time) ([]byte, error) {
		_ = conn.SetReadDeadline(deadline) // If it fails, so does the read.
		size, err := conn.Read(buffer)
		return buffer[:size], err
	})
}

// A wire is raw access to one VIP's segment. Its methods are safe for concurrent use.
type wire struct {
	sender *frame.Sender
	site   host.Site
}

// A flight says how to send an echo: to which MAC, and between which addresses.
type flight struct {
	mac      table.MAC
	from, to netip.Addr
	// packetSize, if set, is that to which the IP packet is padded.
	packetSize int
}

func (w wire) echo(ctx context.Context, f flight) (echo, error) {
	t, err := w.tap(f.to)
	if err != nil {
		return echo{}, err
	}
	defer t.conn.Close()

	send := func(request []byte) error {
		datagram := frame.UDP(netip.AddrPortFrom(f.from, askerPort), netip.AddrPortFrom(f.to, config.EchoPort), request)
		return w.sender.Send(w.site.Link, f.mac, frame.TypeOf(f.to), datagram)
	}
	return exchange(ctx, f.packetSize-t.headerSize-udpSize, send, func(deadline time.Time) ([]byte, error) {
		_, datagram, err := t.next(deadline)
		return datagram, err
	}), nil
}

// beacons returns the machines on the segment that call themselves members of the VIP.
func (w wire) beacons(ctx context.Context, vip netip.Addr) (senders []netip.Addr, err error) {
	t, err := w.tap(w.site.Address)
	if err != nil {
		return nil, err
	}
	defer t.conn.Close()

	for deadline := time.Now().Add(beaconWait); ctx.Err() == nil && len(senders) < config.MaxPeers; {
		from, datagram, err := t.next(deadline)
		if errors.Is(err, os.ErrDeadlineExceeded) {
			break
		}
		if err != nil {
			return nil, err
		}
		// Anyone can send a beacon, so only its own segment is dialled.
		if w.site.Interface.MayNeighbour(from) && from != vip && !slices.Contains(senders, from) && slices.Contains(cluster.BeaconVIPs(datagram), vip) {
			senders = append(senders, from)
		}
	}
	return senders, nil
}

// whoHas returns the other machines that answer ARP or neighbour solicitations for an address.
func (w wire) whoHas(ctx context.Context, address netip.Addr) (macs []table.MAC, err error) {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	err = announce.Survey(ctx, w.sender, w.site.Link, address, func(occupants []table.MAC) {
		macs = occupants
		stop()
	})
	if macs != nil {
		return macs, nil
	}
	return nil, err
}

// A tap receives the datagrams from other machines' echo ports, whatever the routes and the firewall make of them.
type tap struct {
	conn *packet.Conn
	ipLayout
}

// An ipLayout says where an IP header without options has its fields.
type ipLayout struct{ headerSize, protocolOffset, sourceOffset, addressSize int }

func (w wire) tap(family netip.Addr) (tap, error) {
	layout := ipLayout{headerSize: 20, protocolOffset: 9, sourceOffset: 12, addressSize: net.IPv4len}
	if family.Is6() {
		layout = ipLayout{headerSize: frame.IPv6Size, protocolOffset: 6, sourceOffset: 8, addressSize: net.IPv6len}
	}
	filter, err := bpf.Assemble([]bpf.Instruction{
		bpf.LoadAbsolute{Off: uint32(layout.protocolOffset), Size: 1},
		bpf.JumpIf{Cond: bpf.JumpEqual, Val: unix.IPPROTO_UDP, SkipFalse: 3},
		bpf.LoadAbsolute{Off: uint32(layout.headerSize), Size: 2},
		bpf.JumpIf{Cond: bpf.JumpEqual, Val: uint32(config.EchoPort), SkipFalse: 1},
		bpf.RetConstant{Val: tapSize},
		bpf.RetConstant{Val: 0},
	})
	if err != nil {
		return tap{}, err
	}
	device := &net.Interface{Index: int(w.site.Link.Index)}
	conn, err := packet.Listen(device, packet.Datagram, int(frame.TypeOf(family)), &packet.Config{Filter: filter})
	return tap{conn, layout}, err
}

// tapSize holds the longest beacon.
const tapSize = 512

func (t tap) next(deadline time.Time) (from netip.Addr, datagram []byte, err error) {
	if err := t.conn.SetReadDeadline(deadline); err != nil {
		return from, nil, err
	}
	buffer := make([]byte, tapSize)
	for {
		size, _, err := t.conn.ReadFrom(buffer)
		if err != nil {
			return from, nil, err
		}
		// Packets that came before the filter was in place may be anything.
		if size >= t.headerSize+udpSize && binary.BigEndian.Uint16(buffer[t.headerSize:]) == config.EchoPort {
			from, _ = netip.AddrFromSlice(buffer[t.sourceOffset:][:t.addressSize])
			return from, buffer[t.headerSize+udpSize : size], nil
		}
	}
}
