package chaos

import "slices"

// An effect is what a fault does to its victim, or to all. The checker reasons by these, and not by how they came about.
type effect uint16

const (
	// silent members look alike from outside.
	silent effect = 1 << iota
	// unattended members have a dataplane and no agent at work.
	unattended
	// forgetful members get a new agent, which has none of the others' connection lists.
	forgetful
	// obstructed members do not serve clients, although they answer the other members.
	obstructed
	// notServing backends fail their checks.
	notServing
	// misheard members' echoes are lost or late.
	misheard
	// unreported members' reports are lost or late.
	unreported
	// parted members do not reach some others, which plain TCP does not feel.
	parted
	// lossy networks drop anybody's frames.
	lossy

	absent = silent | unattended
)

var effectsOf = map[kind]effect{
	powerCut:       silent | forgetful,
	cablePull:      silent,
	frozenMachine:  silent,
	killedAgent:    unattended | forgetful,
	upgrade:        unattended | forgetful,
	frozenAgent:    unattended,
	firewall:       obstructed,
	badRoute:       obstructed,
	killedBackend:  notServing,
	unreadyBackend: notServing,
	lostEchoes:     misheard,
	delayedControl: misheard | unreported,
	lostGossip:     unreported,
	partition:      parted,
	switchPause:    lossy,
	steadyLoss:     lossy,
}

func (f fault) causes(some effect) bool { return effectsOf[f.kind]&some != 0 }

// parts reports whether one of the members is on a side of the partition.
func (f fault) parts(some group) bool { return (f.from|f.to)&some != 0 }

// separates reports whether the partition lies between one of these members and one of those.
func (f fault) separates(these, those group) bool {
	return f.from&these != 0 && f.to&those != 0 || f.from&those != 0 && f.to&these != 0
}

// strikesClients reports whether plain TCP suffers from it.
func (f fault) strikesClients() bool { return f.causes(silent | obstructed | lossy) }

// causing selects the incidents that have one of the effects, and those of the further kinds.
func (h history) causing(some effect, further ...kind) history {
	return h.where(func(i incident) bool { return i.causes(some) || slices.Contains(further, i.kind) })
}
