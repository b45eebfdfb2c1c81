package manifests_test

import (
	"maps"
	"os"
	"strings"
	"testing"

	"go.yaml.in/yaml/v3"
)

const ruleHeading = `# The rules of alerts.yaml, for the Prometheus Operator. "go test ./manifests -update" writes this file.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: xdplb
  namespace: kube-system
  labels:
    app.kubernetes.io/name: xdplb
spec:
`

func prometheusRule() ([]byte, error) {
	alerts, err := os.ReadFile("alerts.yaml")
	rule := []byte(ruleHeading)
	for line := range strings.Lines(string(alerts)) {
		switch {
		case line == "\n":
			rule = append(rule, line...)
		case !strings.HasPrefix(line, "#"):
			rule = append(rule, "  "+line...)
		}
	}
	return rule, err
}

func readYAML(t *testing.T, name string, into any) {
	t.Helper()
	text, err := os.ReadFile(name)
	if err == nil {
		err = yaml.Unmarshal(text, into)
	}
	if err != nil {
		t.Fatal(err)
	}
}

func TestThePodMonitorFindsThePodsPortAndNamesTheAlertsJob(t *testing.T) {
	type metadata struct {
		Namespace string
		Labels    map[string]string
	}
	var pod struct {
		Metadata metadata
		Spec     struct {
			Containers []struct{ Ports []struct{ Name string } }
		}
	}
	var monitor struct {
		Metadata metadata
		Spec     struct {
			Selector struct {
				MatchLabels map[string]string `yaml:"matchLabels"`
			}
			JobLabel  string                  `yaml:"jobLabel"`
			Endpoints []struct{ Port string } `yaml:"podMetricsEndpoints"`
		}
	}
	readYAML(t, "static-pod.yaml", &pod)
	readYAML(t, "podmonitor.yaml", &monitor)

	if monitor.Metadata.Namespace != pod.Metadata.Namespace || !maps.Equal(monitor.Spec.Selector.MatchLabels, pod.Metadata.Labels) {
		t.Errorf("%+v does not select %+v", monitor, pod)
	}
	if scraped, declared := monitor.Spec.Endpoints[0].Port, pod.Spec.Containers[0].Ports[0].Name; scraped != declared {
		t.Errorf("it scrapes the port %q, and the pod declares %q", scraped, declared)
	}
	if job := pod.Metadata.Labels[monitor.Spec.JobLabel]; job != "xdplb" {
		t.Errorf("the job would be %q", job)
	}
}
