package config

import (
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/santhosh-tekuri/jsonschema/v6"
	"go.yaml.in/yaml/v3"
)

const (
	schemaPath = "../../manifests/config.schema.json"
	manualPath = "../../docs/configuration.md"
)

// levels ties each section to its place in the schema and the manual, and to a least config with room for one setting.
var levels = []struct {
	section    section
	definition string
	heading    string
	template   string
}{
	{topSection, "", "Top level", "{peers: [cp1], vips: [address: 10.0.0.10], %s}"},
	{bgpSection, "#/$defs/bgp", "BGP", "{vips: [address: 10.0.0.10], bgp: {%s}}"},
	{neighborSection, "#/$defs/neighbor", "A BGP neighbour", "{vips: [address: 10.0.0.10], bgp: {neighbors: [{address: gateway, %s}]}}"},
	{bfdSection, "#/$defs/bfd", "BFD", "{vips: [address: 10.0.0.10], bgp: {neighbors: [{address: gateway, bfd: {%s}}]}}"},
	{vipSection, "#/$defs/vip", "A VIP", "vips: [{address: 10.0.0.10, %s}]"},
	{notifySection, "#/$defs/notify", "A notify hook", "vips: [{address: 10.0.0.10, announceBy: notify, notify: {url: 'https://api', %s}}]"},
	{serviceSection, "#/$defs/service", "A service", "vips: [{address: 10.0.0.10, services: [{%s}]}]"},
	{checkSection, "#/$defs/check", "A check", "vips: [{address: 10.0.0.10, services: [check: {%s}]}]"},
}

func compileSchema(t *testing.T, definition string) *jsonschema.Schema {
	t.Helper()
	schema, err := jsonschema.NewCompiler().Compile(schemaPath + definition)
	if err != nil {
		t.Fatal(err)
	}
	return schema
}

func validate(t *testing.T, schema *jsonschema.Schema, text string) error {
	t.Helper()
	var document any
	if err := yaml.Unmarshal([]byte(text), &document); err != nil {
		t.Fatal(err)
	}
	return schema.Validate(document)
}

func assertDefault(t *testing.T, template, setting string) {
	t.Helper()
	assertSame(t, mustParse(t, fmt.Sprintf(template, "")), mustParse(t, fmt.Sprintf(template, setting)), spelledOut)
}

func TestSchemaHasTheKeysDefaultsAndWordsOfTheCode(t *testing.T) {
	for _, level := range levels {
		properties := compileSchema(t, level.definition).Properties
		if got, want := slices.Sorted(maps.Keys(properties)), slices.Sorted(slices.Values(level.section.keys)); !slices.Equal(got, want) {
			t.Errorf("%s: the schema has %v, the code %v", level.heading, got, want)
		}
		for key, property := range properties {
			if property.Default != nil {
				assertDefault(t, level.template, fmt.Sprintf("%s: %v", key, *property.Default))
			}
			if property.Enum == nil {
				continue
			}
			_, err := parse(fmt.Sprintf(level.template, key+": unheard-of"))
			_, words, _ := strings.Cut(fmt.Sprint(err), "use one of ")
			if got, want := fmt.Sprint(property.Enum.Values), fmt.Sprint(strings.Split(words, ", ")); got != want {
				t.Errorf("%s: the schema has %s, the code %s", key, got, want)
			}
		}
	}
}

func TestSchemaAgreesWithTheCodeOnExamples(t *testing.T) {
	schema := compileSchema(t, "")
	printed, err := json.Marshal(mustParse(t, full))
	if err != nil {
		t.Fatal(err)
	}
	for _, text := range []string{
		full, string(printed), oneVIP, oneVIP + "priorty: 1", oneVIP + "goneAfter: 2", "vips: [announce: true]",
		oneVIP + "priority: 255", oneVIP + "priority: 256", withAddress("10.0.0.10/32"), withAddress("10.0.0.10/24"),
		withServices("  - port: 65535"), withServices("  - port: 65536"), withServices("  - backends: [cp1]"),
		withServices(numbered("  - port: %d\n", MaxServices)), withServices(numbered("  - port: %d\n", MaxServices+1)),
		"vips:\n" + numbered("- address: 10.0.0.%d\n", MaxVIPs), "vips:\n" + numbered("- address: 10.0.0.%d\n", MaxVIPs+1),
		oneVIP + "peers:\n" + numbered("- cp%d\n", MaxPeers), oneVIP + "peers:\n" + numbered("- cp%d\n", MaxPeers+1),
		withCheck("{type: https, certFile: /c}"),
	} {
		_, codeErr := parse(text)
		if schemaErr := validate(t, schema, text); (schemaErr == nil) != (codeErr == nil) {
			t.Errorf("%.200q:\nschema: %v\ncode: %v", text, schemaErr, codeErr)
		}
	}
}

func readManual(t *testing.T) string {
	t.Helper()
	manual, err := os.ReadFile(manualPath)
	if err != nil {
		t.Fatal(err)
	}
	return string(manual)
}

// tableUnder returns each row's first cell and, where it is code, its second, at indexes 1 and 2.
func tableUnder(manual, heading string) [][]string {
	_, text, _ := strings.Cut(manual, "\n## "+heading+"\n")
	text, _, _ = strings.Cut(text, "\n## ")
	return regexp.MustCompile("(?m)^\\| `([^`]+)` \\| (?:`([^`]+)` \\|)?").FindAllStringSubmatch(text, -1)
}

func TestManualHasTheKeysAndDefaultsOfTheCode(t *testing.T) {
	manual := readManual(t)
	for _, level := range levels {
		var keys []string
		for _, row := range tableUnder(manual, level.heading) {
			keys = append(keys, row[1])
			if row[2] != "" {
				assertDefault(t, level.template, row[1]+": "+row[2])
			}
		}
		if !slices.Equal(keys, level.section.keys) {
			t.Errorf("%s: the manual has %v, the code %v", level.heading, keys, level.section.keys)
		}
	}

	_, example, _ := strings.Cut(manual, "```yaml\n")
	example, _, _ = strings.Cut(example, "```")
	mustParse(t, example)
}

func TestManualHasTheVariablesOfTheCode(t *testing.T) {
	listed, read := map[string]bool{}, map[string]bool{}
	for _, row := range tableUnder(readManual(t), "Flags and variables") {
		listed[row[2]] = true
	}
	source := Source{Getenv: func(name string) string {
		read[name] = true
		return ""
	}}
	if _, err := source.Parse([]byte(oneVIP)); err != nil {
		t.Fatal(err)
	}
	if !maps.Equal(listed, read) {
		t.Errorf("the manual has %v, the code %v", listed, read)
	}
}
