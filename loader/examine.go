package loader

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"github.com/vishvananda/netlink"

	"github.com/xdplb/xdplb/loader/table"
)

// ownProgramPrefix starts the name of every program of every version.
const ownProgramPrefix = "xdplb_"

// Rehearse has the kernel verify every program, against maps of its own. It attaches and pins nothing.
func Rehearse() error {
	d, err := Create()
	if err != nil {
		return err
	}
	defer d.Close()

	spec, err := loadSpec()
	if err != nil {
		return err
	}
	for _, name := range slices.Sorted(maps.Keys(spec.Programs)) {
		program, err := d.loadProgram(variant{name: name})
		if err != nil {
			return err
		}
		_ = program.Close()
	}
	return nil
}

// A ForeignProgram is other software's program or filter on an interface's receive path.
type ForeignProgram struct {
	// XDP is false for one on the tc hook.
	XDP bool
	// Name is as its owner chose it, and not safe to print.
	Name string
	// ID is 0 for a tc filter that is no BPF program.
	ID uint32
	// Ahead says that it sees packets before the dataplane does, or would.
	Ahead bool
}

// ForeignPrograms lists them in the order in which they run.
func ForeignPrograms(ifindex table.Ifindex) ([]ForeignProgram, error) {
	device, err := netlink.LinkByIndex(int(ifindex))
	if err != nil {
		return nil, fmt.Errorf("read the interface: %w", err)
	}
	var found []ForeignProgram
	if xdp := device.Attrs().Xdp; xdp != nil && xdp.Attached {
		found = append(found, ForeignProgram{XDP: true, Name: programName(ebpf.ProgramID(xdp.ProgId)), ID: xdp.ProgId, Ahead: true})
	}
	links, linksErr := tcxPrograms(ifindex)
	filters, filtersErr := ingressFilters(ifindex)
	return slices.DeleteFunc(slices.Concat(found, links, filters), ForeignProgram.isOwn), errors.Join(linksErr, filtersErr)
}

func (p ForeignProgram) isOwn() bool { return strings.HasPrefix(p.Name, ownProgramPrefix) }

func tcxPrograms(ifindex table.Ifindex) (programs []ForeignProgram, err error) {
	if !haveTCX() {
		return nil, nil
	}
	attached, err := link.QueryPrograms(link.QueryOptions{Target: int(ifindex), Attach: ebpf.AttachTCXIngress})
	if err != nil {
		return nil, fmt.Errorf("list tcx programs: %w", err)
	}
	for _, program := range attached.Programs {
		programs = append(programs, ForeignProgram{Name: programName(program.ID), ID: uint32(program.ID)})
	}
	// A dataplane that is not there yet will go to the head.
	for i := range slices.IndexFunc(programs, ForeignProgram.isOwn) {
		programs[i].Ahead = true
	}
	return programs, nil
}

func ingressFilters(ifindex table.Ifindex) (programs []ForeignProgram, err error) {
	filters, _, err := filterHook{ifindex, inbound}.filters()
	if err != nil {
		return nil, err
	}
	for _, filter := range filters {
		program := ForeignProgram{Name: filter.Type(), Ahead: !haveTCX() && filter.Attrs().Priority <= filterPriority}
		if bpf, ok := filter.(*netlink.BpfFilter); ok {
			program.Name, program.ID = programName(ebpf.ProgramID(bpf.Id)), uint32(bpf.Id)
		}
		programs = append(programs, program)
	}
	return programs, nil
}
