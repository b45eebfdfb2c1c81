package cluster

import (
	"context"
	"encoding/binary"
	"fmt"
	"net/netip"

	"golang.org/x/time/rate"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/control/frame"
	"github.com/xdplb/xdplb/control/port"
	"github.com/xdplb/xdplb/loader/table"
)

// A Beacon tells a segment that a member of these VIPs is there. It is only a hint whom to join:
// anyone can send one, and the key decides who is let in.
type Beacon struct {
	VIPs []netip.Addr
	// Offer, if valid, is a service for which the sender is Ready, with its backend on TargetPort.
	// Only dataplanes that have lost their agent take it up.
	Offer      netip.AddrPort
	TargetPort uint16
}

// The body is that of struct beacon in bpf/wire.h, then a count and the VIPs.
const (
	beaconPadding   = 3
	beaconFixedSize = beaconPadding + 2 + 2 + 16
)

func (b Beacon) encode() []byte {
	offer := b.Offer.Addr().As16()
	datagram := append(frame.Beacon.Header(), make([]byte, beaconPadding)...)
	datagram = binary.BigEndian.AppendUint16(binary.BigEndian.AppendUint16(datagram, b.Offer.Port()), b.TargetPort)
	datagram = append(append(datagram, offer[:]...), byte(len(b.VIPs)))
	for _, vip := range b.VIPs {
		bytes := vip.As16()
		datagram = append(datagram, bytes[:]...)
	}
	return datagram
}

// BeaconVIPs returns the VIPs that a datagram names, if it is a beacon. It ignores what follows them,
// which a later version may use.
func BeaconVIPs(datagram []byte) (vips []netip.Addr) {
	body, ok := frame.Beacon.Body(datagram)
	if !ok || len(body) <= beaconFixedSize {
		return nil
	}
	count, list := int(body[beaconFixedSize]), body[beaconFixedSize+1:]
	if count > config.MaxVIPs || len(list) < 16*count {
		return nil
	}
	for i := range count {
		vips = append(vips, netip.AddrFrom16([16]byte(list[16*i:])).Unmap())
	}
	return vips
}

// Send puts the beacon on one interface's segment, from one of its addresses. No router forwards it.
func (b Beacon) Send(sender *frame.Sender, link table.Link, from netip.Addr) error {
	return sender.Broadcast(link, from, b.encode())
}

// A BeaconListener receives other members' beacons.
type BeaconListener struct {
	// Others, if set before Run, is given each datagram that is no beacon.
	Others interface {
		Hear(from netip.Addr, datagram []byte)
	}

	socket *port.UDP
}

// ListenForBeacons opens the echo port.
func ListenForBeacons() (*BeaconListener, error) {
	// What a storm leaves in the queue takes Run about a second.
	const queueSize = 128 << 10

	socket, err := port.ListenUDP(netip.AddrPortFrom(netip.Addr{}, config.EchoPort), queueSize)
	if err != nil {
		return nil, portError(config.EchoPort, err)
	}
	return &BeaconListener{socket: socket}, nil
}

// PortTaken reports whether another process has the echo port. Echoes do not need it.
func (l *BeaconListener) PortTaken() bool { return l.socket.Taken() }

// Run calls heard for each beacon until ctx ends.
func (l *BeaconListener) Run(ctx context.Context, heard func(from netip.Addr, vips []netip.Addr)) error {
	// Twice what a full cluster sends. In a storm the kernel drops the rest.
	const perSecond, burst = 480, 48
	limiter := rate.NewLimiter(perSecond, burst)

	defer context.AfterFunc(ctx, func() { _ = l.Close() })()
	buffer := make([]byte, 1024)
	for limiter.Wait(ctx) == nil {
		datagram, from, err := l.socket.Receive(buffer)
		if ctx.Err() != nil {
			break // The end of ctx is what cut the read short.
		}
		if err != nil {
			return fmt.Errorf("receive beacons: %w", err)
		}
		if vips := BeaconVIPs(datagram); len(vips) > 0 {
			heard(from.Addr(), vips)
		} else if l.Others != nil {
			l.Others.Hear(from.Addr(), datagram)
		}
	}
	return nil
}

// Close releases the port.
func (l *BeaconListener) Close() error { return l.socket.Close() }
