package simulation

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/loader/table"
)

// One seed in udpShare has a UDP service beside each TCP one that can have it.
const udpShare = 5

// assemble makes a random cluster, and boots most of it.
func (w *world) assemble() {
	members := strings.Fields("a b c d e")[:pick(w, 2, 2, 3, 3, 3, 3, 4, 5)]
	vips, mixed := pick(w, 1, 1, 1, 2, 2, 3), w.chance(0.3)
	settings, listed := fmt.Sprintf("vips=%d", vips), false
	for v := range vip(vips) {
		mode := pick(w, "", "", "", "", "forwarding=direct", "forwarding=tunnel", "forwarding=nat", "forwarding=nat", "forwarding=none", "forwarding=none", "announce=false", "onConflict=claim")
		if mode != "" {
			settings += fmt.Sprintf(" %s.%s", v, mode)
		}
		if allowsBackends(config.Forwarding(strings.TrimPrefix(mode, "forwarding="))) && w.chance(0.2) {
			settings += fmt.Sprintf(" %s.backends=%s", v, w.someBackends())
			listed = true
		}
		if mode != "forwarding=nat" && w.seed%udpShare == 0 {
			settings += fmt.Sprintf(" %s.ports=6443,6443/udp", v)
		}
	}
	w.settings = settings
	for _, name := range members {
		priority := 100
		if mixed {
			priority = pick(w, 0, 50, 100, 100, 150)
		}
		w.run("nodes %s priority=%d peers=%s %s", name, priority, strings.Join(members, ","), settings)
	}
	if len(members) > 2 && w.chance(0.2) {
		w.run("%s %s", pick(w, "behind-router", "behind-router", "other-subnet"), members[len(members)-1])
	}
	if listed {
		w.run("servers s t ports=6443,80")
		if w.chance(0.3) {
			w.run("behind-router t")
		}
	}
	if w.chance(0.25) {
		w.run("nodes k role=client peers=%s %s", strings.Join(members, ","), settings)
		w.run("own-clients k")
	}
	w.run("own-clients %s", pick(w, members...))
	if w.chance(0.15) {
		w.run("%s %s", pick(w, filters...), pick(w, append(members, strings.Join(members, " "))...))
	}

	w.run("dial 6443,6443,80")
	for _, m := range w.machines {
		if w.chance(0.85) {
			w.bootAndServe(m)
			w.wait(w.upTo(100 * time.Millisecond))
		}
	}
	w.wait(pick(w, 0, time.Second, time.Second, time.Second))
	w.startFlows()
	w.run("network %d%% %dms", pick(w, 0, 0, 2, 10, 25), pick(w, 0, 0, 5, 30))
}

func (w *world) startFlows() {
	for v, entry := range w.machines[0].config.VIPs {
		for _, service := range those(entry.Services, func(s config.Service) bool { return s.Protocol == table.UDP }) {
			w.run("vip %s", vip(v))
			w.run("flows %s 8 500ms", service.PortID())
		}
	}
}

func allowsBackends(forwarding config.Forwarding) bool {
	return forwarding != config.ForwardingDirect && forwarding != config.ForwardingNone
}

func (w *world) someBackends() string { return pick(w, "s,t", "s,t", "s", "t", "a,s,t", "a,b,s") }

func (w *world) bootAndServe(m *machine) {
	w.run("boot %s", m.name)
	w.run("serve %s", m.name)
}

func (w *world) injectFaults() {
	for range 2 + w.random.IntN(10) {
		m := w.pickVictim()
		if !w.maybeRevive(m) {
			w.injectFault(m)
		}
		w.wait(w.upTo(pick(w, 5*time.Millisecond, 100*time.Millisecond, 600*time.Millisecond, 2500*time.Millisecond)))
	}
}

