package config

import (
	"fmt"
	"slices"
	"strings"

	"github.com/agnivade/levenshtein"
)

// section is one level of the file, with the keys that it takes.
type section struct {
	place   string
	example string
	keys    []string
}

var (
	topSection = section{"at the top level", "vips: [{address: 10.0.0.10}]", []string{
		"keyFile", "keyFrom", "interface", "attach", "priority", "weight", "role", "peers", "probeInterval", "goneAfter", "metricsAddress", "bgp", "vips",
	}}
	bgpSection      = section{"under bgp", "localAS: 65010", []string{"localAS", "neighbors"}}
	neighborSection = section{"in an entry of neighbors", "address: gateway", []string{
		"address", "interface", "remoteAS", "passwordFile", "holdTime", "multihop", "sourceAddress", "communities", "bfd",
	}}
	bfdSection = section{"under bfd", "interval: 50ms", []string{"interval", "multiplier", "restartTime"}}
	vipSection = section{"in an entry of vips", "address: 10.0.0.10", []string{
		"address", "interface", "forwarding", "announce", "announceBy", "routeTable", "notify", "onConflict", "otherPorts", "preferLocal", "services",
	}}
	notifySection = section{"under notify", "command: [/usr/local/bin/move-ip]", []string{
		"command", "url", "caFile", "tokenFile", "timeout", "interval",
	}}
	serviceSection = section{"in an entry of services", "port: 6443", []string{
		"name", "port", "protocol", "targetPort", "balance", "check", "backends",
	}}
	checkSection = section{"under check", "type: https", []string{
		"type", "path", "port", "interval", "timeout", "rise", "fall", "caFile", "certFile", "keyFile", "tokenFile",
	}}

	sections = []section{topSection, vipSection, serviceSection, checkSection, notifySection, bgpSection, neighborSection, bfdSection}
)

// advise says what to do about a key that the section does not take.
func (s section) advise(key string) string {
	for _, other := range sections {
		if slices.Contains(other.keys, key) {
			return fmt.Sprintf("it belongs %s, so check the indentation", other.place)
		}
	}
	if strings.Contains(key, ":") {
		return "put a space after the colon"
	}
	if meant, ok := nearest(key, s.keys); ok {
		return fmt.Sprintf("did you mean %q?", meant)
	}
	return fmt.Sprintf("the keys %s are %s", s.place, strings.Join(s.keys, ", "))
}

// nearest returns the candidate that word most looks like a misspelling of.
func nearest(word string, candidates []string) (best string, ok bool) {
	const maxEdits = 2
	plain := strings.NewReplacer("-", "", "_", "", " ", "").Replace(strings.ToLower(word))
	least := maxEdits + 1
	for _, candidate := range candidates {
		if edits := levenshtein.ComputeDistance(plain, strings.ToLower(candidate)); edits < least {
			best, least = candidate, edits
		}
	}
	return best, best != ""
}
