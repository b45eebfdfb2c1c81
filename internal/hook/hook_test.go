package hook

import (
	"encoding/pem"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/lab/labtest"
)

var notice = Notice{VIP: netip.MustParseAddr("fd09::10"), State: Holder, Node: netip.MustParseAddr("fd00::11"), Hostname: `cp"1 $(id)`}

func script(text string, args ...string) config.Notify {
	return config.Notify{Command: append([]string{"/bin/sh", "-c", text, "hook"}, args...), Timeout: time.Minute}
}

func write(t *testing.T, path, content string, mode os.FileMode) string {
	t.Helper()
	labtest.Check(t, os.MkdirAll(filepath.Dir(path), 0o755))
	labtest.Check(t, os.WriteFile(path, []byte(content), mode))
	return path
}

func expectError(t *testing.T, err error, want string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), want) {
		t.Errorf("got %v, want %q", err, want)
	}
}

func TestCommandGetsItsValuesAsText(t *testing.T) {
	t.Setenv("XDPLB_VIP", "10.0.0.1,10.0.0.2") // the agent's own setting
	t.Setenv("PROVIDER_TOKEN", "inherited")
	out := filepath.Join(t.TempDir(), "out")
	const text = `printf '%s|' "$2" "$XDPLB_VIP" "$XDPLB_STATE" "$XDPLB_NODE" "$XDPLB_HOSTNAME" "$PROVIDER_TOKEN" >"$1"`
	labtest.Check(t, Host{}.Call(t.Context(), script(text, out, " $XDPLB_VIP; * "), notice))
	if got, want := string(labtest.Must(os.ReadFile(out))(t)), ` $XDPLB_VIP; * |fd09::10|holder|fd00::11|cp"1 $(id)|inherited|`; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestFailedCommandSaysWhy(t *testing.T) {
	directory := t.TempDir()
	for want, command := range map[string][]string{
		`ended with exit status 3: \x1b[31mlocked`: script(`yes | head -c 1000000; printf '\033[31mlocked\n' >&2; exit 3`).Command,
		"or its interpreter is missing":            {directory + "/absent"},
		"#!/bin/sh":                                {write(t, directory+"/bare", "true\n", 0o755)},
		"permission denied":                        {write(t, directory+"/plain", "#!/bin/sh\n", 0o644)},
	} {
		expectError(t, Host{}.Call(t.Context(), config.Notify{Command: command, Timeout: time.Minute}, notice), want)
	}
}

func TestTimeoutEndsACommandAndItsChildren(t *testing.T) {
	out := filepath.Join(t.TempDir(), "pid")
	hook := script(`trap '' TERM; sleep 600 & echo $! >"$1"; wait`, out)
	var child []byte
	for hook.Timeout = 100 * time.Millisecond; len(child) == 0 && !t.Failed(); hook.Timeout *= 2 { // A busy machine may not get so far.
		expectError(t, Host{}.Call(t.Context(), hook, notice), "longer than its `timeout`")
		child, _ = os.ReadFile(out)
	}
	labtest.Eventually(t, func() error {
		if command, _ := os.ReadFile("/proc/" + strings.TrimSpace(string(child)) + "/cmdline"); len(command) > 0 {
			return fmt.Errorf("%q still runs", command)
		}
		return nil
	})
}

func TestCommandMayLeaveAProcessBehind(t *testing.T) {
	// It writes until the agent closes its output.
	labtest.Check(t, Host{}.Call(t.Context(), script(`while echo; do sleep 0.05; done &`), notice))
}

func TestURLIsPostedToOnlyIfTrusted(t *testing.T) {
	requests := make(chan string, 8)
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		requests <- fmt.Sprintln(r.Method, r.URL, r.Header.Get("Authorization"), string(body))
	}))
	server.Config.ErrorLog = log.New(io.Discard, "", 0)
	server.StartTLS()
	defer server.Close()

	host := Host{Root: t.TempDir()}
	hook := config.Notify{URL: server.URL + "/move?id=7", TokenFile: write(t, host.Root+"/token", "s3cret\r\n", 0o600), Timeout: time.Minute}
	expectError(t, Host{}.Call(t.Context(), hook, notice), "certificate")
	expectError(t, host.Call(t.Context(), hook, notice), "set `caFile`")

	// The link is absolute, as on Red Hat's hosts, and so means nothing in the pod.
	authority := write(t, host.Root+"/etc/pki/all.pem", string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw})), 0o644)
	labtest.Check(t, os.MkdirAll(host.Root+"/etc/pki/tls/certs", 0o755))
	labtest.Check(t, os.Symlink("/etc/pki/all.pem", host.Root+"/etc/pki/tls/certs/ca-bundle.crt"))
	labtest.Check(t, host.Call(t.Context(), hook, notice))
	hook.CAFile = authority
	labtest.Check(t, Host{}.Call(t.Context(), hook, notice))

	close(requests)
	const want = `POST /move?id=7 Bearer s3cret {"vip":"fd09::10","state":"holder","node":"fd00::11","hostname":"cp\"1 $(id)"}` + "\n"
	if len(requests) != 2 {
		t.Errorf("the server got %d requests, want 2", len(requests))
	}
	for got := range requests {
		if got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}

func TestFailedPostSaysWhyAndKeepsThePathToItself(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch _, _ = io.ReadAll(r.Body); filepath.Base(r.URL.Path) {
		case "moved":
			http.Redirect(w, r, "/elsewhere", http.StatusTemporaryRedirect)
		case "endless":
			w.WriteHeader(http.StatusLocked)
			for err := error(nil); err == nil; {
				_, err = io.WriteString(w, "locked\n")
			}
		case "silent":
			<-r.Context().Done()
		}
	}))
	defer server.Close()

	for path, want := range map[string]string{"moved": "answered 307", "endless": `answered 423: locked\nlocked`, "silent": "`timeout` of 50ms"} {
		hook := config.Notify{URL: server.URL + "/hunter2/" + path, Timeout: time.Minute}
		if path == "silent" {
			hook.Timeout = 50 * time.Millisecond
		}
		err := Host{}.Call(t.Context(), hook, notice)
		expectError(t, err, want)
		if strings.Contains(fmt.Sprint(err), "hunter2") {
			t.Errorf("the error has the URL's path: %v", err)
		}
	}
}
