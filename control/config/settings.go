package config

import (
	"math"
	"slices"
	"time"
)

// DefaultProbeInterval is the time between rounds of echoes where the config names none.
const DefaultProbeInterval = 20 * time.Millisecond

const (
	defaultGoneAfter = 2 * time.Second

	// missesToSuspect is how many echoes a member misses before it is Suspect, which must come before Gone.
	missesToSuspect = 3
)

// config reads the top level. Addresses in only, if there are any, take the place of the file's list of VIPs.
func (d *decoder) config(root value, top fields, only value) Config {
	cfg := Config{
		KeyFile:        d.filePath(top["keyFile"], DefaultKeyFile),
		Interface:      d.interfaceName(top["interface"], ""),
		Attach:         choice(d, top["attach"], AttachAuto, AttachNative, AttachGeneric, AttachTC),
		Priority:       number(d, top["priority"], 0, math.MaxUint8, DefaultPriority),
		Weight:         zeroAt(DefaultWeight, number(d, top["weight"], 1, MaxWeight, DefaultWeight)),
		Role:           choice(d, top["role"], RoleMember, RoleClient),
		ProbeInterval:  d.duration(top["probeInterval"], DefaultProbeInterval),
		GoneAfter:      d.duration(top["goneAfter"], defaultGoneAfter),
		MetricsAddress: d.metricsAddress(top["metricsAddress"]),
	}
	if from := top["keyFrom"]; from.given() {
		cfg.KeyFrom = choice(d, from, KeyFromKubeadm)
	}
	if suspect := missesToSuspect * cfg.ProbeInterval; cfg.GoneAfter <= suspect {
		d.failf(top["goneAfter"].or(top["probeInterval"]),
			"a member would be Gone after %s, no later than it is Suspect after %s; make goneAfter more than %d times probeInterval",
			cfg.GoneAfter, suspect, missesToSuspect)
	}

	cfg.VIPs = d.vips(top["vips"], cfg)
	if only.given() {
		cfg.VIPs = d.chosenVIPs(only, cfg)
	}
	if len(cfg.VIPs) == 0 {
		d.failf(top["vips"].or(root), `no VIP is given; add %q, or pass --vip`, topSection.example)
	}

	cfg.Peers = d.peers(top["peers"], cfg.VIPs)
	if cfg.Role == RoleClient && len(cfg.Peers) == 0 {
		d.failf(top["role"], "a client cannot discover the masters; list them in peers, or pass --peers")
	}
	return cfg
}

func (d *decoder) peers(list value, vips []VIP) []Peer {
	var peers []Peer
	for _, entry := range d.list(list, MaxPeers) {
		peer := d.peer(entry)
		if slices.Contains(peers, peer) {
			d.failf(entry, "%s is listed twice; remove one", peer)
		}
		if indexOfVIP(vips, peer.Address) >= 0 {
			d.failf(entry, "%s is a VIP; list the machines' own addresses", peer)
		}
		peers = append(peers, peer)
	}
	return peers
}
