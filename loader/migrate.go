package loader

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"

	"github.com/xdplb/xdplb/loader/table"
)

// A dataplane moves between the last release's layout and this build's, and the process may die at any
// point of that. The version in the identity map decides which layout is pinned, and changes by one write.
// These hold before and after every step:
//
//   - With the release's version, maps/ is exactly what the release expects.
//   - With this build's, each map is in aside/ if it is there, and otherwise in maps/.
//   - With this build's, no attached program reads the release's tables. With the release's, a program may
//     read either, since both say the same until an agent has replaced all programs.
//
// Exchanging two directories would be simpler, but a BPF filesystem can do that only since Linux 5.16.

// HasReleasedLayout reports whether the last release could adopt the pinned maps as they are.
func (d *Dataplane) HasReleasedLayout() bool { return d.pinnedLayout == releasedSchema().Version }

// conversions returns the ways from the released layout to this build's, and back.
func (d *Dataplane) conversions() (up, down conversion, err error) {
	released := releasedSchema()
	current, err := schemaOf(d.spec, currentLayout)
	return conversion{released, current, pinnedSpecs(d.spec)}, conversion{current, released, released.specs()}, err
}

// openReleasedMaps returns maps of this build's layout, in which those that differ are copies.
func (d *Dataplane) openReleasedMaps() (mapSet, error) {
	up, down, err := d.conversions()
	if err != nil {
		return nil, err
	}
	pinned, err := openPinnedMaps(down.specs, d.pins.maps())
	if err != nil {
		return nil, err
	}
	defer pinned.close()
	return up.run(pinned)
}

// migrate makes the copies of openReleasedMaps the dataplane's own. The programs come first, so that the
// release can still adopt the dataplane if the kernel refuses one.
func (d *Dataplane) migrate() error {
	if d.pins == "" {
		return nil
	}
	if d.pinnedLayout == currentLayout {
		return d.clearAside()
	}
	up, _, err := d.conversions()
	if err != nil {
		return err
	}
	if err := d.replacePrograms(); err != nil {
		return err
	}
	return d.takeSteps(
		d.clearAside,
		d.makeAside,
		func() error { return d.pinCopies(up, d.maps.set(), d.pins.aside()) },
		func() error { return d.setPinnedLayout(currentLayout) },
		d.clearAside,
	)
}

// replacePrograms puts this build's program wherever one of the dataplane's runs, whatever the config
// now says. One that was left would never see another table.
func (d *Dataplane) replacePrograms() error {
	var served []table.Ifindex
	for _, link := range d.Table().Links {
		mode := d.PinnedMode(link.Index)
		if mode == "" {
			continue
		}
		if _, err := d.Attach(link.Index, mode); err != nil {
			return fmt.Errorf("replace the programs on %q: %w", interfaceOf(link.Index).Name, err)
		}
		served = append(served, link.Index)
	}
	if err := d.DetachExcept(served); err != nil {
		return err
	}
	if err := d.replaceConnectHook(); err != nil {
		return fmt.Errorf("replace the connect hook: %w", err)
	}
	return nil
}

// replaceConnectHook needs no cgroup, since it only gives the pinned links other programs.
func (at *attacher) replaceConnectHook() error {
	at.mutex.Lock()
	defer at.mutex.Unlock()

	var changes []change
	defer func() { closePrograms(changes) }()
	for _, p := range slices.Concat(connectPrograms, datagramPrograms) {
		pinned := at.newLinkHook(p.name, nil)
		defer pinned.close()
		running, err := pinned.program()
		if err != nil {
			return err
		}
		if running == 0 {
			continue
		}
		program, err := at.loadProgram(variant{name: p.name})
		if err != nil {
			return err
		}
		changes = append(changes, change{hook: pinned, program: program})
	}
	return at.apply(changes...)
}

// Downgrade pins a dataplane in the last release's layout, for an agent of that release to adopt. The
// attached programs serve on by the same table until that agent replaces them. No agent may be running.
func Downgrade(pins Pins) error {
	d, err := Open(pins)
	if err != nil {
		return err
	}
	return errors.Join(d.downgrade(), d.Close())
}

