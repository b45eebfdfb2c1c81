//go:build kernels

package kernels

import (
	"strings"
	"testing"

	"github.com/xdplb/xdplb/lab/labtest"
	"github.com/xdplb/xdplb/lab/vm"
)

// refusalScript does without the lab, which needs a newer kernel too.
const refusalScript = `
ip address add 10.0.0.11/24 dev eth0
for device in lo eth0 eth1; do ip link set $device up; done
mount -t bpf bpf /sys/fs/bpf
mkdir -p /etc/xdplb
echo 'vips: [{address: 10.0.0.10}]' >/etc/xdplb/config.yaml
(umask 077 && xdplb keygen >/etc/xdplb/key)

footprint() { ip -4 route show table local; sysctl net.ipv4.conf.eth0; find /sys/fs/bpf; }
sleep 2 # for the carrier
footprint >/tmp/before
for command in run doctor; do
	timeout 30 xdplb $command >/tmp/said 2>&1
	echo "== $command exits with $?"
	cat /tmp/said
done
footprint | diff /tmp/before -
`

func TestTooOldKernelIsRefused(t *testing.T) {
	if *only != "" {
		t.Skip("it has none of the listed tests")
	}
	t.Parallel()
	ctx := beforeDeadline(t)
	old := guest{source: vm.Source{Codename: "bullseye", Series: "5.10", Architecture: vm.AMD64}}
	machine := vm.Guest{Kernel: labtest.Must(old.source.Fetch(ctx))(t), Programs: old.buildPrograms(t), Cables: 1, Script: refusalScript}
	printed, err := machine.Run(ctx)
	t.Logf("on Linux %s:\n%s", machine.Kernel.Release, printed)
	labtest.Check(t, err)

	for _, heading := range []string{"== run exits with 1\n", "== doctor exits with 2\n"} {
		_, said, _ := strings.Cut(printed, heading)
		said, _, _ = strings.Cut(said, "== ")
		if !strings.Contains(said, "this kernel lacks") || !strings.Contains(said, "run Linux 5.15 or later") {
			t.Errorf("want %q with what the kernel lacks, and the remedy", heading)
		}
	}
}
