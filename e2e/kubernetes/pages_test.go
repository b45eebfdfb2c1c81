//go:build kubernetes

package kubernetes

import (
	"fmt"
	"regexp"
	"strings"
	"testing"

	"github.com/xdplb/xdplb/lab/labtest"
)

const (
	readme        = "../../README.md"
	kubeadmPage   = "../../docs/kubeadm.md"
	migratingPage = "../../docs/migrating.md"
	operatingPage = "../../docs/operating.md"
	securityPage  = "../../docs/security.md"
	upgradingPage = "../../docs/upgrading.md"
)

// A recipe is a page's commands for the first master, and for each further one.
type recipe struct{ first, further string }

func recipeIn(t *testing.T, page, heading string) recipe {
	t.Helper()
	blocks := labtest.ExamplesUnder(t, page, heading, "sh")
	if len(blocks) < 2 {
		t.Fatalf("%s shows no commands for further masters", page)
	}
	return recipe{first: blocks[0], further: blocks[1]}
}

// follow makes the cluster by a recipe.
func (c *cluster) follow(t *testing.T, r recipe) {
	c.enter(t, c.masters[0], r.first)
	for _, m := range c.masters[1:] {
		c.enter(t, m, r.further)
	}
	c.complete(t)
}

// enter runs a page's commands in root's home directory. Those of kubeadm get what the lab needs added.
func (c *cluster) enter(t *testing.T, n *node, commands string) {
	t.Helper()
	for line := range strings.Lines(commands) {
		command, _, _ := strings.Cut(line, "#")
		switch command = strings.TrimSpace(command); {
		case command == "":
		case strings.HasPrefix(command, "kubeadm init "):
			c.init(t, n, command)
		case strings.HasPrefix(command, "kubeadm join "):
			c.joinMaster(t, n, command)
		default:
			n.run(t, "cd; "+command)
		}
	}
}

var (
	endpointFlag = regexp.MustCompile(`--control-plane-endpoint (\S+)`)
	// What kubeadm init prints for those who join. The second needs --upload-certs.
	printedToken          = regexp.MustCompile(`--token \S+`)
	printedAuthority      = regexp.MustCompile(`--discovery-token-ca-cert-hash \S+`)
	printedCertificateKey = regexp.MustCompile(`--certificate-key [0-9a-f]{64}`)
)

// init runs a kubeadm init. The lab needs a config file, beside which kubeadm takes the endpoint only from there.
func (c *cluster) init(t *testing.T, master *node, command string) {
	t.Helper()
	flag := endpointFlag.FindStringSubmatch(command)
	if flag == nil || flag[1] != c.Endpoint.String() {
		t.Fatalf("%q does not give the endpoint %s", command, c.Endpoint)
	}
	master.write(t, "/etc/kubeadm/init.yaml", render(t, "kubeadm.yaml", c.clusterConfig))
	printed := master.run(t, strings.Replace(command, flag[0], "--config /etc/kubeadm/init.yaml", 1)+labPreflight)
	c.admission = printedToken.FindString(printed) + " " + printedAuthority.FindString(printed) + labPreflight
	c.certificateKey = printedCertificateKey.FindString(printed)
	c.client.trust(t, master)
}

// joinMaster runs a kubeadm join, with what kubeadm init printed in the place of its dots.
func (c *cluster) joinMaster(t *testing.T, master *node, command string) {
	t.Helper()
	master.run(t, strings.Replace(command, "...", fmt.Sprintf("%s %s --patches /etc/kubeadm/patches", c.admission, c.certificateKey), 1))
}
