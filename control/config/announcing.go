package config

import (
	"math"
	"net/netip"
	"net/url"
	"path/filepath"
	"strings"
	"time"
)

// AnnounceBy is how the network learns which nodes to send a VIP's traffic to. The zero value means AnnounceByARP.
type AnnounceBy string

// The values of announceBy.
const (
	AnnounceByARP    AnnounceBy = "arp"    // the holder answers ARP and NDP
	AnnounceByBGP    AnnounceBy = "bgp"    // every node that can forward tells its BGP neighbours
	AnnounceByRoute  AnnounceBy = "route"  // every such node keeps a route for a routing daemon to export
	AnnounceByNotify AnnounceBy = "notify" // the holder's notify hook moves the address
)

// IsRouted reports whether a router spreads the VIP over all nodes that announce it, so that it has no holder.
func (a AnnounceBy) IsRouted() bool { return a == AnnounceByBGP || a == AnnounceByRoute }

// NeedsSubnet reports whether only a node whose subnet holds the VIP can draw it.
func (a AnnounceBy) NeedsSubnet() bool { return a == AnnounceByARP || a == "" }

// HasHolder reports whether the members choose one of them to draw the VIP's traffic.
func (v VIP) HasHolder() bool { return v.Announce && !v.AnnounceBy.IsRouted() }

// A RouteTable is the number of one of the kernel's routing tables.
type RouteTable uint32

// Notify is a hook that is told when this node becomes or stops being a VIP's holder. It has a Command or a URL,
// or is zero.
type Notify struct {
	Command []string // an absolute path, and its arguments
	URL     string
	// CAFile and TokenFile go with a URL.
	CAFile, TokenFile string
	Timeout           time.Duration
	// Interval is how often the holder calls again. It is zero unless the hook is what announces the VIP.
	Interval time.Duration
}

// IsSet reports whether there is a hook.
func (n Notify) IsSet() bool { return len(n.Command) > 0 || n.URL != "" }

// UsesTLS reports whether it has an https URL.
func (n Notify) UsesTLS() bool { return strings.HasPrefix(strings.ToLower(n.URL), "https:") }

const (
	defaultRouteTable RouteTable = 198
	localRouteTable   RouteTable = 255

	defaultNotifyTimeout  = 10 * time.Second
	defaultNotifyInterval = time.Minute
	minNotifyInterval     = time.Second
	maxCommandWords       = 64
)

// announcing reads the keys that say how a VIP's traffic is drawn. The VIP has its other settings already.
func (d *decoder) announcing(f fields, vip *VIP) {
	vip.AnnounceBy = choice(d, f["announceBy"], AnnounceByARP, AnnounceByBGP, AnnounceByRoute, AnnounceByNotify)
	vip.RouteTable = d.routeTable(f["routeTable"], vip.AnnounceBy)
	vip.Notify = d.notify(f["notify"], vip.AnnounceBy)

	switch {
	case !vip.Announce && vip.AnnounceBy != AnnounceByARP:
		d.failf(f["announceBy"], "announce: false says that xdplb does not announce this VIP at all; remove one of the two")
	case !vip.Announce && vip.Forwarding == ForwardingNone:
		d.failf(f["announce"], "with forwarding: none, only an announcement brings traffic to the holder; remove one of the two")
	case vip.AnnounceBy.IsRouted() && vip.Forwarding == ForwardingNone:
		d.failf(f["announceBy"], "with %s every node gets traffic, and with forwarding: none only a holder can serve it; "+
			"remove forwarding, or announce by arp or notify", vip.AnnounceBy)
	case vip.AnnounceBy == AnnounceByNotify && !vip.Notify.IsSet():
		d.failf(f["announceBy"], "there is no hook to move the address; add one, as in %q", "notify: {"+notifySection.example+"}")
	case vip.Notify.IsSet() && !vip.HasHolder():
		d.failf(f["notify"], "this VIP has no holder to tell of, as a router spreads it over the nodes; remove notify, or announce by arp or notify")
	}
}

