package config

import (
	"fmt"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/xdplb/xdplb/control/printable"
)

const (
	// maxSteps bounds the work that aliases and merge keys can cause. The largest valid config takes about 8,000.
	maxSteps = 20_000

	maxValueSize  = 4096
	maxShownValue = 64
)

// value is a piece of configuration that knows where it came from. Flags and variables become values too, so that
// one set of rules judges everything.
type value struct {
	node   *yaml.Node // nil if not given
	name   string     // the key, for messages; empty for a flag or variable
	origin string
	line   int // 0 unless it comes from a file
}

func (v value) given() bool {
	return v.node != nil && !isBlank(v.node)
}

// or returns v if it is given, and otherwise the value to blame in its place.
func (v value) or(other value) value {
	if v.given() {
		return v
	}
	return other
}

func (v value) child(name string, node *yaml.Node) value {
	line := node.Line
	if node.Kind == yaml.AliasNode {
		node = node.Alias
	}
	return value{node: node, name: name, origin: v.origin, line: line}
}

func isBlank(node *yaml.Node) bool {
	return node.Kind == yaml.ScalarNode && (node.ShortTag() == "!!null" || strings.TrimSpace(node.Value) == "")
}

// fields are the values of a mapping, by key.
type fields map[string]value

// decoder reads values. It keeps the first mistake and ignores all that follows, so callers check err only once.
type decoder struct {
	err   error
	steps int
}

func (d *decoder) failf(at value, format string, args ...any) {
	if d.err != nil {
		return
	}
	message := fmt.Sprintf(format, args...)
	if at.name != "" {
		message = at.name + ": " + message
	}
	d.err = &Error{Origin: at.origin, Line: at.line, Message: message}
}

// expect reports whether v is given, of the right kind, and worth reading.
func (d *decoder) expect(v value, kind yaml.Kind, expected string) bool {
	if d.steps++; d.steps > maxSteps {
		d.failf(v, "aliases expand to more than any valid config holds; write the settings out")
	}
	if d.err != nil || !v.given() {
		return false
	}
	if v.node.Kind != kind {
		d.failf(v, "found %s, but expected %s", describe(v.node), expected)
	}
	return d.err == nil
}

func describe(node *yaml.Node) string {
	switch node.Kind {
	case yaml.MappingNode:
		return "keys and values"
	case yaml.SequenceNode:
		return "a list"
	default:
		return quote(node.Value)
	}
}

func quote(text string) string {
	return `"` + printable.Line(text, maxShownValue) + `"`
}

// text returns a scalar as it was written, whatever type YAML would give it, so that 6443 and "6443" are alike.
func (d *decoder) text(v value) (text string, ok bool) {
	if !d.expect(v, yaml.ScalarNode, "a single value; put it in quotes if it starts with [ or {") {
		return "", false
	}
	if len(v.node.Value) > maxValueSize {
		d.failf(v, "longer than the limit of %d bytes; look for a missing quote", maxValueSize)
		return "", false
	}
	return strings.TrimSpace(v.node.Value), true
}

func (d *decoder) list(v value, limit int) []value {
	if !d.expect(v, yaml.SequenceNode, `a list, with "- " before each entry`) {
		return nil
	}
	var entries []value
	for _, node := range v.node.Content {
		entry := v.child(v.name, node)
		switch {
		case len(entries) == limit:
			d.failf(entry, "%d entries, and the limit is %d; remove some", len(v.node.Content), limit)
			return nil
		case !entry.given():
			d.failf(entry, "an entry is empty; fill it in or remove it")
			return nil
		}
		entries = append(entries, entry)
	}
	return entries
}

// mapping returns v's values, having refused keys that are repeated or not of that section.
func (d *decoder) mapping(v value, of section) fields {
	found := fields{}
	if !d.expect(v, yaml.MappingNode, fmt.Sprintf("keys and values, such as %q", of.example)) {
		return found
	}
	var merged value
	for pair := range slices.Chunk(v.node.Content, 2) {
		key := v.child("", pair[0])
		name, _ := d.text(key)
		entry := v.child(name, pair[1])
		entry.line = key.line
		switch earlier, repeated := found[name]; {
		case repeated:
			d.failf(entry, "repeats the key on line %d; keep one of them", earlier.line)
		case name == "<<":
			merged = entry
		case !slices.Contains(of.keys, name):
			d.failf(key, "unknown key %s; %s", quote(name), of.advise(name))
		}
		found[name] = entry
	}
	d.merge(found, merged, of)
	return found
}

// merge applies YAML's merge key: keys already found win, then those of earlier mappings.
func (d *decoder) merge(into fields, merged value, of section) {
	if !merged.given() {
		return
	}
	sources := []value{merged}
	if merged.node.Kind == yaml.SequenceNode {
		sources = d.list(merged, MaxServices)
	}
	for _, source := range sources {
		for name, entry := range d.mapping(source, of) {
			if _, found := into[name]; !found {
				into[name] = entry
			}
		}
	}
}
