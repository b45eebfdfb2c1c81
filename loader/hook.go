package loader

import (
	"errors"
	"slices"

	"github.com/cilium/ebpf"
)

// A hook is a place in the kernel where one of the dataplane's programs can run.
type hook interface {
	// program returns the ID of the program that runs there, or 0.
	program() (ebpf.ProgramID, error)
	// set attaches a program, swaps it atomically for the one there, or detaches if it is nil.
	set(*ebpf.Program) error
	// repin puts back a pin that was removed.
	repin() error
	close()
}

// A sharedHook runs several programs in a line. Its set also gets ahead of those that have overtaken.
type sharedHook interface {
	hook
	place() place
}

// A place is where the dataplane's program is in a line.
type place int

const (
	firstInLine place = iota // or absent
	overtaken                // behind one that it can get ahead of
	stuckBehind              // behind only such as it can't
)

// openProgramOn returns the program that runs on a hook, or nil. The caller must close it.
func openProgramOn(h hook) (*ebpf.Program, error) {
	id, err := h.program()
	if id == 0 {
		return nil, err
	}
	return ebpf.NewProgramFromID(id)
}

// A change puts a program, or none, on a hook.
type change struct {
	hook    hook
	program *ebpf.Program
}

// apply makes the changes in order. If one fails, it undoes those before it in reverse.
func (at *attacher) apply(changes ...change) error {
	if len(changes) == 0 {
		return nil
	}
	next := changes[0]

	previous, err := openProgramOn(next.hook)
	if err != nil {
		return err
	}
	defer previous.Close()

	if err := at.beforeStep(); err != nil {
		return err
	}
	if err := next.hook.set(next.program); err != nil {
		return err
	}
	if err := at.apply(changes[1:]...); err != nil {
		return errors.Join(err, next.hook.set(previous))
	}
	return nil
}

// An attachedProgram is one that this process put on a hook. The hook keeps it loaded.
type attachedProgram struct {
	hook    hook
	program ebpf.ProgramID
}

// attachedAfter returns what runs once the changes are made.
func attachedAfter(changes []change) (running []attachedProgram, err error) {
	for _, c := range changes {
		running = slices.DeleteFunc(running, func(earlier attachedProgram) bool { return earlier.hook == c.hook })
		if c.program == nil {
			continue
		}
		id, err := idOf(c.program)
		if err != nil {
			return nil, err
		}
		running = append(running, attachedProgram{c.hook, id})
	}
	return running, nil
}

// install applies the changes, and returns what then runs.
func (at *attacher) install(changes []change) ([]attachedProgram, error) {
	running, err := attachedAfter(changes)
	if err != nil {
		return nil, err
	}
	return running, at.apply(changes...)
}

func intact(running []attachedProgram) bool {
	return !slices.ContainsFunc(running, func(p attachedProgram) bool {
		id, err := p.hook.program()
		return err != nil || id != p.program
	})
}

func repinAll(running []attachedProgram) error {
	var errs []error
	for _, p := range running {
		errs = append(errs, p.hook.repin())
	}
	return errors.Join(errs...)
}

func closePrograms(changes []change) {
	for _, c := range changes {
		_ = c.program.Close()
	}
}
