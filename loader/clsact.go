package loader

import (
	"errors"
	"fmt"
	"slices"

	"github.com/cilium/ebpf"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/xdplb/xdplb/loader/rtnetlink"
	"github.com/xdplb/xdplb/loader/table"
)

const (
	filterHandle       = 0x7461
	filterPriority     = 1 // where it is free
	lastFilterPriority = 16
	filterName         = "xdplb"
	// The name also records that xdplb added the qdisc, and should remove it.
	filterNameWithQdisc = "xdplb+clsact"
	// An ingress qdisc has one list of filters for both directions, so the names must differ.
	egressFilterName = "xdplb-egress"
)

// A filterHook is a tc hook of a kernel without tcx, which came with Linux 6.6. A filter
// needs no pin: it stays until it is removed.
type filterHook struct {
	ifindex table.Ifindex
	way     tcDirection
}

func (h filterHook) owns(filter *netlink.BpfFilter) bool {
	if h.way == outbound {
		return filter.Name == egressFilterName
	}
	return filter.Name == filterName || filter.Name == filterNameWithQdisc
}

func (h filterHook) device() netlink.Link {
	return &netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: int(h.ifindex)}}
}

func (h filterHook) qdisc() netlink.Qdisc {
	return &netlink.Clsact{QdiscAttrs: netlink.QdiscAttrs{
		LinkIndex: int(h.ifindex), Handle: netlink.MakeHandle(0xffff, 0), Parent: netlink.HANDLE_CLSACT,
	}}
}

// filters lists the filters in the order in which they run, and xdplb's own among them. It
// has two only while one takes over from the other.
func (h filterHook) filters() (all []netlink.Filter, own []*netlink.BpfFilter, err error) {
	if all, err = netlink.FilterList(h.device(), h.way.filterParent()); err != nil {
		return nil, nil, fmt.Errorf("list tc filters: %w", err)
	}
	// The list has every chain, oldest first, but a packet starts in chain 0.
	all = slices.DeleteFunc(all, func(filter netlink.Filter) bool {
		chain := filter.Attrs().Chain
		return chain != nil && *chain != 0
	})
	for _, filter := range all {
		if bpf, ok := filter.(*netlink.BpfFilter); ok && h.owns(bpf) {
			own = append(own, bpf)
		}
	}
	return all, own, nil
}

func (h filterHook) program() (ebpf.ProgramID, error) {
	_, own, err := h.filters()
	if len(own) == 0 {
		return 0, err
	}
	return ebpf.ProgramID(own[0].Id), nil
}

func (h filterHook) place() place {
	all, own, _ := h.filters()
	if len(own) == 0 {
		return firstInLine
	}
	switch i := slices.Index(all, netlink.Filter(own[0])); {
	case i == 0:
		return firstInLine
	case all[i-1].Attrs().Priority == own[0].Priority:
		return overtaken
	default:
		return stuckBehind
	}
}

func (h filterHook) set(program *ebpf.Program) error {
	_, own, err := h.filters()
	switch {
	case err != nil || program == nil && len(own) == 0:
		return err
	case program == nil:
		return h.remove(own)
	case len(own) > 0:
		return h.replace(program, own)
	case h.way == outbound:
		return h.addEgress(program)
	}

	switch err := netlink.QdiscAdd(h.qdisc()); {
	case errors.Is(err, unix.EEXIST):
		return h.add(program, filterName)
	case err != nil:
		return fmt.Errorf("add clsact qdisc: %w", err)
	}
	if err := h.add(program, filterNameWithQdisc); err != nil {
		return errors.Join(err, netlink.QdiscDel(h.qdisc()))
	}
	return nil
}

// addEgress relies on the qdisc that the ingress filter is on.
func (h filterHook) addEgress(program *ebpf.Program) error {
	qdiscs, err := netlink.QdiscList(h.device())
	if err != nil {
		return fmt.Errorf("list qdiscs: %w", err)
	}
	if !slices.ContainsFunc(qdiscs, func(qdisc netlink.Qdisc) bool { return qdisc.Type() == "clsact" }) {
		return errors.New("the interface has an ingress qdisc, which takes no egress filter: replace it with a clsact qdisc")
	}
	return h.add(program, egressFilterName)
}

// add takes the first priority that it can. Only filters of one kind and protocol can share one.
func (h filterHook) add(program *ebpf.Program, name string) (err error) {
	for priority := uint16(filterPriority); priority <= lastFilterPriority; priority++ {
		if err = h.put(program, name, priority, filterHandle); !errors.Is(err, unix.EINVAL) {
			return err
		}
	}
	return fmt.Errorf("%w (%w)", errFilterClash, err)
}

var errFilterClash = fmt.Errorf("tc filters of other kinds or protocols have every priority up to %d", lastFilterPriority)

func (h filterHook) replace(program *ebpf.Program, own []*netlink.BpfFilter) error {
	current := own[0]
	if err := deleteFilters(own[1:]); err != nil {
		return err
	}
	if h.place() != overtaken {
		return h.put(program, current.Name, current.Priority, current.Handle)
	}
	if err := h.put(program, current.Name, current.Priority, current.Handle^1); err != nil {
		return err
	}
	return deleteFilters(own[:1])
}

// put replaces the filter with that handle, or adds one ahead of all others of its priority.
func (h filterHook) put(program *ebpf.Program, name string, priority uint16, handle uint32) error {
	return netlink.FilterReplace(&netlink.BpfFilter{
		FilterAttrs: netlink.FilterAttrs{
			LinkIndex: int(h.ifindex),
			Parent:    h.way.filterParent(),
			Handle:    handle,
			Priority:  priority,
			Protocol:  unix.ETH_P_ALL,
		},
		Fd:           program.FD(),
		Name:         name,
		DirectAction: true,
	})
}

func deleteFilters(filters []*netlink.BpfFilter) error {
	var errs []error
	for _, filter := range filters {
		filter.Fd = -1 // Or the request would name descriptor 0 as a program.
		errs = append(errs, netlink.FilterDel(filter))
	}
	return errors.Join(errs...)
}

func (h filterHook) remove(own []*netlink.BpfFilter) error {
	if err := deleteFilters(own); err != nil || own[0].Name != filterNameWithQdisc {
		return err
	}
	for _, parent := range []uint32{netlink.HANDLE_MIN_INGRESS, netlink.HANDLE_MIN_EGRESS} {
		if others, err := netlink.FilterList(h.device(), parent); err != nil || len(others) > 0 {
			return err
		}
	}
	return netlink.QdiscDel(h.qdisc())
}

func (filterHook) repin() error { return nil }
func (filterHook) close()       {}

// removeFiltersExcept takes the directions in order. The qdisc goes with the ingress filter, if that is the last.
func removeFiltersExcept(keep []table.Ifindex, ways ...tcDirection) error {
	devices, err := rtnetlink.Links()
	if err != nil {
		return err
	}
	var errs []error
	for _, device := range devices {
		if ifindex := table.Ifindex(device.Attrs().Index); !slices.Contains(keep, ifindex) {
			for _, way := range ways {
				errs = append(errs, filterHook{ifindex, way}.set(nil))
			}
		}
	}
	return errors.Join(errs...)
}
