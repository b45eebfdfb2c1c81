package bgp

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"time"

	"github.com/mdlayher/ndp"
	"golang.org/x/net/ipv6"

	"github.com/xdplb/xdplb/loader/table"
)

// meetingTime covers the pause that a router must leave between two advertisements (RFC 4861, 6.2.6).
const meetingTime = 4 * time.Second

// meetRouter returns the link-local address of the router on an unnumbered link. Each end learns the other's
// from a router advertisement, so this node sends one too.
func meetRouter(ctx context.Context, p Peering) (netip.Addr, error) {
	router, err := exchangeAdvertisements(ctx, &net.Interface{Index: int(p.Link), Name: p.Interface}, p.MAC)
	if err != nil {
		return router, Problem{
			fmt.Sprintf("no router advertises itself on %q (%v)", p.Interface, err),
			"turn on IPv6 there, and router advertisements at the other end; or add the router's link-local `address`",
		}
	}
	return router, nil
}

func exchangeAdvertisements(ctx context.Context, device *net.Interface, own table.MAC) (netip.Addr, error) {
	conn, _, err := ndp.Listen(device, ndp.LinkLocal)
	if err != nil {
		return netip.Addr{}, err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()

	var filter ipv6.ICMPFilter
	filter.SetAll(true)
	filter.Accept(ipv6.ICMPTypeRouterAdvertisement)
	source := []ndp.Option{&ndp.LinkLayerAddress{Direction: ndp.Source, Addr: own[:]}}
	err = errors.Join(
		conn.SetICMPFilter(&filter),
		conn.SetControlMessage(ipv6.FlagHopLimit, true),
		conn.SetReadDeadline(time.Now().Add(meetingTime)),
		conn.WriteTo(&ndp.RouterAdvertisement{Options: source}, nil, netip.IPv6LinkLocalAllNodes()),
		conn.WriteTo(&ndp.RouterSolicitation{Options: source}, nil, netip.IPv6LinkLocalAllRouters()),
	)
	if err != nil {
		return netip.Addr{}, err
	}

	var head advertisementHead
	for {
		size, received, from, err := conn.ReadRaw(head[:])
		if err != nil {
			return netip.Addr{}, err
		}
		fromNeighbour := received != nil && received.HopLimit == ndp.HopLimit && from.IsLinkLocalUnicast()
		if size >= len(head) && fromNeighbour && head.isRouters() {
			return from.WithZone(""), nil
		}
	}
}

// An advertisementHead is all that is read of a router advertisement (RFC 4861, 4.2).
type advertisementHead [16]byte

// isRouters is false for a member's, which gives neither a hop limit nor a lifetime.
func (h advertisementHead) isRouters() bool {
	hopLimit, lifetime := h[4], binary.BigEndian.Uint16(h[6:])
	return hopLimit > 0 || lifetime > 0
}
