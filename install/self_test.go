package install_test

import (
	"bytes"
	"debug/elf"
	"encoding/binary"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/install"
	"github.com/xdplb/xdplb/lab/labtest"
)

const (
	containerdSocket = "/run/containerd/containerd.sock"
	crioSocket       = "/run/crio/crio.sock"
	copyPath         = "/usr/local/bin/xdplb"
)

// A machine is a root with stand-ins for the runtimes' clients. e2e/kubernetes has the real containerd.
type machine struct {
	t *testing.T
	install.Request
}

func newMachine(t *testing.T) *machine {
	root := t.TempDir()
	t.Setenv("PATH", filepath.Join(root, "tools"))
	m := &machine{t, install.Request{
		Root: install.Root(root), Source: config.Source{Flags: config.Flags{VIPs: []string{"10.0.0.10"}}}, Version: "v1",
		Program: filepath.Join(root, "home/xdplb"), SelfInstall: true, SearchPath: "/usr/local/bin:/usr/bin",
	}}
	m.write("/home/xdplb", programWith(elf.PT_LOAD))
	return m
}

// programWith returns the least ELF file with such a segment.
func programWith(segment elf.ProgType) string {
	header := elf.Header64{Version: 1, Phoff: 64, Phentsize: 56, Phnum: 1}
	copy(header.Ident[:], elf.ELFMAG+"\x02\x01\x01")
	file, _ := binary.Append(nil, binary.LittleEndian, header)
	file, _ = binary.Append(file, binary.LittleEndian, elf.Prog64{Type: uint32(segment)})
	return string(file)
}

func (m *machine) write(path, content string) {
	path = filepath.Join(string(m.Root), path)
	labtest.Check(m.t, os.MkdirAll(filepath.Dir(path), 0o755))
	labtest.Check(m.t, os.WriteFile(path, []byte(content), 0o755))
}

func (m *machine) read(path string) string {
	content, _ := os.ReadFile(filepath.Join(string(m.Root), path))
	return string(content)
}

func (m *machine) runs(socket, client, script string) {
	m.write(socket, "")
	m.write("/tools/"+client, "#!/bin/sh\n"+script)
}

// install returns the changes, the warnings and the error as one text.
func (m *machine) install() (report string, err error) {
	var text bytes.Buffer
	plan, err := m.Plan()
	if err == nil {
		err = plan.Apply(func(change install.Change) { fmt.Fprintln(&text, change) })
	}
	fmt.Fprintln(&text, plan.Warnings, err)
	return strings.ReplaceAll(text.String(), string(m.Root), ""), err
}

func (m *machine) requireInstall(words string) {
	m.t.Helper()
	if report, err := m.install(); err != nil || !strings.Contains(report, words) {
		m.t.Fatalf("want %q:\n%s", words, report)
	}
}

func TestPodIsRefusedIfItsImageIsKnownToBeMissing(t *testing.T) {
	const listsOwn = `echo '{"images": [{"repoTags": ["localhost/xdplb:v1"]}]}'`
	for name, test := range map[string]struct {
		socket, client, script string
		image                  string
		dynamic, refused       bool
		want                   string
	}{
		"containerd":           {socket: containerdSocket, client: "ctr", want: "import  localhost/xdplb:v1"},
		"no runtime":           {socket: "/other", client: "ctr", want: "neither imported nor checked"},
		"no ctr":               {socket: containerdSocket, client: "other", refused: true, want: `"ctr": executable file not found`},
		"no ctr, but a name":   {socket: containerdSocket, client: "other", image: "localhost/xdplb:v1", want: "neither imported nor checked"},
		"a refused import":     {socket: containerdSocket, client: "ctr", script: "[ $6 = list ] || { echo disk full >&2; exit 1; }", refused: true, want: "disk full"},
		"a dynamic program":    {socket: containerdSocket, client: "ctr", dynamic: true, refused: true, want: "make build"},
		"a missing local name": {socket: containerdSocket, client: "ctr", image: "localhost/xdplb:v0", refused: true, want: "no registry has it"},
		"a name to pull":       {socket: containerdSocket, client: "ctr", image: "example.com/xdplb:v1", want: "once kubelet has pulled it"},
		"CRI-O without it":     {socket: crioSocket, client: "crictl", script: "echo {}", refused: true, want: "CRI-O lacks the image"},
		"CRI-O with it":        {socket: crioSocket, client: "crictl", script: listsOwn, want: "[] <nil>"},
	} {
		t.Run(name, func(t *testing.T) {
			m := newMachine(t)
			m.runs(test.socket, test.client, test.script)
			m.Image = test.image
			if test.dynamic {
				m.write("/home/xdplb", programWith(elf.PT_INTERP))
			}
			report, err := m.install()
			if (err != nil) != test.refused || !strings.Contains(report, test.want) {
				t.Errorf("want %q:\n%s", test.want, report)
			}
			if untouched := m.read(install.PodPath)+m.read(config.DefaultKeyFile)+m.read(copyPath) == ""; untouched != test.refused {
				t.Errorf("untouched is %t:\n%s", untouched, report)
			}
		})
	}
}

func TestAPodKeepsItsImageWhileNoRuntimeIsFound(t *testing.T) {
	m := newMachine(t)
	m.requireInstall("neither imported nor checked")
	m.Version = "v2"
	if report, err := m.install(); err == nil || !strings.Contains(m.read(install.PodPath), "xdplb:v1") {
		t.Error(report)
	}
	m.Image = "localhost/xdplb:v2"
	m.requireInstall("replace " + install.PodPath)
}

func TestAnotherProgramReplacesThePodAndTheCopy(t *testing.T) {
	m := newMachine(t)
	m.runs(containerdSocket, "ctr", "")
	m.requireInstall("create  " + copyPath)
	m.requireInstall("keep    " + install.PodPath)

	m.write("/home/xdplb", m.read("/home/xdplb")+"another build")
	m.requireInstall("replace " + install.PodPath)
	if m.read(copyPath) != m.read("/home/xdplb") {
		t.Error("the copy is the old program")
	}
	m.Version = "v2"
	m.requireInstall("import  localhost/xdplb:v2")
}

func TestPackagedProgramIsNeitherReplacedNorHidden(t *testing.T) {
	m := newMachine(t)
	m.SearchPath = "/usr/local/bin"
	m.write("/usr/bin/xdplb", "the package's")
	m.requireInstall("/usr/bin/xdplb is another build")
	if m.read("/usr/bin/xdplb") != "the package's" || m.read(copyPath) != "" {
		t.Error("the package's program is replaced or hidden")
	}
}

func TestUnitRunsTheCopy(t *testing.T) {
	m := newMachine(t)
	m.Systemd, m.SearchPath = true, "/usr/bin"
	m.requireInstall("/usr/local/bin is not on the PATH")
	if unit := m.read(install.UnitPath); !strings.Contains(unit, "ExecStart="+copyPath+" run") {
		t.Errorf("the unit is:\n%s", unit)
	}
}
