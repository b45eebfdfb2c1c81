package loader

import (
	"errors"
	"sync"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"

	"github.com/xdplb/xdplb/loader/table"
)

// HaveTCX reports whether tc programs are attached by tcx. Otherwise they need a clsact qdisc.
func HaveTCX() bool { return haveTCX() }

var haveTCX = sync.OnceValue(func() bool {
	const loopback = 1
	_, err := link.QueryPrograms(link.QueryOptions{Target: loopback, Attach: ebpf.AttachTCXIngress})
	return err == nil
})

// A tcxHook is a tc hook since Linux 6.6. Its programs run before all tc filters.
type tcxHook struct {
	*linkHook
	ifindex table.Ifindex
	way     tcDirection
}

func (at *attacher) newTCXHook(name string, ifindex table.Ifindex, way tcDirection) tcxHook {
	attach := func(program *ebpf.Program) (link.Link, error) {
		return link.AttachTCX(link.TCXOptions{Program: program, Interface: int(ifindex), Attach: way.attachType(), Anchor: link.Head()})
	}
	return tcxHook{at.newLinkHook(name, attach), ifindex, way}
}

func (h tcxHook) place() place {
	own, _ := h.program()
	line, err := link.QueryPrograms(link.QueryOptions{Target: int(h.ifindex), Attach: h.way.attachType()})
	if own == 0 || err != nil || len(line.Programs) == 0 || line.Programs[0].ID == own {
		return firstInLine
	}
	return overtaken
}

func (h tcxHook) set(program *ebpf.Program) error {
	if program == nil || h.place() == firstInLine {
		return h.linkHook.set(program)
	}
	// A link can't move, so a new one goes in before the old one comes out.
	ahead, err := h.attach(program)
	if err != nil {
		return err
	}
	// The pin moves first. Detaching takes milliseconds, and an agent that died in them would leave neither link.
	behind := h.link
	h.link = ahead
	return errors.Join(behind.Unpin(), h.repin(), behind.Detach(), behind.Close())
}
