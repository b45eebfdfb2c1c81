// Package attachmode judges how the dataplane may attach to an interface. The agent acts on that
// judgement, and the doctor quotes it.
package attachmode

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/xdplb/xdplb/internal/nic"
	"github.com/xdplb/xdplb/loader"
	"github.com/xdplb/xdplb/loader/table"
)

// maxPageMTU is the most that fits, with XDP's headroom, in the one page to which drivers limit it.
const maxPageMTU = 3498

// felixPins matches the map that Calico's Felix pins just before it starts to manage the node's XDP
// hooks. There is none where it leaves them alone: with xdpEnabled off, or in its eBPF mode.
const felixPins = "/sys/fs/bpf/calico/calico_failsafe_ports_*"

const calicoCause = "Calico keeps trying to remove every XDP program but its own"

// Facts are all that the judgement rests on.
type Facts struct {
	nic.Interface
	// Calico says that Felix manages this node's XDP hooks.
	Calico bool
}

// Examine gathers the facts about an interface.
func Examine(index table.Ifindex) (Facts, error) {
	device, err := nic.Read(index)
	pins, _ := filepath.Glob(felixPins) // It fails only for a bad pattern.
	return Facts{Interface: device, Calico: len(pins) > 0}, err
}

// A Verdict is what `attach: auto` does about native XDP.
type Verdict int

// The verdicts.
const (
	// Leave is for native XDP that does harm while it runs.
	Leave Verdict = iota
	// Avoid is for native XDP whose coming and going may do harm: where it already runs, it stays.
	Avoid
	// Use is for native XDP that is known to be harmless.
	Use
)

// Advice is a verdict with its reason.
type Advice struct {
	Native Verdict
	Reason string
}

// Advise judges native XDP on the interface. A bond is as good as its worst port.
func (f Facts) Advise() Advice {
	corrupting := slices.IndexFunc(f.Ports, func(p nic.Port) bool { return p.Driver.Corrupts() })
	disruptive := slices.IndexFunc(f.Ports, func(p nic.Port) bool { return !p.Driver.Harmless })
	trapping := slices.IndexFunc(f.Ports, func(p nic.Port) bool { return p.Driver.TrapsJumbo() })

	switch {
	case f.Kind != "device" && f.Kind != "bond":
		return Advice{Leave, "native XDP is for NICs and bonds, and this is a " + f.Kind}
	case f.Calico && (trapping < 0 || !f.ExceedsNativeMTU()):
		return Advice{Leave, calicoCause}
	case len(f.Ports) == 0:
		return Advice{Avoid, "the bond has no ports yet, so their drivers are unknown"}
	case corrupting >= 0:
		return Advice{Leave, f.corruption(f.Ports[corrupting])}
	case trapping >= 0:
		return Advice{Avoid, f.jumboTrap(f.Ports[trapping])}
	case disruptive >= 0:
		return Advice{Avoid, f.remarks(f.Ports[disruptive])}
	case f.ExceedsNativeMTU():
		return Advice{Leave, fmt.Sprintf("an MTU of %d is too large for native XDP with this driver and kernel", f.MTU)}
	default:
		return Advice{Use, f.remarks(f.Ports...)}
	}
}

// ExceedsNativeMTU reports whether the interface's frames are longer than most drivers can give to XDP.
func (f Facts) ExceedsNativeMTU() bool { return f.MTU > maxPageMTU && !f.TakesFrags() }

// remarks quotes the table of drivers.
func (f Facts) remarks(ports ...nic.Port) string {
	var remarks []string
	for _, port := range ports {
		remarks = append(remarks, f.driverOf(port)+" "+port.Driver.Remark)
	}
	return strings.Join(slices.Compact(remarks), ", and ")
}

func (f Facts) corruption(port nic.Port) string {
	return f.driverOf(port) + " can corrupt packets under native XDP on this kernel"
}

func (f Facts) jumboTrap(port nic.Port) string {
	return f.driverOf(port) + " drops jumbo frames under native XDP on this kernel, and then can't leave it"
}

func (f Facts) driverOf(port nic.Port) string {
	subject := "the driver"
	if f.Kind == "bond" {
		subject = "the port driver"
	}
	return strings.TrimSpace(subject + " " + port.Driver.Name)
}

// A Hazard is a lasting harm that only the operator can end.
type Hazard struct{ Cause, Remedy string }

// Hazards lists those of running in a mode.
func (f Facts) Hazards(mode loader.Mode) (hazards []Hazard) {
	if f.Calico && mode != loader.TC {
		hazards = append(hazards, Hazard{calicoCause, "set `attach` to auto or tc, or Felix's xdpEnabled to false"})
	}
	for _, port := range f.Ports {
		if mode == loader.Native && port.Driver.Corrupts() {
			hazards = append(hazards, Hazard{f.corruption(port), "set `attach` to auto or tc"})
		}
		if mode == loader.Native && port.Driver.TrapsJumbo() && f.ExceedsNativeMTU() {
			hazards = append(hazards, Hazard{f.jumboTrap(port), "lower the MTU, set `attach: tc`, and raise the MTU again"})
		}
		if port.LROBreaksForwarding() {
			hazards = append(hazards, Hazard{
				fmt.Sprintf("LRO on %q merges frames into ones too long to forward, which stalls uploads", port.Name),
				"turn it off with `ethtool -K NIC lro off`, or turn IP forwarding on, which does the same",
			})
		}
	}
	return hazards
}
