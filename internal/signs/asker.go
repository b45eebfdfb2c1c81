package signs

import (
	"context"
	"errors"
	"maps"
	"net/netip"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/xdplb/xdplb/control/mailbox"
	"github.com/xdplb/xdplb/control/plan"
	"github.com/xdplb/xdplb/loader/table"
)

const (
	// linger keeps the sockets open between two spells of questions that follow closely.
	linger = 10 * time.Second
	// Findings are passed on at once, but in the long run no more often than this, since each costs a step.
	findingsInterval, findingsBurst = 20 * time.Millisecond, 8
)

// A Request says whom to ask. It must not be modified once it is handed over.
type Request struct {
	Queries     []plan.LifeQuery
	WitnessesOn []table.Ifindex
	// Insiders are the addresses of members, backends and VIPs, each with its MAC if it is a member's. None of
	// them is a witness.
	Insiders map[netip.Addr]table.MAC

	GoneAfter, ProbeInterval time.Duration
}

// Findings are the latest answers to a Request.
type Findings struct {
	Signs     map[netip.Addr]plan.Sign
	Witnessed map[table.Ifindex]time.Time
	// Err says why some means of asking can't be used.
	Err error
}

func (f Findings) equal(other Findings) bool {
	return maps.Equal(f.Signs, other.Signs) && maps.Equal(f.Witnessed, other.Witnessed) && (f.Err == nil) == (other.Err == nil)
}

// Hints are what the rest of the agent knows. Either may be nil. They are called from the Asker's goroutines.
type Hints struct {
	// Misses returns how many misses each member has sent back so far.
	Misses func() map[netip.Addr]uint64
	// Clients returns some clients of the VIPs that are on an interface's segment.
	Clients func(table.Ifindex) []netip.Addr
}

// An Asker turns Requests into Findings. While it has nobody to ask, it sends nothing and holds no socket.
type Asker struct {
	Wanted mailbox.Mailbox[Request]
	Found  mailbox.Mailbox[Findings]

	hints   Hints
	answers chan answer
	helpers sync.WaitGroup
	traffic *trafficWatcher

	request  Request
	machines map[netip.Addr]*subject
	panels   map[table.Ifindex]*panel
	// locateAt is when to read the routes and neighbours again.
	locateAt time.Time

	wire    *wire // nil while there has long been nobody to ask
	wireErr error
	lastUse time.Time

	found   Findings
	limiter *rate.Limiter
}

// NewAsker returns one that asks nobody yet.
func NewAsker(hints Hints) *Asker {
	answers := make(chan answer, 256)
	return &Asker{
		Wanted: mailbox.New[Request](), Found: mailbox.New[Findings](),
		hints: hints, answers: answers, traffic: newTrafficWatcher(hints.Misses, answers),
		panels:  map[table.Ifindex]*panel{},
		limiter: rate.NewLimiter(rate.Every(findingsInterval), findingsBurst),
	}
}

// Run asks until ctx ends.
func (a *Asker) Run(ctx context.Context) error {
	defer a.helpers.Wait()
	defer a.closeWire()
	a.helpers.Go(func() { a.traffic.run(ctx) })

	alarm := time.NewTimer(linger)
	defer alarm.Stop()
	for {
		select {
		case <-ctx.Done():
			return nil
		case request := <-a.Wanted:
			a.follow(time.Now(), request)
		case first := <-a.answers:
			a.hear(first)
			for range len(a.answers) {
				a.hear(<-a.answers)
			}
		case <-alarm.C:
		}
		now := time.Now()
		next := earliest(a.ask(ctx, now), a.publish(now))
		if next.IsZero() {
			alarm.Stop()
		} else {
			alarm.Reset(time.Until(next))
		}
	}
}

// follow keeps what is known of the machines that are still wanted, and forgets the others.
func (a *Asker) follow(now time.Time, request Request) {
	machines := map[netip.Addr]*subject{}
	for _, query := range request.Queries {
		if machines[query.Address] != nil {
			continue
		}
		machine := a.machines[query.Address]
		if machine == nil {
			machine = &subject{since: now}
		}
		machine.LifeQuery = query
		machines[query.Address] = machine
	}
	a.request, a.machines, a.locateAt = request, machines, now

	// A panel outlasts its use, since it knows which gateways answer.
	for _, link := range request.WitnessesOn {
		if a.panels[link] == nil {
			a.panels[link] = newPanel(link)
		}
	}
}

// subjects yields the machines and the witnesses that are being asked.
func (a *Asker) subjects(yield func(*subject) bool) {
	for _, machine := range a.machines {
		if !yield(machine) {
			return
		}
	}
	for _, link := range a.request.WitnessesOn {
		for _, witness := range a.panels[link].witnesses {
			if !yield(&witness.subject) {
				return
			}
		}
	}
}

// ask sends the questions that are due, and returns when the next are, or zero.
func (a *Asker) ask(ctx context.Context, now time.Time) (next time.Time) {
	if len(a.machines)+len(a.request.WitnessesOn) == 0 {
		return a.idle(now)
	}
	a.lastUse = now
	pace := paceOf(a.request)
	if !now.Before(a.locateAt) {
		a.locateAt = now.Add(pace.locate)
		a.openWire()
		a.locate(now, pace)
	}

	next = a.locateAt
	for s := range a.subjects {
		a.concludeControl(now, s)
		if !now.Before(s.due(pace)) {
			a.question(ctx, now, s, pace)
		}
		next = earliest(next, s.due(pace), s.proxy.controlEnds)
	}
	a.traffic.watch(now, a.machines, pace)
	return next
}

func (a *Asker) idle(now time.Time) (next time.Time) {
	if closeAt := a.lastUse.Add(linger); now.Before(closeAt) {
		return closeAt
	}
	a.closeWire()
	return time.Time{}
}

func (a *Asker) openWire() {
	if a.wire == nil {
		a.wire, a.wireErr = openWire(a.answers)
	}
}

func (a *Asker) closeWire() {
	if a.wire != nil {
		a.helpers.Go(a.wire.close) // The kernel takes its time over a packet socket.
	}
	a.wire, a.wireErr = nil, nil
}

func (a *Asker) locate(now time.Time, pace pace) {
	around := readSurroundings()
	for _, machine := range a.machines {
		machine.follow(around.wayTo(machine.Address, machine.Link))
	}
	for _, link := range a.request.WitnessesOn {
		a.panels[link].choose(now, around, a.request, a.hints, pace)
	}
}

// publish passes on new findings. If it is too soon for that, it returns when to try again.
func (a *Asker) publish(now time.Time) (next time.Time) {
	found := Findings{
		Signs: map[netip.Addr]plan.Sign{}, Witnessed: map[table.Ifindex]time.Time{},
		Err: errors.Join(a.wireErr, a.traffic.problem()),
	}
	for address, machine := range a.machines {
		if !machine.sign.At.IsZero() || machine.sign.Router.IsValid() {
			found.Signs[address] = machine.sign
		}
	}
	for _, link := range a.request.WitnessesOn {
		if at := a.panels[link].witnessed(); !at.IsZero() {
			found.Witnessed[link] = at
		}
	}

	switch {
	case found.equal(a.found):
	case a.limiter.AllowN(now, 1):
		a.found = found
		a.Found.Put(found)
	default:
		return now.Add(findingsInterval)
	}
	return time.Time{}
}

// earliest ignores the times that are zero.
func earliest(times ...time.Time) (first time.Time) {
	for _, t := range times {
		if first.IsZero() || !t.IsZero() && t.Before(first) {
			first = t
		}
	}
	return first
}
