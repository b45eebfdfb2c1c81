package compat

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"github.com/google/go-cmp/cmp"
	"github.com/google/nftables"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/xdplb/xdplb/lab/fleet"
	"github.com/xdplb/xdplb/lab/labtest"
	"github.com/xdplb/xdplb/loader"
)

// kernelState is what an agent leaves in a node's kernel, as the kernel itself tells it.
type kernelState struct {
	// Pins has every path among the pins.
	Pins []string
	// Maps and Programs are by the name of the pin.
	Maps       map[string]ebpf.MapID
	Programs   map[string]ebpf.ProgramID
	NFTables   []string
	ARPSysctls map[string]string
	VIPRoutes  []string
}

func (r *rig) kernelState(node *fleet.Node) kernelState {
	r.t.Helper()
	state := kernelState{Maps: map[string]ebpf.MapID{}, Programs: map[string]ebpf.ProgramID{}, ARPSysctls: map[string]string{}}
	labtest.Check(r.t, node.Do(func() error {
		return errors.Join(state.addPins(), state.addNFTables(), state.addARPSysctls(), state.addVIPRoutes())
	}))
	return state
}

func (s *kernelState) addPins() error {
	return filepath.WalkDir(filepath.Dir(string(loader.DefaultPins)), func(path string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		s.Pins = append(s.Pins, path)
		switch filepath.Base(filepath.Dir(path)) {
		case "maps":
			s.Maps[entry.Name()], err = pinnedMapID(path)
		case "links":
			s.Programs[entry.Name()], err = pinnedProgramID(path)
		}
		return err
	})
}

func pinnedMapID(path string) (ebpf.MapID, error) {
	pinned, err := ebpf.LoadPinnedMap(path, nil)
	if err != nil {
		return 0, err
	}
	defer pinned.Close()
	info, err := pinned.Info()
	if err != nil {
		return 0, err
	}
	id, _ := info.ID()
	return id, nil
}

func pinnedProgramID(path string) (ebpf.ProgramID, error) {
	pinned, err := link.LoadPinnedLink(path, nil)
	if err != nil {
		return 0, err
	}
	defer pinned.Close()
	info, err := pinned.Info()
	if err != nil {
		return 0, err
	}
	return info.Program, nil
}

func (s *kernelState) addNFTables() error {
	tables, err := new(nftables.Conn).ListTables()
	for _, table := range tables {
		s.NFTables = append(s.NFTables, fmt.Sprint(table.Family, " ", table.Name))
	}
	slices.Sort(s.NFTables)
	return err
}

func (s *kernelState) addARPSysctls() error {
	paths, err := filepath.Glob("/proc/sys/net/ipv4/conf/*/arp_*")
	errs := []error{err}
	for _, path := range paths {
		value, err := os.ReadFile(path)
		s.ARPSysctls[path], errs = string(value), append(errs, err)
	}
	return errors.Join(errs...)
}

func (s *kernelState) addVIPRoutes() error {
	routes, err := netlink.RouteListFiltered(netlink.FAMILY_ALL, &netlink.Route{Table: unix.RT_TABLE_UNSPEC}, netlink.RT_FILTER_TABLE)
	for _, route := range routes {
		if route.Dst != nil && (route.Dst.IP.Equal(fleet.VIP.AsSlice()) || route.Dst.IP.Equal(fleet.VIP6.AsSlice())) {
			s.VIPRoutes = append(s.VIPRoutes, route.String())
		}
	}
	return err
}

// outline leaves out which kernel objects stand behind the names.
func (s kernelState) outline() kernelState {
	s.Maps, s.Programs = nil, nil
	return s
}

func (r *rig) expectState(node *fleet.Node, when string, got, want kernelState) {
	r.t.Helper()
	if diff := cmp.Diff(want, got); diff != "" {
		r.t.Errorf("the kernel of %s %s (-want +got):\n%s", node.Name(), when, diff)
	}
}

// expectProgramsOnPinnedMaps fails if an attached program has a map of a pinned one's name that is not that map.
func (r *rig) expectProgramsOnPinnedMaps(node *fleet.Node) {
	r.t.Helper()
	state := r.kernelState(node)
	for pin, id := range state.Programs {
		program := labtest.Must(ebpf.NewProgramFromID(id))(r.t)
		used, _ := labtest.Must(program.Info())(r.t).MapIDs()
		labtest.Check(r.t, program.Close())
		for _, usedID := range used {
			usedMap := labtest.Must(ebpf.NewMapFromID(usedID))(r.t)
			name := labtest.Must(usedMap.Info())(r.t).Name
			labtest.Check(r.t, usedMap.Close())
			if pinned, isPinned := state.Maps[name]; isPinned && pinned != usedID {
				r.t.Errorf("on %s, the program at %s uses a %s that is no longer pinned", node.Name(), pin, name)
			}
		}
	}
}
