package relay

import (
	"context"
	"errors"
	"maps"
	"net"
	"net/netip"

	"github.com/xdplb/xdplb/loader"
)

// An intake is the relay's listeners, and the diversions that lead to them.
type intake struct {
	diverter  *loader.Diverter
	listeners map[netip.Addr]*net.TCPListener // by the loopback address of their family
	// missing says why there is no diverter, or no listener of some family.
	missing  error
	diverted map[netip.AddrPort]bool
}

var ipv4Loopback = netip.AddrFrom4([4]byte{127, 0, 0, 1})

func loopbackLike(address netip.Addr) netip.Addr {
	if address.Is4() {
		return ipv4Loopback
	}
	return netip.IPv6Loopback()
}

func openIntake(ctx context.Context, dataplane *loader.Dataplane) *intake {
	in := &intake{listeners: map[netip.Addr]*net.TCPListener{}, diverted: map[netip.AddrPort]bool{}}
	if in.diverter, in.missing = dataplane.NewDiverter(); in.missing != nil {
		return in
	}
	var config net.ListenConfig
	config.SetMultipathTCP(false) // The kernel diverts only to plain TCP.
	for _, loopback := range []netip.Addr{ipv4Loopback, netip.IPv6Loopback()} {
		listener, err := config.Listen(ctx, "tcp", netip.AddrPortFrom(loopback, 0).String())
		if in.missing = errors.Join(in.missing, err); err == nil {
			in.listeners[loopback] = listener.(*net.TCPListener)
		}
	}
	return in
}

func (in *intake) divert(routes Routes) error {
	var errs []error
	maps.DeleteFunc(in.diverted, func(service netip.AddrPort, _ bool) bool {
		if routes[service].Divert {
			return false
		}
		err := in.diverter.Restore(service)
		errs = append(errs, err)
		return err == nil
	})
	for service, route := range routes {
		if !route.Divert || in.diverted[service] {
			continue
		}
		listener := in.listeners[loopbackLike(service.Addr())]
		if listener == nil {
			errs = append(errs, in.missing)
		} else if err := in.diverter.Divert(service, listener); err != nil {
			errs = append(errs, err)
		} else {
			in.diverted[service] = true
		}
	}
	return errors.Join(errs...)
}

func (in *intake) close() {
	if in.diverter != nil {
		_ = in.diverter.Close()
	}
	for _, listener := range in.listeners {
		_ = listener.Close()
	}
}
