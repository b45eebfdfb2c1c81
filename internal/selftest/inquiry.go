package selftest

import (
	"cmp"
	"net/netip"
	"slices"
	"time"

	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/loader"
	"github.com/xdplb/xdplb/loader/table"
)

const (
	// panelSize is how many suspects, and how many known clients, one round probes.
	panelSize = 5
	// acquittalTime spares the known clients, whose addresses a firewall may ration, while a shut-out one keeps trying.
	acquittalTime = 10 * time.Second
	// referenceLifetime is how long the route of a served client stands before another is noted.
	referenceLifetime = time.Minute
	// refutationsToMislead is more than one, since a firewall may close between a handshake and its sample.
	refutationsToMislead = 2
	// faultLifetime ends a fault of a backend that still gets clients, once none of them stalls any more.
	faultLifetime = time.Minute
	// A guess is a fault that spoofed SYNs could have caused. It ends, so that real clients decide again, and lasts
	// twice as long each time. The first outlasts the 63 s for which the kernel keeps a stalled handshake.
	firstGuessLifetime, maxGuessLifetime = 75 * time.Second, 10 * time.Minute
)

// An inquiry finds out whether a backend fails one kind of client. A stalled handshake proves nothing, since any
// client can cause one. It only names a suspect, and the node's own stack is then asked.
type inquiry struct {
	clients plan.Clients
	test    plan.SelfTest
	// fault is zero while such clients are served.
	fault     plan.Fault
	lastStall time.Time
	// lapsedGuess is how long the latest guess lasted, if no client has been served since.
	lapsedGuess time.Duration

	sightings []loader.Sighting
	looked    bool
	// examined has the stalled clients that have sent no SYN since they were suspects.
	examined []loader.Sighting
	probedAt time.Time
	// acquitted has the known clients that went unanswered at acquittedAt, while most others did not.
	acquitted   []plan.Probe
	acquittedAt time.Time
	// reference is the way to a client that was being served.
	reference struct {
		probe   plan.Probe
		route   plan.Route
		notedAt time.Time
	}
	// refutations counts the samples in a row that went unanswered, although their clients had just been served.
	refutations int

	// These are about the present look.
	served   bool // a handshake has completed
	suspects []plan.Probe
	sample   plan.Probe // for the next reference
}

func (q *inquiry) probeFrom(client netip.Addr) plan.Probe {
	return plan.Probe{From: client, To: q.test.Service}
}

func (q *inquiry) hasFault() bool { return q.fault != plan.Fault{} }

// isProven reports whether such clients exist: one has completed a handshake.
func (q *inquiry) isProven() bool { return slices.ContainsFunc(q.sightings, isKnown) }

// isMisled reports whether probes fare worse than the clients that they stand for, as behind a filter on MACs.
func (q *inquiry) isMisled() bool { return q.refutations >= refutationsToMislead }

func (q *inquiry) open(now time.Time, test plan.SelfTest, sightings []loader.Sighting) (probes []plan.Probe) {
	q.test, q.suspects, q.sample = test, nil, plan.Probe{}
	served, stalled := compare(q.sightings, sightings)
	// The first look finds the handshakes of long ago. Once the backend is out, a stalled client's next SYN goes to
	// another, and the ACK that is meant for that one passes here for a completion.
	q.served = served.IsValid() && q.looked && !test.TakenOut
	q.sightings, q.looked = sightings, true
	q.examined = slices.DeleteFunc(q.examined, func(s loader.Sighting) bool { return !slices.Contains(stalled, s) })
	if now.Sub(q.probedAt) >= probeInterval {
		q.nameSuspects(now, stalled)
	}
	if q.served && now.Sub(q.reference.notedAt) >= referenceLifetime {
		q.sample = q.probeFrom(served)
		return append(slices.Clone(q.suspects), q.sample)
	}
	return q.suspects
}

func (q *inquiry) nameSuspects(now time.Time, stalled []loader.Sighting) {
	if q.hasFault() {
		q.suspects = append(q.suspects, q.probeFrom(q.fault.Source))
	}
	for _, s := range stalled {
		if len(q.suspects) < panelSize && !slices.Contains(q.examined, s) && !q.isAcquitted(now, s) {
			q.suspects, q.examined, q.lastStall = append(q.suspects, q.probeFrom(s.Client)), append(q.examined, s), now
		}
	}
	if len(q.suspects) > 0 {
		q.probedAt = now
	}
}

// compare returns a client that has completed a handshake between two looks, and those that have waited for one
// throughout, the known first. A stranger must have tried twice, which a flood's random addresses do not.
func compare(before, after []loader.Sighting) (served netip.Addr, stalled []loader.Sighting) {
	for _, now := range after {
		var earlier loader.Sighting
		if i, found := slices.BinarySearchFunc(before, now.Client, byClient); found {
			earlier = before[i]
		}
		switch {
		case now.Completions > earlier.Completions:
			served = now.Client
		case earlier.SYNs > 0 && (isKnown(now) || now.SYNs > 1):
			stalled = append(stalled, now)
		}
	}
	slices.SortStableFunc(stalled, mostServedFirst)
	return served, stalled
}