func (d *Dataplane) downgrade() error {
	if d.HasReleasedLayout() {
		return d.clearAside()
	}
	_, down, err := d.conversions()
	if err != nil {
		return err
	}
	if err := errors.Join(d.detachEgress(), d.stopServingUDP(), d.claims.lowerAcknowledgedFlags()); err != nil {
		return err
	}
	released, err := down.run(d.maps.set())
	if err != nil {
		return err
	}
	defer released.close()

	return d.takeSteps(
		d.clearAside,
		d.makeAside,
		func() error { return d.movePins(down.unshared(d.maps.set()), d.pins.maps(), d.pins.aside()) },
		func() error { return d.pinCopies(down, released, d.pins.maps()) },
		func() error { return d.setPinnedLayout(down.to.Version) },
		d.clearAside,
	)
}

// stopServingUDP takes out what the release would mistake for TCP services, and the programs that it does not know.
func (d *Dataplane) stopServingUDP() error {
	var errs []error
	if t := d.Table(); t.ServesUDP() {
		errs = append(errs, d.Commit(t.WithoutUDP()))
	}
	for _, p := range slices.Backward(datagramPrograms) {
		if err := removePinnedLink(filepath.Join(d.pins.links(), p.name)); !errors.Is(err, fs.ErrNotExist) {
			errs = append(errs, err)
		}
	}
	return errors.Join(errs...)
}

func (d *Dataplane) takeSteps(steps ...func() error) error {
	for _, step := range steps {
		if err := d.beforeStep(); err != nil {
			return err
		}
		if err := step(); err != nil {
			return err
		}
	}
	return nil
}

// unshared returns the names of those maps in a set that the other layout does not use.
func (c conversion) unshared(set mapSet) []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(set)), c.shares)
}

func (d *Dataplane) makeAside() error { return os.Mkdir(d.pins.aside(), 0o700) }

func (d *Dataplane) pinCopies(c conversion, set mapSet, directory string) error {
	for _, name := range c.unshared(set) {
		if err := d.takeSteps(func() error { return pinMap(set[name], filepath.Join(directory, name)) }); err != nil {
			return err
		}
	}
	return nil
}

func (d *Dataplane) movePins(names []string, from, to string) error {
	for _, name := range names {
		if err := d.takeSteps(func() error { return os.Rename(filepath.Join(from, name), filepath.Join(to, name)) }); err != nil {
			return err
		}
	}
	return nil
}

func (d *Dataplane) setPinnedLayout(version uint32) error {
	if err := d.maps.Identity.Put(firstEntry, &bpfIdentity{LayoutVersion: version, Instance: uint64(d.instance)}); err != nil {
		return fmt.Errorf("write identity: %w", err)
	}
	d.pinnedLayout = version
	return nil
}

// clearAside leaves the pinned layout's maps in maps/ and nothing else. It ends a migration in either
// direction, or what is left of one that was cut short.
func (d *Dataplane) clearAside() error {
	aside, err := listNames(d.pins.aside())
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err == nil && d.pinnedLayout == currentLayout {
		err = errors.Join(d.movePins(aside, d.pins.aside(), d.pins.maps()), d.unpinRetiredMaps())
	}
	if err != nil {
		return err
	}
	return os.RemoveAll(d.pins.aside())
}

// unpinRetiredMaps removes the maps that only the released layout has.
func (d *Dataplane) unpinRetiredMaps() error {
	names, err := listNames(d.pins.maps())
	errs := []error{err}
	for _, name := range names {
		if d.maps.byName()[name] == nil {
			errs = append(errs, os.Remove(filepath.Join(d.pins.maps(), name)))
		}
	}
	return errors.Join(errs...)
}

func listNames(directory string) ([]string, error) {
	entries, err := os.ReadDir(directory)
	return each(entries, fs.DirEntry.Name), err
}

func (m *bpfMaps) set() mapSet {
	set := mapSet{}
	for name, field := range m.byName() {
		set[name] = *field
	}
	return set
}
