package host

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/xdplb/xdplb/loader"
	"github.com/xdplb/xdplb/loader/table"
)

// A Ledger keeps the values that sysctls had before xdplb, for longer than an agent lives.
type Ledger interface {
	Sysctls() map[table.Ifindex]loader.ARPSysctls
	SaveSysctls(map[table.Ifindex]loader.ARPSysctls) error
}

// The values of arp_ignore and arp_announce that matter here. Of an interface's own and that of
// "all", the greater one applies.
const (
	answerOwnAddresses   = 1
	answerOwnSubnet      = 2
	answerHostsAddresses = 3 // those on any interface, but not a local route
	answerNothing        = 8
	announceBestAddress  = 2
)

// optionalLedgerEntries leaves room in the ledger for the interfaces that are certain to need it.
const optionalLedgerEntries = 48

// A placement is what is known of where an interface is plugged in.
type placement int

const (
	// elsewhere is off every IPv4 VIP's segment.
	elsewhere placement = iota
	// otherSubnet has other subnets than the VIPs', but may share a switch with them.
	otherSubnet
	// vipSubnet has a VIP on its link, or has no address that would say otherwise.
	vipSubnet
)

func (k *Keeper) place(device Interface) placement {
	place := elsewhere
	for vip, index := range k.vips {
		switch {
		case !vip.Is4():
		case device.Index == index, device.Ethernet && device.OnLink(vip), device.unplaced():
			return vipSubnet
		case device.mayLeadOutside():
			place = otherSubnet
		}
	}
	return place
}

// quieted returns settings under which the kernel treats a local route as no reason to speak ARP for
// it: it neither answers for the VIP, nor names it as the sender of its own requests.
func quieted(current loader.ARPSysctls, ignore int32) loader.ARPSysctls {
	if !slices.Contains([]int32{answerOwnAddresses, answerOwnSubnet, answerHostsAddresses, answerNothing}, current.Ignore) {
		current.Ignore = ignore
	}
	current.Announce = announceBestAddress
	return current
}

// chooseIgnore prefers that an interface answers for its own addresses alone, so that replies under NAT
// and echoes arrive where the dataplane is. But a subnet other than the VIPs' may rely on more.
func (k *Keeper) chooseIgnore(network Network, device Interface) int32 {
	if k.place(device) == otherSubnet && !k.needsStrictness(network, device) && network.reliesOnAnswersOf(device) {
		return answerHostsAddresses
	}
	return answerOwnAddresses
}

// needsStrictness reports whether answerHostsAddresses would override strictARP, or answer for a VIP.
func (k *Keeper) needsStrictness(network Network, device Interface) bool {
	return device.arp.strictHost || slices.ContainsFunc(slices.Collect(maps.Keys(k.vips)), network.bindsService)
}

// setSysctls returns the interfaces whose settings it had to put back.
func (k *Keeper) setSysctls(network Network) (restored []string, err error) {
	for _, device := range network {
		if k.place(device) == elsewhere {
			continue
		}
		again, err := k.quiet(network, device)
		// If it has just been renamed or removed, a newer Network will follow.
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return restored, fmt.Errorf("set arp_ignore and arp_announce of %q, which needs a writable /proc/sys: %w", device.Name, err)
		}
		if again {
			restored = append(restored, fmt.Sprintf("the ARP sysctls of %q", device.Name))
		}
	}
	return restored, nil
}

// quiet sets one interface's sysctls, and reports whether it had done so before.
func (k *Keeper) quiet(network Network, device Interface) (again bool, err error) {
	current, err := readSysctls(device)
	if err != nil {
		return false, err
	}
	saved := k.ledger.Sysctls()
	original, known := saved[device.Index]
	base := current
	if known && current.Ignore == answerHostsAddresses && k.needsStrictness(network, device) {
		base.Ignore = original.Ignore // It may be an earlier choice of xdplb's that no longer holds.
	}
	wanted := quieted(base, k.chooseIgnore(network, device))
	if current == wanted {
		return false, nil
	}

	if !known {
		if len(saved) >= optionalLedgerEntries {
			maps.DeleteFunc(saved, func(index table.Ifindex, _ loader.ARPSysctls) bool { return network.byIndex(index) == nil })
		}
		if len(saved) >= optionalLedgerEntries && k.place(device) == otherSubnet {
			return false, nil
		}
		saved[device.Index] = current
		if err := k.ledger.SaveSysctls(saved); err != nil {
			return false, err
		}
	}
	return known, writeSysctls(device, wanted)
}

func (k *Keeper) restoreOtherSysctls(network Network) error {
	var errs []error
	saved := k.ledger.Sysctls()
	maps.DeleteFunc(saved, func(index table.Ifindex, original loader.ARPSysctls) bool {
		device := network.byIndex(index)
		if device == nil || k.place(*device) != elsewhere {
			return device == nil
		}
		err := writeSysctls(*device, original)
		errs = append(errs, err)
		return err == nil
	})
	return errors.Join(append(errs, k.ledger.SaveSysctls(saved))...)
}

// Preflight returns the error that serving the VIPs would meet, while nothing is changed yet.
func (s Sites) Preflight() error {
	for vip, site := range s {
		if vip.Is4() {
			if err := unix.Access(sysctlPath(site.Interface, "arp_ignore"), unix.W_OK); err != nil {
				return fmt.Errorf("the ARP sysctls of %q can't be set (%w): give xdplb a writable /proc/sys, as a privileged pod has", site.Interface.Name, err)
			}
			continue
		}
		for _, name := range []string{site.Interface.Name, "lo"} {
			if disabled, _ := os.ReadFile(filepath.Join("/proc/sys/net/ipv6/conf", name, "disable_ipv6")); string(disabled) != "0\n" {
				return fmt.Errorf("IPv6 is disabled on %q, and the VIP %s needs it: enable it, or remove the VIP", name, vip)
			}
		}
	}
	return nil
}

func sysctlPath(device Interface, name string) string {
	return filepath.Join("/proc/sys/net/ipv4/conf", device.Name, name)
}

func readSysctl(device Interface, name string) (int32, error) {
	text, err := os.ReadFile(sysctlPath(device, name))
	if err != nil {
		return 0, err
	}
	value, err := strconv.ParseInt(strings.TrimSpace(string(text)), 10, 32)
	return int32(value), err
}

func readSysctls(device Interface) (loader.ARPSysctls, error) {
	ignore, ignoreErr := readSysctl(device, "arp_ignore")
	announce, announceErr := readSysctl(device, "arp_announce")
	return loader.ARPSysctls{Ignore: ignore, Announce: announce}, errors.Join(ignoreErr, announceErr)
}

func writeSysctls(device Interface, values loader.ARPSysctls) error {
	write := func(name string, value int32) error {
		return os.WriteFile(sysctlPath(device, name), strconv.AppendInt(nil, int64(value), 10), 0o644)
	}
	return errors.Join(write("arp_ignore", values.Ignore), write("arp_announce", values.Announce))
}
