package supervisor

import (
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/xdplb/xdplb/control/printable"
	"github.com/xdplb/xdplb/lab/labtest"
)

const logs = "/var/log/pods/kube-system_xdplb-cp1_0123/xdplb/"

// A file is written a second after the one before it. Content that starts with -> makes a link.
type file struct{ path, content string }

var (
	pod            = []file{{podPath, ""}, {"/proc/self/ns/net", "->net:[1]"}}
	podWithKubelet = append(pod[:2:2], file{"/proc/7/comm", "kubelet\n"}, file{"/proc/7/ns/net", "->net:[1]"})
)

func logged(lines ...string) string {
	const prefix = "2027-01-01T10:00:00.000000000Z stderr F "
	return prefix + strings.Join(lines, "\n"+prefix) + "\n"
}

func hostWith(t *testing.T, files []file, outputs map[string]string) host {
	h := host{root: t.TempDir(), run: func(_ context.Context, program string, _ ...string) ([]byte, error) {
		if output, installed := outputs[program]; installed {
			return []byte(output), nil
		}
		return nil, exec.ErrNotFound
	}}
	for i, f := range files {
		path := h.path(f.path)
		labtest.Check(t, os.MkdirAll(filepath.Dir(path), 0o700))
		if target, isLink := strings.CutPrefix(f.content, "->"); isLink {
			labtest.Check(t, os.Symlink(target, path))
			continue
		}
		labtest.Check(t, os.WriteFile(path, []byte(f.content), 0o600))
		labtest.Check(t, os.Chtimes(path, time.Time{}, time.Unix(int64(1+i), 0)))
	}
	return h
}

func TestAnAbsenceSaysTheStateAndWhereTheLogIs(t *testing.T) {
	const exited = `{"containers": [{"state": "CONTAINER_EXITED", "metadata": {"attempt": 10}}, {"state": "CONTAINER_EXITED", "metadata": {"attempt": 9}}]}`
	with := func(more ...file) []file { return append(podWithKubelet[:4:4], more...) }
	for name, row := range map[string]struct {
		files   []file
		outputs map[string]string
		overdue bool
		want    []string
	}{
		"not installed":  {want: []string{"no static pod or unit is installed", "`xdplb install`"}},
		"before kubeadm": {files: pod, want: []string{"the kubelet is not running", "has not been started", "`kubeadm init`"}},
		"another node's kubelet": {
			files: append(pod[:2:2], file{"/proc/7/comm", "kubelet\n"}, file{"/proc/7/ns/net", "->net:[2]"}),
			want:  []string{"the kubelet is not running"},
		},
		"kubelet stopped": {
			files: append(pod[:2:2], file{logs + "0.log", logged("info\tagent stopped")}), overdue: true,
			want: []string{"the kubelet is not running", `"info agent stopped"`, "`systemctl status kubelet`", logs + "0.log"},
		},
		"no image": {
			files: with(), outputs: map[string]string{"crictl": `{"containers": []}`}, overdue: true,
			want: []string{"the static pod has no container", "`crictl images`", "`journalctl -u kubelet`"},
		},
		"crash loop": {
			files: with(file{logs + "9.log", logged("xdplb: earlier")}, file{logs + "10.log", logged("xdplb: no key")}), outputs: map[string]string{"crictl": exited}, overdue: true,
			want: []string{`has exited (restarts: 10), and last logged "xdplb: no key"`, logs + "10.log"},
		},
		"panic in a long log, and no crictl": {
			files: with(file{logs + "0.log", strings.Repeat(logged("noise"), 10_000) + logged("panic: boom", "", "goroutine 1", "\tmain.go:1")}), overdue: true,
			want: []string{`has been started, and last logged "panic: boom"`},
		},
		"hostile log": {
			files: with(file{logs + "\x1b[2J.log", logged("\x1b[2J\r\u202e\xff" + strings.Repeat("A", 20_000))}), outputs: map[string]string{"crictl": "no JSON"}, overdue: true,
			want: []string{`"\x1b[2J\r\u202e\xffAAA`, `\x1b[2J.log`},
		},
		"a log that is a device": {files: with(file{logs + "0.log", "->/dev/zero"}), overdue: true, want: []string{"has no log"}},
		"unit that fails": {
			files: []file{{unitPath, ""}}, overdue: true,
			outputs: map[string]string{"systemctl": "NRestarts=4\nActiveState=activating\nSubState=auto-restart\n", "journalctl": "xdplb: no key\n"},
			want:    []string{`is activating (auto-restart, restarts: 4), and last logged "xdplb: no key"`, "`journalctl -u xdplb`"},
		},
		"unit that was stopped, long after a failure": {
			files:   []file{{unitPath, ""}},
			outputs: map[string]string{"systemctl": "ActiveState=inactive\n", "journalctl": "xdplb: no key\nagent started\nagent stopped\n"},
			want:    []string{`last logged "agent stopped"`, "`systemctl enable --now xdplb`"},
		},
		"unit without systemd": {files: []file{{unitPath, ""}}, want: []string{"systemd does not say", "`journalctl -u xdplb`"}},
	} {
		absence := hostWith(t, row.files, row.outputs).explain(t.Context())
		text := absence.OrCleanup().String()
		for _, want := range row.want {
			if !strings.Contains(text, want) {
				t.Errorf("%s: no %q in %q", name, want, text)
			}
		}
		byHand := strings.Contains(text, "xdplb run") || strings.Contains(text, "xdplb cleanup")
		if installed := row.files != nil; absence.Installed != installed || byHand == installed || absence.Overdue != row.overdue || text != printable.Line(text, 600) {
			t.Errorf("%s: got %#v", name, absence)
		}
	}
}
