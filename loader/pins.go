package loader

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/cilium/ebpf"

	"github.com/xdplb/xdplb/loader/table"
)

// Pins is a directory on a BPF filesystem that holds one dataplane.
type Pins string

// DefaultPins is where the agent keeps its dataplane.
const DefaultPins Pins = "/sys/fs/bpf/xdplb"

func (p Pins) maps() string    { return filepath.Join(string(p), "maps") }
func (p Pins) staging() string { return filepath.Join(string(p), "staging") }
func (p Pins) aside() string   { return filepath.Join(string(p), "aside") }
func (p Pins) links() string   { return filepath.Join(string(p), "links") }

// ErrNoDataplane means that nothing is pinned.
var ErrNoDataplane = errors.New("no dataplane is loaded on this host")

// A LayoutError means that the pinned maps are of a layout that this build does not know.
type LayoutError struct{ Found uint32 }

func (e LayoutError) Error() string {
	return fmt.Sprintf("the running dataplane has map layout %d and this build has layout %d, so it was left alone: "+
		"use the version of xdplb that loaded it, or the next; to go back from a later one, first run its `xdplb downgrade`",
		e.Found, currentLayout)
}

// Open adopts a pinned dataplane, changing nothing in it. If the last release pinned it in another layout,
// the maps that differ are copies until Pin migrates it, so call Pin before any change.
func Open(pins Pins) (*Dataplane, error) {
	identity, err := readIdentity(pins)
	if err != nil {
		return nil, err
	}
	d, err := newDataplane()
	if err != nil {
		return nil, err
	}
	d.pins, d.linkPins = pins, pins
	d.instance, d.pinnedLayout = table.Instance(identity.Instance), identity.LayoutVersion
	if err := d.openMaps(); err != nil {
		return nil, errors.Join(err, d.Close())
	}
	return d, nil
}

// readIdentity relies on nothing but the version's place, which is the same in every layout.
func readIdentity(pins Pins) (identity bpfIdentity, err error) {
	pinned, err := ebpf.LoadPinnedMap(filepath.Join(pins.maps(), bpfMapIdentity), nil)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		// A new dataplane must not be pinned among the remains of an old one.
		if rest, _ := os.ReadDir(pins.maps()); len(rest) > 0 {
			return identity, fmt.Errorf("the pinned map %s is missing: %s", bpfMapIdentity, damageRemedy)
		}
		return identity, ErrNoDataplane
	case errors.Is(err, fs.ErrPermission):
		return identity, fmt.Errorf("no permission to open the dataplane in %s: %s", pins, privilegeRemedy)
	case err != nil:
		return identity, explainLoad("open the dataplane in "+string(pins), err)
	}
	defer pinned.Close()

	value, err := pinned.LookupBytes(firstEntry)
	if err != nil || len(value) < 4 {
		return identity, fmt.Errorf("the dataplane in %s has no readable layout version: %s", pins, damageRemedy)
	}
	if version := binary.LittleEndian.Uint32(value); version != currentLayout && version != releasedSchema().Version {
		return identity, LayoutError{Found: version}
	}
	err = pinned.Lookup(firstEntry, &identity)
	return identity, err
}

const damageRemedy = "run `xdplb cleanup`, which interrupts this node's connections, and start again"

func (d *Dataplane) openMaps() (err error) {
	var opened mapSet
	if d.pinnedLayout == currentLayout {
		opened, err = openPinnedMaps(pinnedSpecs(d.spec), d.pins.aside(), d.pins.maps())
	} else {
		opened, err = d.openReleasedMaps()
	}
	if err != nil {
		return err
	}
	for name, field := range d.maps.byName() {
		*field = opened[name]
	}
	return d.readLive()
}

// openPinnedMaps takes each map from the first of the directories that has it.
func openPinnedMaps(specs map[string]*ebpf.MapSpec, directories ...string) (mapSet, error) {
	opened := mapSet{}
	for name, spec := range specs {
		var err error
		for _, directory := range directories {
			opened[name], err = ebpf.LoadPinnedMap(filepath.Join(directory, name), nil)
			if !errors.Is(err, fs.ErrNotExist) {
				break
			}
		}
		if err == nil {
			err = spec.Compatible(opened[name])
		}
		if err != nil {
			opened.close()
			return nil, fmt.Errorf("the pinned map %s is damaged: %s: %w", name, damageRemedy, err)
		}
	}
	return opened, nil
}

// Pin makes the maps and the attachments, present and future, outlive this process. Called again,
// it puts back pins that were removed.
//
// It migrates a dataplane that was opened in the last release's layout, which replaces every attached
// program. After an error the dataplane serves on, and Open takes it.
func (d *Dataplane) Pin(pins Pins) error {
	d.pinning.Lock()
	defer d.pinning.Unlock()

	found, err := readIdentity(pins)
	if errors.As(err, new(LayoutError)) || err == nil && table.Instance(found.Instance) != d.instance {
		return fmt.Errorf("another dataplane is pinned in %s: stop the other agent, or %s", pins, damageRemedy)
	}
	if err := d.migrate(); err != nil {
		return fmt.Errorf("migrate the dataplane to map layout %d: %w", currentLayout, err)
	}
	if err := d.pinAllMaps(pins); err != nil {
		return fmt.Errorf("pin the dataplane in %s, which must be on a BPF filesystem: %w", pins, err)
	}

	d.pins = pins
	return errors.Join(d.prepareToCommit(), d.pinLinks(pins))
}

func (d *Dataplane) pinAllMaps(pins Pins) error {
	if err := os.MkdirAll(pins.links(), 0o700); err != nil {
		return err
	}
	if _, err := os.Stat(pins.maps()); err == nil {
		return d.pinMaps(pins.maps())
	}

	// The maps appear together or not at all, whenever this process may die.
	err := errors.Join(os.RemoveAll(pins.staging()), os.Mkdir(pins.staging(), 0o700))
	if err == nil {
		err = d.pinMaps(pins.staging())
	}
	if err == nil {
		err = os.Rename(pins.staging(), pins.maps())
	}
	if err != nil {
		return errors.Join(err, os.RemoveAll(pins.staging()))
	}
	return nil
}

func (d *Dataplane) pinMaps(directory string) error {
	present, _ := os.ReadDir(directory) // Pinning reports what is wrong with it.
	missing := d.maps.byName()
	for _, entry := range present {
		delete(missing, entry.Name())
	}
	for name, field := range missing {
		if err := pinMap(*field, filepath.Join(directory, name)); err != nil {
			return err
		}
	}
	return nil
}

func pinMap(m *ebpf.Map, path string) error {
	// A clone has no memory of an earlier pin, which Pin would try to move.
	clone, err := m.Clone()
	if err != nil {
		return err
	}
	return errors.Join(clone.Pin(path), clone.Close())
}

// Remove detaches and deletes a pinned dataplane of any layout. It is no error if there is none.
func Remove(pins Pins) error {
	paths, err := filepath.Glob(filepath.Join(pins.links(), "*"))
	errs := []error{err, removeFiltersExcept(nil, outbound, inbound)}
	for _, path := range paths {
		errs = append(errs, removePinnedLink(path))
	}
	return errors.Join(append(errs, os.RemoveAll(string(pins)))...)
}
