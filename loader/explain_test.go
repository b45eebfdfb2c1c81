package loader

import (
	"fmt"
	"testing"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"golang.org/x/sys/unix"
)

func TestLoadErrorsNameCauseAndRemedy(t *testing.T) {
	missing := []feature{{"old", func() error { return nil }}, {"bpf_new", func() error { return ebpf.ErrNotSupported }}}
	expectError(t, explainLoadWith(missing, "load", unix.EINVAL), "load: this kernel lacks bpf_new: run Linux 5.15")
	expectError(t, explainLoadWith(missing, "load", fmt.Errorf("map: %w", unix.EPERM)), "does not permit BPF here: run as root")
	expectError(t, explainLoadWith(nil, "load", unix.ENOSYS), "lacks the bpf system call")
	expectError(t, explainLoadWith(nil, "load", unix.ENOMEM), "load: cannot allocate memory")
}

// The verifier refuses with EACCES, which must not be taken for a lack of privileges.
func TestVerifierRefusalIsQuoted(t *testing.T) {
	d, spec := create(t), must(loadSpec())
	spec.Programs[bpfProgXdplbXdp] = &ebpf.ProgramSpec{Type: ebpf.XDP, Instructions: asm.Instructions{asm.Return()}}
	_, err := d.loadProgramOf(spec, variant{name: bpfProgXdplbXdp})
	expectError(t, err, "load program xdplb_xdp: the kernel's verifier refused it; report this")
	expectError(t, err, "R0 !read_ok")
}
