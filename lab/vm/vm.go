// Package vm runs a script on one of Debian's kernels, in a machine that QEMU emulates. It needs
// neither root nor KVM, but the packages qemu-system-x86, qemu-system-arm, xz-utils and cpio. A guest
// has no disk and no link to the machine's network.
//
// A guest's clock counts its instructions and leaps over idle time. To its programs it is always a
// 1 GHz machine that never stalls, however slow or busy the real one is, so they need no special timeouts.
package vm

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
)

// An Architecture has the name that both Debian and Go give it.
type Architecture string

// The architectures that a guest can have.
const (
	AMD64 Architecture = "amd64"
	ARM64 Architecture = "arm64"
)

// A board is how QEMU emulates an architecture.
type board struct{ emulator, machine, cpu, console string }

var boards = map[Architecture]board{
	AMD64: {"qemu-system-x86_64", "pc", "qemu64,+rdrand", "ttyS0"},
	ARM64: {"qemu-system-aarch64", "virt", "neoverse-n1", "ttyAMA0"},
}

// A Guest describes one boot.
type Guest struct {
	Kernel Kernel
	// Modules are loaded at boot, in order.
	Modules []string
	// OnDemand are modules that are left for the kernel to load when it needs them. It can load no others.
	OnDemand []string
	// Programs are the absolute paths of static programs for the kernel's architecture, which join BusyBox in /bin.
	Programs []string
	// Cables is the number of pairs of virtio NICs, each of which reaches only the other.
	Cables int
	// NearModels gives some cables, by number, another of QEMU's NICs at their near end.
	NearModels map[int]string
	// Script is run by the shell, as root.
	Script string
}

// CableEnds returns the MACs by which a guest finds the two NICs of a cable, counted from 0.
func CableEnds(cable int) (near, far net.HardwareAddr) {
	return net.HardwareAddr{0x02, 0xca, 0xb1, 0xe0, byte(cable), 0}, net.HardwareAddr{0x02, 0xca, 0xb1, 0xe0, byte(cable), 1}
}

// Run boots the guest and returns what its script printed, also with an error.
func (g Guest) Run(ctx context.Context) (printed string, err error) {
	directory, err := os.MkdirTemp("", "xdplb-vm")
	if err != nil {
		return "", err
	}
	defer os.RemoveAll(directory)
	if err := g.writeInitramfs(ctx, filepath.Join(directory, "root"), filepath.Join(directory, "initramfs")); err != nil {
		return "", err
	}

	qemu := exec.CommandContext(ctx, boards[g.Kernel.arch].emulator, g.arguments()...)
	qemu.Dir, qemu.SysProcAttr = directory, &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	_, err = output(qemu)

	// A port's file is missing only if QEMU did not start.
	port := func(name string) string {
		text, _ := os.ReadFile(filepath.Join(directory, name))
		return strings.TrimSpace(string(text))
	}
	switch status := port("status"); {
	case err != nil:
	case status == "":
		err = fmt.Errorf("Linux %s stopped before the script ended", g.Kernel.Release) //nolint:staticcheck // It is a name.
	case status != "0":
		err = fmt.Errorf("the script exited with code %s", status)
	}
	if console := port("console"); err != nil && console != "" {
		err = fmt.Errorf("%w; the kernel's console:\n%s", err, console)
	}
	return port("output"), err
}

const virtioModel = "virtio-net-pci"

// forSpeed turns off work that no test is about.
const forSpeed = "mitigations=off nokaslr cryptomgr.notests rcupdate.rcu_expedited=1"

func (g Guest) arguments() []string {
	board := boards[g.Kernel.arch]
	arguments := []string{
		"-nodefaults", "-no-reboot", "-display", "none", "-m", "2G",
		"-machine", board.machine, "-cpu", board.cpu, "-accel", "tcg", "-icount", "shift=0,sleep=off",
		"-kernel", g.Kernel.image(), "-initrd", "initramfs",
		"-append", "console=" + board.console + " quiet panic=-1 oops=panic " + forSpeed,
		"-serial", "file:console",
		"-device", "virtio-serial-pci",
		"-chardev", "file,id=output,path=output", "-device", "virtconsole,chardev=output",
		"-chardev", "file,id=status,path=status", "-device", "virtconsole,chardev=status",
	}
	for cable := range g.Cables {
		near, far := CableEnds(cable)
		models := []string{cmp.Or(g.NearModels[cable], virtioModel), virtioModel}
		for end, mac := range []net.HardwareAddr{near, far} {
			id := fmt.Sprintf("cable%d-%d", cable, end)
			arguments = append(arguments,
				"-netdev", fmt.Sprintf("hubport,id=%s,hubid=%d", id, cable),
				"-device", fmt.Sprintf("%s,netdev=%s,mac=%s,romfile=", models[end], id, mac))
		}
	}
	return arguments
}
