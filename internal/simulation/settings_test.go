package simulation

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/loader/table"
)

const checkInterval, checkTimeout = 500 * time.Millisecond, time.Second

func defaultConfig() config.Config {
	return config.Config{
		Role: config.RoleMember, Priority: config.DefaultPriority, ProbeInterval: probeInterval, GoneAfter: goneAfter,
		VIPs: []config.VIP{{
			Address: vip(0).address(), Forwarding: config.ForwardingAuto, Announce: true, OnConflict: config.ConflictWait,
			Services: []config.Service{serviceOn(tcp(apiPort))},
		}},
	}
}

func serviceOn(port table.PortID) config.Service {
	check := config.Check{Type: config.CheckTCP, Port: port.Number, Interval: checkInterval, Timeout: checkTimeout}
	return config.Service{Name: "service", Port: port.Number, Protocol: port.Protocol, TargetPort: port.Number, Check: check}
}

func portsOf(cfg config.Config) (ports []table.PortID) {
	for _, entry := range cfg.VIPs {
		for _, service := range entry.Services {
			ports = append(ports, service.PortID())
		}
	}
	slices.SortFunc(ports, table.PortID.Compare)
	return slices.Compact(ports)
}

// vipConfig is zero for a VIP that the machine does not have.
func (m *machine) vipConfig(v vip) config.VIP {
	if int(v) >= len(m.config.VIPs) {
		return config.VIP{}
	}
	return m.config.VIPs[v]
}

func (m *machine) serviceConfig(v vip, port table.PortID) (config.Service, bool) {
	services := m.vipConfig(v).Services
	i := slices.IndexFunc(services, func(s config.Service) bool { return s.PortID() == port })
	if i < 0 {
		return config.Service{}, false
	}
	return services[i], true
}

// set changes a config without touching what it shares with earlier ones.
func (w *world) set(cfg *config.Config, setting string) {
	cfg.VIPs = slices.Clone(cfg.VIPs)
	switch key, value, _ := strings.Cut(setting, "="); key {
	case "priority":
		cfg.Priority = config.Priority(w.parseNumber(value))
	case "weight":
		cfg.Weight = config.Weight(w.parseNumber(value))
	case "role":
		cfg.Role = config.Role(value)
	case "probeInterval":
		cfg.ProbeInterval = w.parseDuration(value)
	case "peers":
		cfg.Peers = parsePeers(value)
	case "vips":
		w.setVIPCount(cfg, vip(w.parseNumber(value)))
	default:
		only, bareKey, prefixed := strings.Cut(key, ".")
		for i := range cfg.VIPs {
			if !prefixed {
				w.setOnVIP(&cfg.VIPs[i], key, value)
			} else if only == vip(i).String() {
				w.setOnVIP(&cfg.VIPs[i], bareKey, value)
			}
		}
	}
}

// setVIPCount drops the last VIPs, or adds some with the default settings.
func (w *world) setVIPCount(cfg *config.Config, count vip) {
	for v := vip(len(cfg.VIPs)); v < count; v++ {
		added := defaultConfig().VIPs[0]
		added.Address = v.address()
		cfg.VIPs = append(cfg.VIPs, added)
	}
	cfg.VIPs, w.vips = cfg.VIPs[:count], max(w.vips, count)
}

func (w *world) setOnVIP(entry *config.VIP, key, value string) {
	switch key {
	case "ports":
		backends := entry.Services[0].Backends
		entry.Services = nil
		for _, port := range w.parsePorts(value) {
			entry.Services = append(entry.Services, serviceOn(port))
		}
		listBackends(entry.Services, backends)
	case "backends":
		entry.Services = slices.Clone(entry.Services)
		listBackends(entry.Services, parsePeers(value))
	case "forwarding":
		entry.Forwarding = config.Forwarding(value)
	case "onConflict":
		entry.OnConflict = config.OnConflict(value)
	case "announceBy":
		entry.AnnounceBy = config.AnnounceBy(value)
		entry.Notify = config.Notify{Timeout: 10 * time.Second, Interval: time.Minute}
	case "announce":
		entry.Announce = value == "true"
	default:
		w.fail(fmt.Errorf("unknown setting %q", key))
	}
}

// listBackends leaves out the UDP services, which may have no list.
func listBackends(services []config.Service, backends []config.Peer) {
	for i := range services {
		if services[i].Protocol == table.TCP {
			services[i].Backends = backends
		}
	}
}

// parsePeers takes the machines' names for DNS names.
func parsePeers(list string) (peers []config.Peer) {
	for name := range strings.FieldsFuncSeq(list, func(r rune) bool { return r == ',' }) {
		peers = append(peers, config.Peer{Name: name})
	}
	return peers
}
