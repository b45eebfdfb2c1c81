package loader

import (
	"errors"
	"fmt"

	"github.com/xdplb/xdplb/loader/table"
)

// egressPin ends the name of the egress program's link, where the others have their Mode.
const egressPin = "egress"

// SetEgress runs the program that fits this node's replies to a tunnel on an interface that the table lists,
// or takes it off. Called again, it repairs as Attach does, and reports whether it had to.
func (at *attacher) SetEgress(ifindex table.Ifindex, wanted bool) (repaired bool, err error) {
	at.mutex.Lock()
	defer at.mutex.Unlock()

	entry, err := at.entryOf(ifindex)
	if err != nil {
		return false, err
	}
	e := &at.attachmentOn(ifindex).egress
	if !wanted {
		return false, e.detach()
	}
	wasAttached := len(e.running) > 0 && e.entry == entry
	if wasAttached && intact(e.running) && !e.mayRetake() {
		return false, repinAll(e.running)
	}

	program, err := at.programFor(e.tc, variant{name: bpfProgXdplbEgress, link: entry})
	if err != nil {
		return false, err
	}
	defer program.Close()
	running, err := at.install([]change{{e.tc, program}})
	if err != nil {
		return false, explainAttach(ifindex, TC, err)
	}
	e.entry, e.running = entry, running
	return wasAttached, nil
}

// An egress is the dataplane's presence on an interface's way out.
type egress struct {
	tcLine
	entry   int
	running []attachedProgram
}

func (e *egress) detach() error {
	e.running = nil
	if _, err := e.tc.program(); err != nil { // This opens an earlier agent's link.
		return err
	}
	return e.tc.set(nil)
}

// detachEgress takes the program off every interface, whichever agent attached it.
func (at *attacher) detachEgress() error {
	at.mutex.Lock()
	defer at.mutex.Unlock()

	errs := []error{removeFiltersExcept(nil, outbound)}
	for _, pin := range at.pinnedInterfaceLinks() {
		if pin.mode == egressPin {
			errs = append(errs, removePinnedLink(pin.path))
		}
	}
	if err := errors.Join(errs...); err != nil {
		return fmt.Errorf("detach the egress program: %w", err)
	}
	return nil
}
