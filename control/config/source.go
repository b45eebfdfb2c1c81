package config

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"strings"
	"unicode"

	"go.yaml.in/yaml/v3"
)

// Source is everything that a Config is made from. Flags beat variables, which beat the file.
type Source struct {
	Path   string // the value of --config
	Flags  Flags
	Getenv func(string) string // nil: no variables
}

// Flags are settings from the command line, as typed. An empty one was not given.
type Flags struct {
	VIPs           []string
	Peers          []string
	KeyFile        string
	Interface      string
	Priority       string
	Attach         string
	Role           string
	BGPLocalAS     string
	Weight         string
	KeyFrom        string
	MetricsAddress string
}

// File returns the path that Load reads, whether or not it exists.
func (s Source) File() string {
	return cmp.Or(s.namedFile(), DefaultPath)
}

func (s Source) namedFile() string {
	path, _ := s.lookup("config", s.Path)
	return path
}

// Load reads the file anew and returns the validated Config. The default file may be missing if a flag or variable
// names a VIP. Load opens no other file and uses no network.
func (s Source) Load() (Config, error) {
	content, err := readFile(s.File(), MaxFileSize)
	switch missing := errors.Is(err, fs.ErrNotExist); {
	case missing && s.namedFile() != "":
		return Config{}, fmt.Errorf("config file %w; check --config or XDPLB_CONFIG", err)
	case missing && !s.list("vip", s.Flags.VIPs).given():
		return Config{}, fmt.Errorf("config file %w; create it, name another with --config, or pass --vip", err)
	case !missing && err != nil:
		return Config{}, fmt.Errorf("config file %w", err)
	}
	return s.Parse(content)
}

// Parse is Load with content in the place of the file's. With no content, only flags and variables count.
func (s Source) Parse(content []byte) (Config, error) {
	document, err := parseDocument(s.File(), content)
	if err != nil {
		return Config{}, err
	}
	root := value{origin: s.File()}
	if document != nil {
		root = root.child("", document)
	}

	var d decoder
	top := d.mapping(root, topSection)
	for key, override := range s.overrides() {
		top[key] = override.or(top[key])
	}
	cfg := d.config(root, top, s.list("vip", s.Flags.VIPs))
	cfg.BGP = d.bgp(top["bgp"], s.scalar("bgp-local-as", s.Flags.BGPLocalAS), top["vips"].or(root), cfg)
	if d.err != nil {
		return Config{}, d.err
	}
	return cfg, nil
}

func (s Source) overrides() fields {
	return fields{
		"keyFile":        s.scalar("key-file", s.Flags.KeyFile),
		"keyFrom":        s.scalar("key-from", s.Flags.KeyFrom),
		"metricsAddress": s.scalar("metrics-address", s.Flags.MetricsAddress),
		"interface":      s.scalar("interface", s.Flags.Interface),
		"priority":       s.scalar("priority", s.Flags.Priority),
		"weight":         s.scalar("weight", s.Flags.Weight),
		"attach":         s.scalar("attach", s.Flags.Attach),
		"role":           s.scalar("role", s.Flags.Role),
		"peers":          s.list("peers", s.Flags.Peers),
	}
}

// lookup returns what was typed for a flag, or else the value of the flag's variable, and which of them it is.
func (s Source) lookup(flag, typed string) (text, origin string) {
	if typed != "" || s.Getenv == nil {
		return typed, "--" + flag
	}
	variable := "XDPLB_" + strings.ToUpper(strings.ReplaceAll(flag, "-", "_"))
	return s.Getenv(variable), variable
}

func (s Source) scalar(flag, typed string) value {
	text, origin := s.lookup(flag, typed)
	return value{node: stringNode(text), origin: origin}
}

func (s Source) list(flag string, typed []string) value {
	text, origin := s.lookup(flag, strings.Join(typed, ","))
	list := &yaml.Node{Kind: yaml.SequenceNode}
	for entry := range strings.FieldsFuncSeq(text, func(r rune) bool { return r == ',' || unicode.IsSpace(r) }) {
		list.Content = append(list.Content, stringNode(entry))
	}
	if len(list.Content) == 0 {
		return value{}
	}
	return value{node: list, origin: origin}
}

func stringNode(text string) *yaml.Node {
	return &yaml.Node{Kind: yaml.ScalarNode, Tag: "!!str", Value: text}
}
