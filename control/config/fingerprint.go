package config

import (
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"slices"
	"strings"

	"github.com/xdplb/xdplb/loader/table"
)

const fingerprintSize = 4 // bytes: enough to show a difference that nobody is hiding

// Fingerprint returns eight hex digits that are the same on nodes whose shared settings agree: the timers and each
// VIP's Fingerprint. Paths, interfaces, attach, priority, weight, role, peers, metricsAddress, bgp, routeTable, notify and
// the order of lists do not count. It equals ReleasedFingerprint unless the config uses a key which that leaves out.
func (c Config) Fingerprint() string { return c.fingerprintWith(VIP.Fingerprint) }

// ReleasedFingerprint is the fingerprint as the first release computes it, without the keys that came later.
// That release warns of any member whose digits differ from its own, so these are the ones to show it.
func (c Config) ReleasedFingerprint() string {
	return c.fingerprintWith(func(v VIP) string { return digest(v.releasedFacts()) })
}

func (c Config) fingerprintWith(fingerprintOf func(VIP) string) string {
	facts := []string{fmt.Sprintf("timers %d %d", c.ProbeInterval, c.GoneAfter)}
	for _, vip := range c.VIPs {
		facts = append(facts, "vip "+fingerprintOf(vip))
	}
	return digest(facts)
}

// Fingerprint is Config.Fingerprint for one VIP, to compare nodes that share only some of their VIPs.
func (v VIP) Fingerprint() string { return digest(slices.Concat(v.releasedFacts(), v.laterFacts())) }

// releasedFacts must never change. To that release, a VIP announced by bgp or route is one with announce: false.
func (v VIP) releasedFacts() []string {
	facts := []string{fmt.Sprintf("vip %s %s %t %s", v.Address, v.Forwarding, v.HasHolder(), v.OnConflict)}
	for _, s := range v.Services {
		facts = append(facts, fmt.Sprintf("service %s %d %d %s %q %d %d %d",
			s.Name, s.Port, s.TargetPort, s.Check.Type, s.Check.Path, s.Check.Port, s.Check.Interval, s.Check.Timeout))
	}
	return facts
}

// laterFacts has nothing for a setting at its default, so that a new key leaves the digits of existing files alone.
func (v VIP) laterFacts() (facts []string) {
	if !v.AnnounceBy.NeedsSubnet() {
		facts = append(facts, "announced by "+string(v.AnnounceBy))
	}
	if v.OtherPorts == OtherPortsDrop {
		facts = append(facts, "other ports dropped")
	}
	if v.PreferLocal {
		facts = append(facts, "local preferred")
	}
	for _, s := range v.Services {
		if rise, fall := s.Check.Thresholds(); rise != defaultRise || fall != defaultFall {
			facts = append(facts, fmt.Sprintf("thresholds %s %d %d", s.PortID(), rise, fall))
		}
		if s.Protocol == table.UDP {
			facts = append(facts, "udp "+s.Name)
		}
		if s.ByLoad {
			facts = append(facts, fmt.Sprintf("by load %d", s.Port))
		}
		for _, backend := range s.Backends {
			facts = append(facts, fmt.Sprintf("backend %d %s", s.Port, backend))
		}
	}
	return facts
}

func digest(facts []string) string {
	slices.Sort(facts)
	sum := sha256.Sum256([]byte(strings.Join(facts, "\n")))
	return hex.EncodeToString(sum[:fingerprintSize])
}
