package loader

import (
	"errors"
	"fmt"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"

	"github.com/xdplb/xdplb/loader/table"
)

type pinnedInterfaceLink struct {
	path    string
	ifindex table.Ifindex
	mode    Mode
}

func (at *attacher) pinnedInterfaceLinks() (pins []pinnedInterfaceLink) {
	if at.linkPins == "" {
		return nil
	}
	paths, _ := filepath.Glob(filepath.Join(at.linkPins.links(), "*-*"))
	for _, path := range paths {
		number, mode, _ := strings.Cut(filepath.Base(path), "-")
		if ifindex, err := strconv.Atoi(number); err == nil {
			pins = append(pins, pinnedInterfaceLink{path, table.Ifindex(ifindex), Mode(mode)})
		}
	}
	return pins
}

// PinnedMode returns the mode in which some agent left the dataplane running on an interface, or "".
func (at *attacher) PinnedMode(ifindex table.Ifindex) Mode {
	at.mutex.Lock()
	defer at.mutex.Unlock()

	tc, _ := filterHook{ifindex, inbound}.program()
	for _, pin := range at.pinnedInterfaceLinks() {
		if pin.ifindex != ifindex || pin.mode == egressPin {
			continue
		}
		if id := pinnedProgram(pin.path); id != 0 && pin.mode != TC {
			return pin.mode
		} else if id != 0 {
			tc = id
		}
	}
	// The steering program alone, whose XDP partner was detached, forwards nothing.
	if programName(tc) == bpfProgXdplbTc {
		return TC
	}
	return ""
}

// pinnedProgram returns the ID of the program that a pinned link runs, or 0.
func pinnedProgram(path string) ebpf.ProgramID {
	pinned, err := link.LoadPinnedLink(path, nil)
	if err != nil {
		return 0
	}
	defer pinned.Close()

	info, err := pinned.Info()
	if err != nil || isDefunct(info) {
		return 0
	}
	return info.Program
}

// removePinnedLink detaches first: the kernel frees an unpinned link only some time later.
func removePinnedLink(path string) error {
	pinned, err := link.LoadPinnedLink(path, nil)
	if err != nil {
		return fmt.Errorf("open %s: %w", path, err)
	}
	defer pinned.Close()
	return errors.Join(pinned.Detach(), pinned.Unpin())
}