func byClient(s loader.Sighting, client netip.Addr) int { return s.Client.Compare(client) }
func mostServedFirst(a, b loader.Sighting) int          { return cmp.Compare(b.Completions, a.Completions) }
func isKnown(s loader.Sighting) bool                    { return s.Completions > 0 }

func (q *inquiry) isAcquitted(now time.Time, s loader.Sighting) bool {
	return now.Sub(q.acquittedAt) < acquittalTime && (!isKnown(s) || slices.Contains(q.acquitted, q.probeFrom(s.Client)))
}

// known returns probes from the clients that have been served most.
func (q *inquiry) known() (probes []plan.Probe) {
	for _, s := range slices.SortedStableFunc(slices.Values(q.sightings), mostServedFirst) {
		if isKnown(s) && len(probes) < panelSize {
			probes = append(probes, q.probeFrom(s.Client))
		}
	}
	return probes
}

// controls tell a fault that concerns all such clients from one that concerns a suspect alone.
func (q *inquiry) controls(found outcomes) []plan.Probe {
	switch {
	case found.countAnswered(q.suspects) < len(q.suspects):
		return q.known()
	case len(q.suspects) > 0 && !q.served:
		return []plan.Probe{q.routeControl()}
	default:
		return nil
	}
}

// routeControl is a probe whose route no client can choose, as it could by spoofing a pod's address.
func (q *inquiry) routeControl() plan.Probe {
	switch {
	case q.reference.route != "":
		return q.reference.probe
	case q.clients == plan.ClientsLocal:
		return q.suspects[0]
	default:
		return q.probeFrom(table.FarawayLike(q.test.Service.VIP))
	}
}

func (q *inquiry) conclude(now time.Time, found outcomes) {
	if sampled, put := found[q.sample]; put {
		q.noteSample(now, sampled)
	}

	unanswered := slices.IndexFunc(q.suspects, func(suspect plan.Probe) bool { return found[suspect].failed() })
	switch {
	case unanswered >= 0:
		q.fault = q.judgeUnanswered(now, q.suspects[unanswered], found)
	case q.served && q.fault.Obstacle == plan.ObstacleWrongRoute:
		q.fault = plan.Fault{}
	case len(q.suspects) > 0:
		q.fault = q.judgeRoute(found)
	}
	q.lapse(now)
}

// noteSample leaves the next sample due while it is open whether the probes mislead.
func (q *inquiry) noteSample(now time.Time, sampled outcome) {
	if !sampled.failed() {
		q.reference.probe, q.reference.route, q.reference.notedAt = q.sample, sampled.route, now
		q.refutations, q.lapsedGuess = 0, 0
		return
	}
	q.refutations++
	if q.isMisled() {
		q.reference.notedAt = now
	}
}

// judgeUnanswered lets the known clients vote, so that one that is banned, or a spoofed address, is no fault.
func (q *inquiry) judgeUnanswered(now time.Time, suspect plan.Probe, found outcomes) plan.Fault {
	known := q.known()
	if len(known) > 0 && 2*found.countAnswered(known) >= len(known) {
		q.acquitted, q.acquittedAt = slices.DeleteFunc(slices.Clone(q.suspects), func(p plan.Probe) bool { return !found[p].failed() }), now
		return plan.Fault{}
	}
	// A known client is the better example: the other members are likely to answer it.
	if i := slices.IndexFunc(known, func(p plan.Probe) bool { return found[p].failed() }); i >= 0 {
		suspect = known[i]
	}
	return q.faultOf(suspect, found[suspect])
}

// judgeRoute is for suspects that are answered and stall all the same. Their route is in doubt only if it has
// replaced one that worked, or if none has ever worked.
func (q *inquiry) judgeRoute(found outcomes) plan.Fault {
	control := q.routeControl()
	way, put := found[control]
	if q.served || !put || way.failed() {
		return plan.Fault{}
	}
	// The suspects of an earlier fault are no evidence against the route that has just mended it.
	unchanged := q.fault.Obstacle == plan.ObstacleWrongRoute && q.fault.Route == way.route
	mended := q.hasFault() && !unchanged
	isTheirs := slices.ContainsFunc(q.suspects, func(suspect plan.Probe) bool { return found[suspect].route == way.route })
	isTrusted := way.route == q.reference.route || way.route == routeOnLink
	if mended || !isTheirs || isTrusted {
		return plan.Fault{}
	}
	return q.faultOf(control, outcome{plan.ObstacleWrongRoute, way.route})
}

func (q *inquiry) faultOf(example plan.Probe, result outcome) plan.Fault {
	return plan.Fault{
		Port: q.test.Service.Port.Number, Clients: q.clients, Source: example.From,
		Obstacle: result.obstacle, Route: result.route, Proven: q.isProven(),
	}
}

// lapse ends a fault that no client has met for long enough.
func (q *inquiry) lapse(now time.Time) {
	quiet := now.Sub(q.lastStall)
	isGuess := q.hasFault() && (!q.fault.Proven || q.fault.Obstacle == plan.ObstacleWrongRoute)
	guessLifetime := min(max(firstGuessLifetime, 2*q.lapsedGuess), maxGuessLifetime)
	switch {
	case !q.test.TakenOut && quiet >= faultLifetime:
		q.fault = plan.Fault{}
	case isGuess && quiet >= guessLifetime:
		q.fault, q.lapsedGuess = plan.Fault{}, guessLifetime
	}
}
