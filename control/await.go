package control

import (
	"context"
	"slices"

	"go.uber.org/zap"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/control/host"
)

// awaitInterfaces waits for the address of each interface that the config names and that has no
// carrier yet: DHCP and IPv6 give it one only later. Any other fault is for the start to report.
// It also returns when ctx ends.
func awaitInterfaces(ctx context.Context, cfg config.Config, log *zap.Logger) error {
	ctx, done := context.WithCancel(ctx)
	defer done()

	late := map[string]bool{}
	return host.Watch(ctx, func(network host.Network, _ error) {
		waiting := false
		for _, device := range network {
			named := slices.ContainsFunc(cfg.VIPs, func(vip config.VIP) bool { return vip.Interface == device.Name })
			if !named || len(device.Addresses) > 0 || device.Carrier && !late[device.Name] {
				continue
			}
			if !late[device.Name] {
				log.Warn("waiting for an interface to come up and get an address", zap.String("interface", device.Name))
			}
			late[device.Name], waiting = true, true
		}
		if !waiting {
			done()
		}
	})
}
