package config

import (
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"slices"
	"strings"
)

const fingerprintSize = 4 // bytes: enough to show a difference that nobody is hiding

// Fingerprint returns eight hex digits that are the same on nodes whose shared settings agree: the timers and each
// VIP's Fingerprint. Paths, interfaces, attach, priority, role, peers, metricsAddress and the order of lists do not count.
func (c Config) Fingerprint() string {
	facts := []string{fmt.Sprintf("timers %d %d", c.ProbeInterval, c.GoneAfter)}
	for _, vip := range c.VIPs {
		facts = append(facts, "vip "+vip.Fingerprint())
	}
	return digest(facts)
}

// Fingerprint is Config.Fingerprint for one VIP, to compare nodes that share only some of their VIPs.
func (v VIP) Fingerprint() string {
	facts := []string{fmt.Sprintf("vip %s %s %t %s", v.Address, v.Forwarding, v.Announce, v.OnConflict)}
	// The default adds nothing, so that versions without the key get the same digits.
	if v.OtherPorts == OtherPortsDrop {
		facts = append(facts, "other ports dropped")
	}
	for _, s := range v.Services {
		facts = append(facts, fmt.Sprintf("service %s %d %d %s %q %d %d %d",
			s.Name, s.Port, s.TargetPort, s.Check.Type, s.Check.Path, s.Check.Port, s.Check.Interval, s.Check.Timeout))
	}
	return digest(facts)
}

func digest(facts []string) string {
	slices.Sort(facts)
	sum := sha256.Sum256([]byte(strings.Join(facts, "\n")))
	return hex.EncodeToString(sum[:fingerprintSize])
}
