package manifests_test

import (
	"flag"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"go.yaml.in/yaml/v3"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/manifests"
)

var update = flag.Bool("update", false, "rewrite the examples")

const exampleImage = "registry.example.com/xdplb:v1.0.0"

func podFor(t *testing.T, file string, flags ...string) manifests.Pod {
	t.Helper()
	cfg, err := config.Source{}.Parse([]byte(file))
	if err != nil {
		t.Fatal(err)
	}
	return manifests.Pod{Image: exampleImage, Flags: flags, ConfigFile: config.DefaultPath, Config: cfg}
}

const oneVIP = "vips: [{address: 10.0.0.10}]\n"

type container struct {
	Args          []string
	LivenessProbe struct {
		HTTPGet struct{ Host, Port string } `yaml:"httpGet"`
	} `yaml:"livenessProbe"`
	VolumeMounts []struct {
		Name      string
		MountPath string `yaml:"mountPath"`
	} `yaml:"volumeMounts"`
}

func containerOf(t *testing.T, pod manifests.Pod) container {
	t.Helper()
	manifest, err := pod.Render()
	if err != nil {
		t.Fatal(err)
	}
	var parsed struct {
		Spec struct{ Containers []container }
	}
	if err := yaml.Unmarshal(manifest, &parsed); err != nil {
		t.Fatalf("%v in:\n%s", err, manifest)
	}
	return parsed.Spec.Containers[0]
}

func TestExamplesAreCurrent(t *testing.T) {
	for name, render := range map[string]func() ([]byte, error){
		"static-pod.yaml": podFor(t, oneVIP, "--vip=10.0.0.10").Render,
		"static-pod-client.yaml": podFor(t, oneVIP+"role: client\npeers: [masters.example.com]",
			"--vip=10.0.0.10", "--role=client", "--peers=masters.example.com").Render,
		"xdplb.service":       func() ([]byte, error) { return manifests.Unit("/usr/bin/xdplb") },
		"prometheusrule.yaml": prometheusRule,
	} {
		want, err := render()
		if err == nil && *update {
			err = os.WriteFile(name, want, 0o644)
		}
		if err != nil {
			t.Fatal(err)
		}
		got, err := os.ReadFile(name)
		if diff := cmp.Diff(string(want), string(got)); err != nil || diff != "" {
			t.Errorf("%s is stale (%v); run `go test ./manifests -update`:\n%s", name, err, diff)
		}
	}
}

func TestPodMountsTheDirectoriesOfItsFiles(t *testing.T) {
	pod := podFor(t, `
keyFile: "/srv/a \"b\": {c}/key"
vips:
  - address: 10.0.0.10
    services:
      - check:
          type: https
          caFile: /etc/kubernetes/pki/etcd/ca.crt
          certFile: /etc/kubernetes/pki/client.crt
          keyFile: /etc/kubernetes/pki-keys/client.key
          tokenFile: /etc/xdplb/token
`)
	var got []string
	for _, mount := range containerOf(t, pod).VolumeMounts {
		if strings.HasPrefix(mount.Name, "files-") {
			got = append(got, mount.MountPath)
		}
	}
	want := []string{"/etc/kubernetes/pki", "/etc/kubernetes/pki-keys", "/etc/xdplb", `/srv/a "b": {c}`}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Error(diff)
	}
}

func TestPodSeesTheHostOnlyForAHookThatNeedsIt(t *testing.T) {
	for hook, want := range map[string]bool{
		"":                             false,
		"{command: [/bin/true]}":       true,
		"{url: 'https://example.com'}": true,
		"{url: 'http://example.com'}":  false,
		"{url: 'https://example.com', caFile: /srv/hook/ca.crt}": false,
	} {
		manifest, err := podFor(t, "vips: [{address: 10.0.0.10, notify: "+hook+"}]").Render()
		if err != nil {
			t.Fatal(err)
		}
		for text, want := range map[string]bool{
			"hostPID: true": want, "{name: XDPLB_HOST_ROOT, value: /proc/1/root}": want, `"/srv/hook"`: strings.Contains(hook, "caFile"),
		} {
			if strings.Contains(string(manifest), text) != want {
				t.Errorf("with the hook %q, want %q in the manifest to be %t:\n%s", hook, text, want, manifest)
			}
		}
	}
}

func TestPodRefusesToHideWhatItNeeds(t *testing.T) {
	for _, keyFile := range []string{"/key", "/etc/key", "/usr/key", "/run/key", "/run/xdplb/key", "/proc/1/key"} {
		_, err := podFor(t, oneVIP+"keyFile: "+keyFile).Render()
		if err == nil || !strings.Contains(err.Error(), "move the file") {
			t.Errorf("keyFile %s: got %v", keyFile, err)
		}
	}
}

func TestFlagsStayText(t *testing.T) {
	got := containerOf(t, podFor(t, oneVIP, "--interface=a\n  - b\x1b", "--config=/srv/$(HOME)/#")).Args
	if diff := cmp.Diff([]string{"run", "--interface=a\n  - b\x1b", "--config=/srv/$$(HOME)/#"}, got); diff != "" {
		t.Error(diff)
	}
}

func TestProbesFollowTheMetricsAddress(t *testing.T) {
	for address, host := range map[string]string{"0.0.0.0:9000": "127.0.0.1", "[::]:9000": "127.0.0.1", "10.0.0.11:9000": "10.0.0.11"} {
		got := containerOf(t, podFor(t, oneVIP+"metricsAddress: '"+address+"'")).LivenessProbe.HTTPGet
		if got.Host != host || got.Port != "9000" {
			t.Errorf("%s: probes go to %+v", address, got)
		}
	}
}

func TestImageNames(t *testing.T) {
	for image, valid := range map[string]bool{
		manifests.LocalImage("v0.0.0-20260101000000-0123456789ab+dirty"): true,

		"xdplb":                       true,
		"[fd00::1]:5000/net/xdplb:v1": true,
		"r:5000/x@sha256:" + strings.Repeat("0", 64): true,
		"":                           false,
		"r/XDPLB":                    false,
		"xdplb:":                     false,
		"https://r/xdplb":            false,
		"xdplb\n      command: [sh]": false,
	} {
		pod := podFor(t, oneVIP)
		pod.Image = image
		manifest, err := pod.Render()
		if (err == nil) != valid || valid && manifests.ImageOf(manifest) != image {
			t.Errorf("%q: got image %q, error %v", image, manifests.ImageOf(manifest), err)
		}
	}
}

func TestUnitRefusesPathsThatSystemdWouldInterpret(t *testing.T) {
	for _, binary := range []string{"xdplb", "/a b", "/a%h", "/a$B", "/a\nUser=nobody"} {
		if _, err := manifests.Unit(binary); err == nil {
			t.Errorf("%q was accepted", binary)
		}
	}
}

func TestSystemdAcceptsTheUnit(t *testing.T) {
	if _, err := exec.LookPath("systemd-analyze"); err != nil {
		t.Skip("needs systemd-analyze")
	}
	unit, err := manifests.Unit("/bin/true") // the program must exist
	if err != nil {
		t.Fatal(err)
	}
	path := filepath.Join(t.TempDir(), "xdplb.service")
	if err := os.WriteFile(path, unit, 0o644); err != nil {
		t.Fatal(err)
	}
	// A misspelt setting is only a warning, which names the unit.
	output, err := exec.CommandContext(t.Context(), "systemd-analyze", "verify", path).CombinedOutput()
	if err != nil || strings.Contains(string(output), "xdplb") {
		t.Errorf("systemd-analyze verify: %v\n%s", err, output)
	}
}
