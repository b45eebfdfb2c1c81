package loader

import (
	"errors"
	"fmt"
	"slices"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"

	"github.com/xdplb/xdplb/internal/nic"
	"github.com/xdplb/xdplb/loader/table"
)

// A Mode is where on an interface's receive path the dataplane runs.
type Mode string

// The modes, fastest first.
const (
	Native  Mode = "native"  // XDP, in the driver
	TC      Mode = "tc"      // the traffic control ingress hook
	Generic Mode = "generic" // XDP, emulated by the stack
)

// An attachment is the dataplane's presence on one interface. The tc hook is in use in every mode:
// under XDP it runs the program that steers connections to listeners on other ports.
type attachment struct {
	ifindex table.Ifindex
	xdp     map[Mode]hook
	tcLine
	egress egress

	mode    Mode // empty until this process has attached its programs
	entry   int  // of the table's links, which those programs were loaded for
	running []attachedProgram
}

func (at *attacher) attachmentOn(ifindex table.Ifindex) *attachment {
	if a := at.interfaces[ifindex]; a != nil {
		return a
	}
	pinName := func(mode Mode) string { return fmt.Sprintf("%d-%s", ifindex, mode) }
	xdp := func(mode Mode, flags link.XDPAttachFlags) hook {
		return at.newLinkHook(pinName(mode), func(program *ebpf.Program) (link.Link, error) {
			return link.AttachXDP(link.XDPOptions{Program: program, Interface: int(ifindex), Flags: flags})
		})
	}

	a := &attachment{
		ifindex: ifindex,
		xdp:     map[Mode]hook{Native: xdp(Native, link.XDPDriverMode), Generic: xdp(Generic, link.XDPGenericMode)},
		tcLine:  at.newTCLine(pinName(TC), ifindex, inbound),
		egress:  egress{tcLine: at.newTCLine(pinName(egressPin), ifindex, outbound)},
	}
	at.interfaces[ifindex] = a
	return a
}

// Attach runs this build's programs on an interface that the table lists, in place of any earlier
// ones and with no gap between them. An XDP program that is identical to this build's stays. After an
// error, whatever ran there before still does.
//
// Called again, it repairs an attachment that was removed, replaced or overtaken, and reports whether
// it had to act.
func (at *attacher) Attach(ifindex table.Ifindex, mode Mode) (changed bool, err error) {
	if mode != Native && mode != TC && mode != Generic {
		return false, fmt.Errorf("%q is not a way to attach: use %s, %s or %s", mode, Native, TC, Generic)
	}
	at.mutex.Lock()
	defer at.mutex.Unlock()

	entry, err := at.entryOf(ifindex)
	if err != nil {
		return false, err
	}
	a := at.attachmentOn(ifindex)
	if a.mode == mode && a.entry == entry && intact(a.running) && !a.mayRetake() {
		return false, repinAll(a.running)
	}

	changes, err := at.changesTo(mode, a, entry)
	defer closePrograms(changes)
	if err != nil {
		return false, err
	}
	// Commits went on while the verifier ran, and a program for the wrong entry would speak for another interface.
	if at.links().index(ifindex) != entry {
		return false, fmt.Errorf("interface %d left the table while its programs were loading", ifindex)
	}
	running, err := at.install(changes)
	if err != nil {
		return false, explainAttach(ifindex, mode, err)
	}
	a.mode, a.entry, a.running = mode, entry, running
	return true, nil
}

// An Intent is a call to Attach that is to come.
type Intent struct {
	Interface table.Ifindex
	Mode      Mode
}

// PrepareAttach returns the slow part of those calls, for interfaces that the table need not list yet.
// PrepareAttach itself waits for nothing. What it returns leaves a failure for Attach to report.
func (at *attacher) PrepareAttach(intents []Intent) func() {
	present := at.links()
	listed := slices.DeleteFunc(slices.Clone(present), func(ifindex table.Ifindex) bool { return ifindex == 0 })
	for _, intent := range intents {
		if !slices.Contains(listed, intent.Interface) {
			listed = append(listed, intent.Interface)
		}
	}
	links, err := present.next("interfaces", listed, 0)
	if err != nil {
		return func() {}
	}

	intents = slices.Clone(intents)
	return func() {
		for _, wanted := range at.variantsFor(intents, links) {
			program, _ := at.loadProgram(wanted)
			_ = program.Close()
		}
	}
}

// variantsFor returns the programs that the intents will need once the table has those links.
func (at *attacher) variantsFor(intents []Intent, links placement[table.Ifindex]) (variants []variant) {
	at.mutex.Lock()
	defer at.mutex.Unlock()

	for _, intent := range intents {
		a := at.attachmentOn(intent.Interface)
		for _, s := range a.stepsTo(intent.Mode) {
			if s.program != "" {
				variants = append(variants, a.variantOf(s.program, intent.Mode, links.index(intent.Interface)))
			}
		}
	}
	return variants
}

