package vm

import (
	"context"
	"debug/elf"
	_ "embed"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
)

//go:embed init.sh
var initScript []byte

// writeInitramfs packs the guest's whole file system. It lays the files out in an empty directory.
func (g Guest) writeInitramfs(ctx context.Context, root, archive string) error {
	atBoot := append([]string{"virtio_pci", "virtio_console", "virtio_net"}, g.Modules...)
	modules, err := g.Kernel.modules(ctx, slices.Concat(atBoot, g.OnDemand))
	if err != nil {
		return err
	}

	names := []string{"bin", "modules"}
	errs := []error{os.MkdirAll(filepath.Join(root, "bin"), 0o755), os.Mkdir(filepath.Join(root, "modules"), 0o755)}
	add := func(name string) string {
		names = append(names, name)
		return filepath.Join(root, name)
	}
	isBuiltIn := func(name string) bool { return modules[moduleName(name)].object == nil }
	atBoot = slices.DeleteFunc(atBoot, isBuiltIn)
	errs = append(errs,
		os.WriteFile(add("init"), initScript, 0o755),
		os.WriteFile(add("script"), []byte(g.Script), 0o644),
		os.WriteFile(add("modules/at-boot"), []byte(strings.Join(atBoot, " ")), 0o644),
		os.WriteFile(add("modules/modules.dep"), modules.dependencyIndex(), 0o644),
		os.WriteFile(add("modules/modules.alias"), modules.aliasIndex(), 0o644),
	)
	for name, m := range modules {
		errs = append(errs, os.WriteFile(add("modules/"+name+".ko"), m.object, 0o644))
	}
	for _, program := range append([]string{g.Kernel.busybox()}, g.Programs...) {
		errs = append(errs, checkStatic(program), os.Symlink(program, add("bin/"+filepath.Base(program))))
	}
	if err := errors.Join(errs...); err != nil {
		return err
	}

	pack := exec.CommandContext(ctx, "cpio", "--create", "--format=newc", "--dereference", "--owner=0:0", "--file="+archive)
	pack.Dir, pack.Stdin = root, strings.NewReader(strings.Join(names, "\n"))
	_, err = output(pack)
	return err
}

func checkStatic(program string) error {
	file, err := elf.Open(program)
	if err != nil {
		return err
	}
	defer file.Close()
	if slices.ContainsFunc(file.Progs, func(p *elf.Prog) bool { return p.Type == elf.PT_INTERP }) {
		return fmt.Errorf("%s needs shared libraries, and a guest has none: use a static build", program)
	}
	return nil
}
