package loader

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
)

// A linkHook is a hook that takes a BPF link. The link stays open as well as pinned, so that
// losing the pin does not detach it.
type linkHook struct {
	pins   *Pins // the dataplane's, which may be pinned after the hook is made
	name   string
	attach func(*ebpf.Program) (link.Link, error)
	link   link.Link
}

func (at *attacher) newLinkHook(name string, attach func(*ebpf.Program) (link.Link, error)) *linkHook {
	return &linkHook{pins: &at.linkPins, name: name, attach: attach}
}

func (h *linkHook) path() string { return filepath.Join(h.pins.links(), h.name) }

func (h *linkHook) program() (ebpf.ProgramID, error) {
	if h.link == nil && *h.pins != "" {
		pinned, err := link.LoadPinnedLink(h.path(), nil)
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return 0, err
		}
		if err == nil {
			h.link = pinned
		}
	}
	if h.link == nil {
		return 0, nil
	}

	info, err := h.link.Info()
	if err != nil {
		return 0, err
	}
	if isDefunct(info) {
		return 0, h.set(nil)
	}
	return info.Program, nil
}

// isDefunct reports whether a link was detached by force, or what it was attached to is gone.
func isDefunct(info *link.Info) bool {
	switch {
	case info.XDP() != nil:
		return info.XDP().Ifindex == 0
	case info.TCX() != nil:
		return info.TCX().Ifindex == 0
	case info.Cgroup() != nil:
		return info.Cgroup().CgroupId == 0
	default:
		return false
	}
}

func (h *linkHook) set(program *ebpf.Program) error {
	switch {
	case h.link != nil && program != nil:
		return h.link.Update(program)
	case h.link != nil:
		defer h.close()
		return errors.Join(h.link.Detach(), h.link.Unpin())
	case program == nil:
		return nil
	}

	attached, err := h.attach(program)
	if err != nil {
		return err
	}
	h.link = attached
	if err := h.repin(); err != nil {
		return errors.Join(err, h.set(nil))
	}
	return nil
}

func (h *linkHook) repin() error {
	if h.link == nil || *h.pins == "" {
		return nil
	}
	if _, err := os.Lstat(h.path()); err == nil {
		return nil
	}
	if err := os.MkdirAll(h.pins.links(), 0o700); err != nil {
		return err
	}
	// Unpin makes the link forget its pin, without which Pin would do nothing.
	return errors.Join(h.link.Unpin(), h.link.Pin(h.path()))
}

func (h *linkHook) close() {
	if h.link != nil {
		_ = h.link.Close()
		h.link = nil
	}
}
