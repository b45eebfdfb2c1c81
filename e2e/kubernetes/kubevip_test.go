//go:build kubernetes

package kubernetes

import (
	"encoding/json"
	"flag"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	oci "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"

	"github.com/xdplb/xdplb/bench/report"
	"github.com/xdplb/xdplb/internal/kubeadmbench"
	"github.com/xdplb/xdplb/lab/labtest"
)

var (
	kubeVIPBinary = flag.String("kube-vip", "", "full path of the kube-vip `binary` to measure")
	figuresFile   = flag.String("figures", "", "the `file` for what was measured")
)

const (
	kubeVIPImage    = "localhost/kube-vip:lab"
	kubeVIPManifest = "/etc/kubernetes/manifests/kube-vip.yaml"
)

// TestBesideKubeVIP is the part of `make bench` that needs a real cluster. The contenders take turns on one.
func TestBesideKubeVIP(t *testing.T) {
	if *kubeVIPBinary == "" {
		t.Skip("it is a measurement; run `make bench BENCH_FLAGS='-kube-vip PATH'`")
	}
	part := &report.Part{Peers: map[string]string{
		"kube-vip":   kubeVIPVersion(t),
		"Kubernetes": strings.TrimPrefix(kubernetesVersion(t, *fetchedDirectory), "v"),
	}}
	c := newCluster(t, clusterConfig{Endpoint: defaultEndpoint, ProxyMode: nftablesMode})
	c.importKubeVIP(t)
	c.unpackage(t)
	c.follow(t, recipeIn(t, kubeadmPage, "Make the cluster"))
	c.measure(t, part, contender{kubeadmbench.XDPLB, "xdplb", func(t *testing.T) { c.awaitReady(t, 1) }})

	for _, m := range c.masters {
		m.run(t, "xdplb uninstall")
		requireCleanKernel(t, m)
	}
	c.startKubeVIP(t, "")
	c.measure(t, part, contender{kubeadmbench.KubeVIP, "kube-vip", c.awaitKubeVIP})
	c.startKubeVIP(t, "--leaseDuration 5 --leaseRenewDuration 3 --leaseRetry 1")
	c.measure(t, part, contender{kubeadmbench.KubeVIPQuick, "kube-vip", c.awaitKubeVIP})

	labtest.Check(t, os.WriteFile(*figuresFile, labtest.Must(json.Marshal(part))(t), 0o600))
}

var printedKubeVIPVersion = regexp.MustCompile(`(?m)^Version: +v?(\S+)`)

func kubeVIPVersion(t *testing.T) string {
	printed, err := exec.CommandContext(t.Context(), *kubeVIPBinary, "version").Output()
	if err != nil {
		t.Fatalf("-kube-vip must name a kube-vip binary for this machine: %v", err)
	}
	if version := printedKubeVIPVersion.FindSubmatch(printed); version != nil {
		return string(version[1])
	}
	return "of an unknown version"
}

// importKubeVIP gives the masters the binary at /mnt/kube-vip, and an image of it.
func (c *cluster) importKubeVIP(t *testing.T) {
	share := c.masters[0].site.share
	binary := labtest.Must(os.ReadFile(*kubeVIPBinary))(t)
	labtest.Check(t, os.WriteFile(filepath.Join(share, "kube-vip"), binary, 0o700))

	image := withLayer(t, baseImage(t), programLayer(t, "kube-vip", binary))
	image = labtest.Must(mutate.Config(image, oci.Config{Entrypoint: []string{"/usr/local/bin/kube-vip"}}))(t)
	labtest.Check(t, tarball.WriteToFile(filepath.Join(share, "kube-vip.tar"), tag(t, kubeVIPImage), image))
	for _, m := range c.masters {
		m.run(t, ctrImages+"import /mnt/kube-vip.tar")
	}
}

// startKubeVIP runs kube-vip in ARP mode, in the pod that it writes for itself. An earlier one ends first on
// every master, so that no election mixes two sets of timers.
func (c *cluster) startKubeVIP(t *testing.T, timers string) {
	for _, m := range c.masters {
		m.run(t, "rm -f "+kubeVIPManifest)
	}
	for _, m := range c.masters {
		m.await(t, "! pidof kube-vip")
	}
	for _, m := range c.masters {
		m.write(t, kubeVIPManifest, m.run(t, "/mnt/kube-vip manifest pod --controlplane --arp --leaderElection --interface eth0"+
			" --address "+vip.String()+" --image "+kubeVIPImage+" "+timers))
	}
}

// awaitKubeVIP waits until every master's kube-vip has read the lease, and so is ready to take it over.
func (c *cluster) awaitKubeVIP(t *testing.T) {
	for _, m := range c.masters {
		m.await(t, `pidof kube-vip && grep "New leader" "$(ls -t /var/log/pods/*/kube-vip/*.log | head -1)"`)
	}
}