// Preceded reports whether another's tc program runs before the dataplane's, and so can keep traffic from it.
func (at *attacher) Preceded(ifindex table.Ifindex) bool {
	at.mutex.Lock()
	defer at.mutex.Unlock()

	a := at.interfaces[ifindex]
	return a != nil && a.tc.place() != firstInLine
}

// A step names the program that a hook gets, or none.
type step struct {
	hook    hook
	program string
}

// stepsTo orders the way to a mode. Native and generic XDP exclude each other, so tc carries the
// traffic between them. A packet that meets the dataplane at both hooks gets the same verdict twice.
func (a *attachment) stepsTo(mode Mode) (steps []step) {
	if mode == TC {
		return []step{{a.tc, bpfProgXdplbTc}, {hook: a.xdp[Native]}, {hook: a.xdp[Generic]}}
	}
	other := a.xdp[Native]
	if mode == Native {
		other = a.xdp[Generic]
	}
	if id, _ := other.program(); id != 0 {
		steps = []step{{a.tc, bpfProgXdplbTc}, {hook: other}}
	}
	return append(steps, step{a.xdp[mode], bpfProgXdplbXdp}, step{a.tc, bpfProgXdplbSteer})
}

func (a *attachment) variantOf(program string, mode Mode, entry int) variant {
	wanted := variant{name: program, link: entry, underGenericXDP: mode == Generic}
	if mode == Native && program == bpfProgXdplbXdp {
		// An interface that can't be read is gone, which attaching will report.
		device, _ := nic.Read(a.ifindex)
		wanted.frags = device.TakesFrags()
	}
	return wanted
}

// changesTo loads the programs for the steps to a mode. The caller must close them, also after an error.
func (at *attacher) changesTo(mode Mode, a *attachment, entry int) (changes []change, err error) {
	for _, s := range a.stepsTo(mode) {
		c := change{hook: s.hook}
		if s.program != "" {
			if c.program, err = at.programFor(s.hook, a.variantOf(s.program, mode, entry)); err != nil {
				break
			}
		}
		changes = append(changes, c)
	}
	return changes, err
}

// programFor returns the program to put on a hook.
func (at *attacher) programFor(h hook, wanted variant) (*ebpf.Program, error) {
	program, err := at.loadProgram(wanted)
	if err != nil {
		return nil, err
	}
	if wanted.name == bpfProgXdplbXdp {
		return at.preferRunning(h, wanted, program)
	}

	// To get ahead on tcx is to join the line anew, where no program can be twice.
	tcx, isTCX := h.(tcxHook)
	if !isTCX || tcx.place() == firstInLine {
		return program, nil
	}
	running, _ := tcx.program()
	if id, err := idOf(program); err == nil && id != running {
		return program, nil
	}
	_ = program.Close()
	return at.loadAfresh(wanted)
}

// preferRunning exchanges a program for the one on the hook, if they are identical. The kernel does
// not call the driver when a link is updated to the program that it has.
func (at *attacher) preferRunning(h hook, kind variant, loaded *ebpf.Program) (*ebpf.Program, error) {
	running, err := openProgramOn(h)
	if err != nil || running == nil || !areIdentical(running, loaded) {
		_ = running.Close()
		return loaded, err
	}
	_ = loaded.Close()
	defer at.cache.keep(kind, running)
	return running.Clone()
}

func (a *attachment) close() {
	a.tc.close()
	a.egress.tc.close()
	for _, h := range a.xdp {
		h.close()
	}
}

// DetachExcept takes the dataplane off every other interface, whichever agent attached it. Call it
// before committing a table that leaves an interface out, whose entry may then go to another.
func (at *attacher) DetachExcept(keep []table.Ifindex) error {
	at.mutex.Lock()
	defer at.mutex.Unlock()

	errs := []error{removeFiltersExcept(keep, outbound, inbound)}
	for ifindex, a := range at.interfaces {
		if !slices.Contains(keep, ifindex) {
			errs = append(errs, a.egress.detach(), a.tc.set(nil), a.xdp[Native].set(nil), a.xdp[Generic].set(nil))
			a.close()
			delete(at.interfaces, ifindex)
		}
	}
	for _, pin := range at.pinnedInterfaceLinks() {
		if !slices.Contains(keep, pin.ifindex) {
			errs = append(errs, removePinnedLink(pin.path))
		}
	}
	return errors.Join(errs...)
}