func (d *decoder) routeTable(v value, by AnnounceBy) RouteTable {
	if by != AnnounceByRoute {
		if v.given() {
			d.failf(v, "only announceBy: route has a use for it; set that, or remove it")
		}
		return 0
	}
	table := number(d, v, 1, math.MaxUint32, defaultRouteTable)
	if table == localRouteTable {
		d.failf(v, "table %d holds the machine's own addresses; choose another, such as %d", table, defaultRouteTable)
	}
	return table
}

func (d *decoder) notify(v value, by AnnounceBy) Notify {
	if !v.given() {
		return Notify{}
	}
	f := d.mapping(v, notifySection)
	hook := Notify{
		Command:   d.command(f["command"]),
		URL:       d.hookURL(f["url"]),
		CAFile:    d.filePath(f["caFile"], ""),
		TokenFile: d.filePath(f["tokenFile"], ""),
		Timeout:   d.duration(f["timeout"], defaultNotifyTimeout),
	}
	if by == AnnounceByNotify {
		hook.Interval = d.duration(f["interval"], defaultNotifyInterval)
	}

	switch {
	case !hook.IsSet():
		d.failf(v, "there is nothing to call; add a command or a url, as in %q", notifySection.example)
	case len(hook.Command) > 0 && hook.URL != "":
		d.failf(f["url"], "a hook is a command or a url; remove one of the two")
	case hook.URL == "" && (hook.CAFile != "" || hook.TokenFile != ""):
		d.failf(f["caFile"].or(f["tokenFile"]), "only a url has a use for it; remove it, and let the command read its own files")
	case hook.CAFile != "" && !hook.UsesTLS():
		d.failf(f["caFile"], "an http url has no use for it; use https, or remove it")
	case hook.TokenFile != "" && !isConfidential(hook.URL):
		d.failf(f["tokenFile"], "the token would cross the network in the clear; use an https url")
	case by != AnnounceByNotify && f["interval"].given():
		d.failf(f["interval"], "a hook is called again only with announceBy: notify; set that, or remove it")
	case by == AnnounceByNotify && hook.Interval < minNotifyInterval:
		d.failf(f["interval"], "calls every %s would flood the provider; choose %s or more", hook.Interval, minNotifyInterval)
	}
	return hook
}

// isConfidential reports whether a request to the URL is encrypted, or stays on this machine.
func isConfidential(text string) bool {
	parsed, err := url.Parse(text)
	if err != nil {
		return false
	}
	address, _ := netip.ParseAddr(parsed.Hostname()) // A name is no loopback address.
	return parsed.Scheme == "https" || address.IsLoopback() || parsed.Hostname() == "localhost"
}

// command returns each word exactly as it was written.
func (d *decoder) command(list value) (words []string) {
	for _, entry := range d.list(list, maxCommandWords) {
		if _, ok := d.text(entry); !ok {
			return nil
		}
		word := entry.node.Value
		if strings.ContainsRune(word, 0) {
			d.failf(entry, "%s holds a NUL, which no program can be given; remove it", quote(word))
		}
		if len(words) == 0 && !filepath.IsAbs(word) {
			d.failf(entry, "%s is not a full path, and no shell will look for it; write one such as /usr/local/bin/move-ip, "+
				"and each argument as an entry of its own", quote(word))
		}
		words = append(words, word)
	}
	return words
}

// hookURL does not repeat the text in its messages, since a faulty URL may hold a password.
func (d *decoder) hookURL(v value) string {
	text, ok := d.text(v)
	if !ok {
		return ""
	}
	switch parsed, err := url.Parse(text); {
	case err != nil || parsed.Hostname() == "" || parsed.Scheme != "http" && parsed.Scheme != "https":
		d.failf(v, "this is not an http or https URL; write one such as https://hooks.example.com/vip")
	case parsed.User != nil:
		d.failf(v, "a user or password here would show wherever the config does; remove it, and use tokenFile")
	}
	return text
}
