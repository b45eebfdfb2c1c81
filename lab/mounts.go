package lab

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// CgroupLayout says where a host has cgroup2 mounted. The root of that mount is
// always the host's own cgroup, never the machine's.
type CgroupLayout int

const (
	// CgroupV2 mounts cgroup2 at /sys/fs/cgroup.
	CgroupV2 CgroupLayout = iota
	// CgroupHybrid mounts it at /sys/fs/cgroup/unified, under a tmpfs.
	CgroupHybrid
	// CgroupNone mounts none. A process that mounts its own gets the host's cgroup.
	CgroupNone
)

// newDisk returns the mount namespace that each boot of a host starts from.
// It holds what survives a power cut: a private /etc and /var/lib, layered in memory over the machine's, and its volume.
func newDisk(hostname, volume string) (disk namespace, err error) {
	err = onDisposableThread(func() error {
		err := sequence(
			func() error { return unshare(unix.CLONE_NEWNS) },
			func() error { return makePrivate("/") }, // before all else, or the rest would reach the machine
			dropMachineMounts,
			func() error { return overlay("/etc") },
			func() error { return overlay("/var/lib") },
			func() error { return os.RemoveAll("/var/lib/xdplb") },
			func() error { return populateEtc(hostname) },
		)
		if err == nil && volume != "" {
			err = mount("tmpfs", volume, "mode=755")
		}
		if err == nil {
			disk, err = currentNamespace(mountNamespace)
		}
		return err
	})
	return disk, err
}

// dropMachineMounts unmounts all that describes the machine's kernel objects, wherever it is.
func dropMachineMounts() error {
	unwanted := []string{"sysfs", "cgroup", "cgroup2", "bpf", "nsfs"}
	unescape := strings.NewReplacer(`\040`, " ", `\011`, "\t", `\012`, "\n", `\134`, `\`)
	for {
		table, err := os.ReadFile("/proc/thread-self/mounts")
		if err != nil {
			return err
		}
		var target string
		for line := range strings.Lines(string(table)) {
			if fields := strings.Split(line, " "); len(fields) > 2 && slices.Contains(unwanted, fields[2]) {
				target = unescape.Replace(fields[1])
				break
			}
		}
		if target == "" {
			return nil
		}
		// Detaching takes the mounts below with it, hence the fresh table each time.
		if err := unix.Unmount(target, unix.MNT_DETACH); err != nil {
			return fmt.Errorf("hide the machine's %s: %w", target, err)
		}
	}
}

func overlay(directory string) error {
	return sequence(
		func() error { return mount("tmpfs", "/run", "mode=755") },
		func() error { return os.Mkdir("/run/upper", 0o755) },
		func() error { return os.Chmod("/run/upper", 0o755) }, // the directory's mode, whatever the umask
		func() error { return os.Mkdir("/run/work", 0o755) },
		func() error {
			return mount("overlay", directory, "lowerdir="+directory+",upperdir=/run/upper,workdir=/run/work")
		},
		func() error { return unix.Unmount("/run", unix.MNT_DETACH) },
	)
}

func populateEtc(hostname string) error {
	files := map[string]string{
		"/etc/hostname":    hostname + "\n",
		"/etc/hosts":       "127.0.0.1 localhost\n::1 localhost\n",
		"/etc/resolv.conf": "nameserver 127.0.0.1\n", // an unknown name fails at once
	}
	for path, content := range files {
		if err := replaceFile(path, []byte(content), 0o644); err != nil {
			return err
		}
	}
	if err := os.RemoveAll("/etc/xdplb"); err != nil {
		return err
	}
	return os.Mkdir("/etc/xdplb", 0o755)
}

// mountVolatile mounts what a power cut loses. cgroupTree is a detached mount of the host's cgroup.
func mountVolatile(layout CgroupLayout, cgroupTree int) error {
	err := sequence(
		func() error { return mount("tmpfs", "/run", "mode=755") },
		func() error { return mount("sysfs", "/sys", "") },
	)
	if err != nil || layout == CgroupNone {
		return err
	}
	target := cgroupMount
	if layout == CgroupHybrid {
		target = hybridCgroupMount
		if err := mount("tmpfs", cgroupMount, "mode=755"); err != nil {
			return err
		}
		if err := os.Mkdir(target, 0o755); err != nil {
			return err
		}
	}
	// A bind mount, because mounting cgroup2 anew would reset the machine's options for it.
	if err := unix.MoveMount(cgroupTree, "", unix.AT_FDCWD, target, unix.MOVE_MOUNT_F_EMPTY_PATH); err != nil {
		return fmt.Errorf("mount the host's cgroup at %s: %w", target, err)
	}
	return makePrivate(target)
}

func mount(fstype, target, options string) error {
	if err := unix.Mount(fstype, target, fstype, 0, options); err != nil {
		return fmt.Errorf("mount %s at %s: %w", fstype, target, err)
	}
	return nil
}

func makePrivate(target string) error {
	if err := unix.Mount("", target, "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
		return fmt.Errorf("make %s private: %w", target, err)
	}
	return nil
}

// replaceFile writes path atomically, creating its directory if need be.
func replaceFile(path string, data []byte, mode os.FileMode) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	staged, err := os.CreateTemp(filepath.Dir(path), ".staged-")
	if err != nil {
		return err
	}
	err = sequence(
		staged.Close,
		func() error { return os.WriteFile(staged.Name(), data, mode) },
		func() error { return os.Chmod(staged.Name(), mode) },
		func() error { return os.Rename(staged.Name(), path) },
	)
	if err != nil {
		_ = os.Remove(staged.Name()) // the first error is the one that matters
	}
	return err
}
