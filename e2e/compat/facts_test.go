package compat

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"
)

// A factReader reduces an output to the facts that a user may rely on, one to a string.
type factReader func(output string) ([]string, error)

// covers says which facts of the release's output are missing from the present one, which may have more.
func covers(read factReader, got, released string) error {
	want, err := read(released)
	if err != nil || len(want) == 0 {
		return fmt.Errorf("no facts in the release's output %q: %w", released, err)
	}
	have, err := read(got)
	if err != nil {
		return fmt.Errorf("%w in %q", err, got)
	}
	slices.Sort(want)
	missing := slices.DeleteFunc(slices.Compact(want), func(fact string) bool { return slices.Contains(have, fact) })
	if len(missing) > 0 {
		return fmt.Errorf("the release has these, and the present build does not:\n\t%s", strings.Join(missing, "\n\t"))
	}
	return nil
}

func everyValue(string) bool { return true }

// settledValue picks the keys whose values are neither prose nor measurements.
func settledValue(key string) bool {
	return slices.Contains([]string{
		"condition", "role", "state", "path", "mode", "attach", "forwarding", "check", "end", "drained", "agent",
		"address", "port", "member", "self", "holder", "service", "dialled", "backend", "config",
	}, key)
}

// jsonFacts gives each leaf's path and type, and its value too where the key's value counts.
func jsonFacts(valueCounts func(key string) bool) factReader {
	return func(output string) (facts []string, err error) {
		var visit func(path, key string, node any)
		visit = func(path, key string, node any) {
			facts = append(facts, fmt.Sprintf("%s is %T", path, node))
			switch node := node.(type) {
			case map[string]any:
				for key, child := range node {
					visit(path+"."+key, key, child)
				}
			case []any:
				for _, child := range node {
					visit(path+"[]", key, child)
				}
			default:
				if valueCounts(key) {
					facts = append(facts, fmt.Sprintf("%s = %v", path, node))
				}
			}
		}

		var document any
		if err := json.Unmarshal([]byte(output), &document); err != nil {
			return nil, err
		}
		visit("", "", document)
		return facts, nil
	}
}

// metricFacts gives each metric's type and set of labels, and the values of those labels that name no build.
func metricFacts(output string) (facts []string, err error) {
	parser := expfmt.NewTextParser(model.UTF8Validation)
	families, err := parser.TextToMetricFamilies(strings.NewReader(output))
	for name, family := range families {
		for _, metric := range family.GetMetric() {
			labels := map[string]string{}
			for _, label := range metric.GetLabel() {
				labels[label.GetName()] = label.GetValue()
			}
			facts = append(facts, fmt.Sprint(name, " is a ", family.GetType(), " with ", slices.Sorted(maps.Keys(labels))))
			if name != "xdplb_build_info" {
				facts = append(facts, fmt.Sprint(name, " has ", labels))
			}
		}
	}
	return facts, err
}

func lineFacts(output string) ([]string, error) {
	return strings.Split(strings.TrimSpace(output), "\n"), nil
}

func TestFactsShowWhatBreaksAUser(t *testing.T) {
	const status, metric = `{"vips": [{"state": "Ready", "failovers": 1}]}`, "# TYPE m gauge\nm{vip=\"a\"} 1\n"
	for _, row := range []struct {
		read           factReader
		released, got  string
		wantComplaints string
	}{
		{jsonFacts(settledValue), status, `{"added": 1, "vips": [{"state": "Ready", "failovers": 2}]}`, ""},
		{jsonFacts(settledValue), status, `{"vips": [{"state": "Ready", "failOvers": 1}]}`, ".vips[].failovers is float64"},
		{jsonFacts(settledValue), status, `{"vips": [{"state": "Ready", "failovers": "1"}]}`, ".vips[].failovers is float64"},
		{jsonFacts(settledValue), status, `{"vips": [{"state": "ready", "failovers": 1}]}`, ".vips[].state = Ready"},
		{metricFacts, metric, "# TYPE m gauge\nm{vip=\"a\"} 2\nadded 1\n", ""},
		{metricFacts, metric, "# TYPE m counter\nm{vip=\"a\"} 1\n", "m is a GAUGE"},
		{metricFacts, metric, "# TYPE m gauge\nm{vip=\"a\",port=\"1\"} 1\n", "with [vip]"},
		{metricFacts, metric, "# TYPE n gauge\nn{vip=\"a\"} 1\n", "m has"},
		{metricFacts, "", metric, "no facts"},
	} {
		err := covers(row.read, row.got, row.released)
		if (err == nil) != (row.wantComplaints == "") || err != nil && !strings.Contains(err.Error(), row.wantComplaints) {
			t.Errorf("from %s to %s: got %v, want %q", row.released, row.got, err, row.wantComplaints)
		}
	}
}
