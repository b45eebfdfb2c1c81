package supervisor

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
)

const (
	podLogs = "/var/log/pods/kube-system_xdplb-*/xdplb/*.log"
	// tailSize is how much of a log is read.
	tailSize = 64 << 10
)

func (h host) explainPod(ctx context.Context) Absence {
	log, hasLog := h.latestPodLog()
	absence := Absence{Installed: true, State: "the static pod " + h.podState(ctx, hasLog)}
	if hasLog {
		absence.State += lastWords(readPodLog(h.path(log)))
	}

	kubeletRuns := h.kubeletRuns()
	absence.Overdue = kubeletRuns || hasLog
	if !kubeletRuns {
		absence.State = "the kubelet is not running, and " + absence.State
	}
	switch {
	case kubeletRuns && hasLog:
		absence.Remedy = "the pod's log is " + quote(log)
	case kubeletRuns:
		absence.Remedy = "`journalctl -u kubelet` says why, and `crictl images` must have the image that " + podPath + " names; the pod will log under /var/log/pods"
	case hasLog:
		absence.Remedy = "see `systemctl status kubelet`; the pod's log is " + quote(log)
	default:
		absence.Remedy = "run `kubeadm init` or `kubeadm join`, or after those see `systemctl status kubelet`; the pod will log under /var/log/pods"
	}
	return absence
}

// podState asks the container runtime. Without crictl, or an answer, only the log tells anything.
func (h host) podState(ctx context.Context, hasLog bool) string {
	var listing struct {
		Containers []struct {
			State    string
			Metadata struct{ Attempt uint32 }
		}
	}
	output, err := h.run(ctx, "crictl", "ps", "--all", "--name", "^xdplb$", "--label", "io.kubernetes.pod.namespace=kube-system", "--output", "json")
	if err == nil {
		err = json.Unmarshal(output, &listing)
	}
	switch {
	case err != nil && hasLog:
		return "has been started"
	case err != nil:
		return "has no log, so it has not been started"
	case len(listing.Containers) == 0:
		return "has no container"
	}

	latest := listing.Containers[0] // crictl sorts them, the newest first.
	restarts := fmt.Sprintf(" (restarts: %d)", latest.Metadata.Attempt)
	switch latest.State {
	case "CONTAINER_EXITED":
		return "has exited" + restarts
	case "CONTAINER_RUNNING":
		return "is running" + restarts + " but does not answer yet"
	case "CONTAINER_CREATED":
		return "is about to start" + restarts
	default:
		return "is in a state that its runtime does not know" + restarts
	}
}

// latestPodLog returns the one that was last written. The kubelet keeps one for each start of the container.
func (h host) latestPodLog() (path string, found bool) {
	var latest fs.FileInfo
	candidates, _ := filepath.Glob(h.path(podLogs)) // The pattern is valid.
	for _, candidate := range candidates {
		info, err := os.Stat(candidate)
		if err == nil && info.Mode().IsRegular() && (latest == nil || !info.ModTime().Before(latest.ModTime())) {
			path, latest = candidate, info
		}
	}
	return filepath.Join("/", strings.TrimPrefix(path, h.root)), latest != nil
}

// readPodLog returns the last lines, each without the time, stream and tag that the runtime puts before it.
func readPodLog(path string) (lines []string) {
	file, err := os.Open(path)
	if err != nil {
		return nil
	}
	defer file.Close()
	_, _ = file.Seek(-tailSize, io.SeekEnd) // A shorter log is read from its start.
	tail, _ := io.ReadAll(io.LimitReader(file, tailSize))
	for line := range strings.Lines(string(tail)) {
		if fields := strings.SplitN(line, " ", 4); len(fields) == 4 {
			lines = append(lines, fields[3])
		}
	}
	return lines
}

// kubeletRuns leaves out the kubelets of nodes that are containers on this host. Only root can tell those apart.
func (h host) kubeletRuns() bool {
	ownNetwork, _ := os.Readlink(h.path("/proc/self/ns/net"))
	names, _ := filepath.Glob(h.path("/proc/[0-9]*/comm"))
	for _, path := range names {
		if name, _ := os.ReadFile(path); string(name) != "kubelet\n" {
			continue
		}
		network, err := os.Readlink(filepath.Join(filepath.Dir(path), "ns/net"))
		if network == ownNetwork || os.IsPermission(err) {
			return true
		}
	}
	return false
}