// pickVictim favours holders.
func (w *world) pickVictim() *machine {
	answerers := w.answerers(vip(w.random.IntN(int(w.vips))))
	if len(answerers) > 0 && answerers[0] != w.stranger && w.chance(0.3) {
		return w.machineAt(answerers[0].mac)
	}
	return pick(w, w.machines...)
}

// maybeRevive often undoes an earlier fault, and reports whether it did.
func (w *world) maybeRevive(m *machine) bool {
	switch {
	case m.kernel == nil && w.chance(0.7):
		w.bootAndServe(m)
	case m.kernel != nil && m.agent == nil && !m.agentless && w.chance(0.6):
		w.run("start %s", m.name)
	case m.unplugged && w.chance(0.6):
		w.run("plug %s", m.name)
	case m.filter != filterNothing && w.chance(0.4):
		w.run("unfilter %s", m.name)
	case m.config.Role == config.RoleClient && m.name != "k" && w.chance(0.7):
		w.changeRole(m, config.RoleMember)
	default:
		return false
	}
	return true
}

var (
	filters       = strings.Fields("filter filter-state filter-tunnel")
	machineFaults = strings.Fields("power-off power-off reboot unplug partition partition heal heal crash unready unlisten serve serve listen readdress")
	nodeFaults    = slices.Concat(machineFaults, strings.Fields("kill kill stop restart stall drain undrain reload reload stranger replay interrupt filter block detach role"))
)

func (w *world) injectFault(m *machine) {
	faults := nodeFaults
	if m.agentless {
		faults = machineFaults
	}
	switch fault := pick(w, faults...); fault {
	case "reboot":
		w.run("power-off %s", m.name)
		w.bootAndServe(m)
	case "restart":
		w.run("kill %s", m.name)
		w.run("start %s", m.name)
	case "stall", "block":
		w.run("%s %s %dms", fault, m.name, pick(w, 70, 400, 1200, 3000))
	case "filter":
		w.run("%s %s", pick(w, filters...), m.name)
	case "partition":
		w.splitOff(m)
	case "reload":
		w.run("configure %s %s", m.name, w.someSetting(m))
		w.run("serve %s", m.name)
	case "role":
		w.changeRole(m, config.RoleClient)
	case "stranger":
		w.run("vip %s", vip(w.random.IntN(int(w.vips))))
		w.run("stranger %s", pick(w, "arrives", "leaves"))
	case "heal", "replay":
		w.run("%s", fault)
	default:
		w.run("%s %s", fault, m.name)
	}
}

func (w *world) someSetting(m *machine) string {
	for v, entry := range m.config.VIPs {
		if len(entry.Services[0].Backends) > 0 && w.chance(0.5) {
			return fmt.Sprintf("%s.backends=%s", vip(v), w.someBackends())
		}
	}
	if w.vips > 1 && w.chance(0.3) {
		return pick(w, "vips=1", w.settings)
	}
	return pick(w, "ports=6443,80", "ports=80", "ports=6443", "priority=0", "priority=100", "priority=150", "weight=300")
}

// changeRole takes a restart. A spell as a client may be one of the last release's.
func (w *world) changeRole(m *machine, role config.Role) {
	w.run("kill %s", m.name)
	if role == config.RoleClient && w.chance(0.3) {
		w.run("released-client %s", m.name)
		return
	}
	w.run("configure %s role=%s", m.name, role)
	w.run("start %s", m.name)
}

// splitOff parts a machine from another. Each other host joins one side, or goes on reaching both.
func (w *world) splitOff(m *machine) {
	other := pick(w, those(w.machines, func(other *machine) bool { return other != m })...)
	sides := [3][]string{{m.name}, {other.name}}
	for _, h := range w.hosts {
		if !slices.Contains([]*host{m.host, other.host, w.stranger, w.router}, h) {
			side := pick(w, 0, 1, 1, 2)
			sides[side] = append(sides[side], h.name)
		}
	}
	w.run("partition %s %s %s", strings.Join(sides[0], " "), pick(w, "|", "|", ">"), strings.Join(sides[1], " "))
}
