//go:build kubernetes

package kubernetes

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/xdplb/xdplb/lab/labtest"
)

// testMonitoring follows docs/operating.md. The operator does not run, but its real schemas are in force.
func (c *cluster) testMonitoring(t *testing.T) {
	m := c.masters[0]
	upload := func(path string) {
		m.write(t, "/root/"+filepath.Base(path), string(labtest.Must(os.ReadFile(path))(t)))
	}
	for _, kind := range []string{"podmonitor", "prometheusrule"} {
		schema := "monitoring.coreos.com_" + kind + "s.yaml"
		upload(filepath.Join(*fetchedDirectory, "crds", schema))
		upload("../../manifests/" + kind + ".yaml")
		m.run(t, "kubectl create -f /root/"+schema)
		m.await(t, "kubectl get "+kind+"s")
	}

	for _, commands := range labtest.ExamplesUnder(t, operatingPage, "Monitoring", "sh") {
		c.enter(t, m, commands)
	}
	c.worker.await(t, fmt.Sprintf("curl -fsS %s:7462/metrics | grep ^xdplb_", m.Addr()))
	requireMentions(t, "the stored objects", m.run(t, "kubectl get -n kube-system -o yaml podmonitor/xdplb prometheusrule/xdplb"), "filterRunning", "XdplbNoReadyBackend")
	requireMentions(t, "a misspelt field's refusal",
		m.run(t, `text=$(</root/podmonitor.yaml); ! echo "${text/filterRunning/filterRuning}" | kubectl apply -f - 2>&1`), "unknown field")
}
