package doctor

import (
	"strings"
	"testing"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/control/host"
	"github.com/xdplb/xdplb/internal/attachmode"
	"github.com/xdplb/xdplb/internal/nic"
)

func TestInterfaceIsJudgedByItsDriver(t *testing.T) {
	for _, c := range []struct {
		driver string
		mtu    int
		asked  config.Attach
		level  Level
		text   string
	}{
		{"mlx5_core", 1500, config.AttachAuto, OK, "takes native mode: the driver mlx5_core only restarts its queues"},
		{"mlx5_core", 9000, config.AttachAuto, OK, "takes tc mode: an MTU of 9000 is too large"},
		{"mlx5_core", 9000, config.AttachNative, Warning, "MTU 9000, at which many drivers refuse native XDP"},
		{"ixgbe", 1500, config.AttachAuto, OK, "takes tc mode: the driver ixgbe drops the link"},
		{"ixgbe", 1500, config.AttachNative, Warning, "the driver ixgbe drops the link"},
		{"ixgbe", 9000, config.AttachTC, OK, "driver ixgbe, MTU 9000"},
	} {
		device := nic.Interface{Kind: "device", MTU: c.mtu, Ports: []nic.Port{{Driver: nic.LookupDriver(c.driver)}}}
		seen := interfaceState{
			device: host.Interface{Kind: device.Kind, Carrier: true},
			driver: c.driver, facts: attachmode.Facts{Interface: device}, asked: c.asked,
		}
		if got := seen.judge(topic{Interface, "eth0"}); got.Level != c.level || !strings.Contains(got.Summary, c.text) {
			t.Errorf("%+v: got %+v", c, got)
		}
	}
}
