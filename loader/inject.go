package loader

import (
	"fmt"
	"unsafe"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"golang.org/x/sys/unix"

	"github.com/xdplb/xdplb/loader/table"
)

// SelfTestPort is the source port of the segments with which a node tests its own stack. No host or NAT picks
// it for a client. The dataplane neither walks nor counts one that also has the node's own MAC for its source.
const SelfTestPort = uint16(bpfControlSELF_TEST_PORT)

// UnsteeredPriority is the priority of a UDP socket that the connect hook leaves alone.
const UnsteeredPriority = uint32(bpfPriorityPRIORITY_UNSTEERED)

// An Injector hands frames to this node's stack as if an interface had received them. It attaches nothing.
type Injector struct{ program *ebpf.Program }

// injection is the start of struct __sk_buff, up to the first word that a caller may use as it likes.
type injection struct {
	_    [12]uint32
	Link uint32
}

// NewInjector waits for the verifier.
func NewInjector() (*Injector, error) {
	program, err := ebpf.NewProgram(&ebpf.ProgramSpec{
		Name: "xdplb_inject", Type: ebpf.SchedCLS, License: "Dual BSD/GPL",
		Instructions: asm.Instructions{
			asm.LoadMem(asm.R2, asm.R1, int16(unsafe.Offsetof(injection{}.Link)), asm.Word),
			asm.Mov.Imm(asm.R3, unix.BPF_F_INGRESS),
			asm.FnCloneRedirect.Call(),
			asm.Return(),
		},
	})
	if err != nil {
		return nil, explainLoad("load program xdplb_inject", err)
	}
	return &Injector{program}, nil
}

// Inject has an interface of the calling thread's network namespace receive a frame. Native XDP does not see it.
func (i *Injector) Inject(link table.Ifindex, frame []byte) error {
	result, err := i.program.Run(&ebpf.RunOptions{Data: frame, Context: injection{Link: uint32(link)}})
	if err == nil && result != 0 {
		err = fmt.Errorf("the kernel refuses it with code %d", int32(result))
	}
	if err != nil {
		return fmt.Errorf("inject a frame: %w", err)
	}
	return nil
}

// Close unloads the program.
func (i *Injector) Close() error { return i.program.Close() }
