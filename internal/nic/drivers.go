package nic

import (
	"slices"

	"github.com/xdplb/xdplb/internal/kernel"
)

// runningKernel is for tests to replace.
var runningKernel = kernel.Running

// A Driver is what is known of a NIC driver from its source.
type Driver struct {
	// Name is as `ethtool -i` prints it.
	Name string
	// Harmless says that native XDP comes and goes without a reset of the NIC or a loss of its link.
	Harmless bool
	// Remark says how it takes native XDP, as a sentence whose subject is the driver.
	Remark string

	// fragsSince is the first kernel on which it gives XDP a jumbo frame in several buffers, with the
	// headers in the first. It is zero if there is none.
	fragsSince kernel.Version
	// corruptsOn has the kernels on which its XDP code damages packets.
	corruptsOn []kernel.Range
	// trapsJumboOn has the kernels on which it accepts a jumbo MTU under native XDP, then drops the long
	// frames, and refuses even to let the program go.
	trapsJumboOn []kernel.Range
	// splitsLRO says that a frame which its LRO has merged is split again when it is sent on.
	splitsLRO bool
}

// drivers is the table in docs/attaching.md, which a test compares with it.
var drivers = []Driver{
	{Name: "ice", Harmless: true, Remark: "only restarts its queues for native XDP", fragsSince: kernel.Version{6, 3}},
	// Given xdp.frags and a jumbo MTU, it leaves the first buffer empty, and a program sees no headers.
	{Name: "mlx5_core", Harmless: true, Remark: "only restarts its queues for native XDP", splitsLRO: true},
	{
		Name: "virtio_net", Harmless: true, Remark: "only pauses its queues for native XDP", fragsSince: kernel.Version{6, 3},
		trapsJumboOn: []kernel.Range{{Before: kernel.Version{6, 3}}},
	},

	{Name: "bnxt_en", Remark: "resets the NIC for every change of XDP program", fragsSince: kernel.Version{5, 19}},
	{Name: "ena", Remark: "restarts the NIC when native XDP comes or goes"},
	{Name: "hv_netvsc", Remark: "refuses native XDP while LRO is on, as it is by default"},
	{Name: "i40e", Remark: "resets the NIC when native XDP comes or goes", fragsSince: kernel.Version{6, 4}},
	{Name: "igb", Remark: "drops the link when native XDP comes or goes"},
	{Name: "igc", Remark: "drops the link when native XDP comes or goes"},
	{Name: "ixgbe", Remark: "drops the link when native XDP comes or goes", splitsLRO: true},
	{Name: "qede", Remark: "resets the NIC for every change of XDP program"},
	{Name: "veth", Remark: "loses what native XDP sends unless its peer is set up for it", fragsSince: kernel.Version{5, 18}},
	{
		Name: "vmxnet3", Remark: "resets the NIC when native XDP comes or goes", splitsLRO: true,
		// 6.12.26 has the last fix, from the time when 6.15 was being made.
		corruptsOn: []kernel.Range{{Before: kernel.Version{6, 12, 26}}, {From: kernel.Version{6, 13}, Before: kernel.Version{6, 15}}},
	},
}

// LookupDriver assumes the worst of a driver that is not in the table.
func LookupDriver(name string) Driver {
	i := slices.IndexFunc(drivers, func(d Driver) bool { return d.Name == name })
	if i < 0 {
		return Driver{Name: name, Remark: "is not known to take native XDP without harm"}
	}
	return drivers[i]
}

// Corrupts reports whether its native XDP damages packets on the running kernel.
func (d Driver) Corrupts() bool { return runsOneOf(d.corruptsOn) }

// TrapsJumbo reports whether, on the running kernel, a jumbo MTU breaks its native XDP beyond detaching.
func (d Driver) TrapsJumbo() bool { return runsOneOf(d.trapsJumboOn) }

func runsOneOf(kernels []kernel.Range) bool {
	return slices.ContainsFunc(kernels, func(r kernel.Range) bool { return r.Contains(runningKernel()) })
}

func (d Driver) takesFrags() bool {
	return d.fragsSince != kernel.Version{} && !runningKernel().Before(d.fragsSince)
}
