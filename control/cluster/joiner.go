package cluster

import (
	"errors"
	"maps"
	"net/netip"
	"sync"
	"time"
)

const (
	// maxBeaconJoins bounds the connections that beacons can cause at once. Members and peers don't count,
	// so a storm of beacons can't crowd them out.
	maxBeaconJoins = 16
	retryAfter     = 900 * time.Millisecond
	rejoinAfter    = 5 * time.Second
	// forgetAttemptsAfter is also how long a failure is reported after the last attempt.
	forgetAttemptsAfter = 10 * time.Second
)

// Why a member could not be joined.
var (
	ErrOtherKey    = errors.New("it has another key: `xdplb status` shows each node's, so replace the odd one's key file, or give it another VIP")
	ErrUnreachable = errors.New("its gossip port can't be reached: start xdplb there and open TCP and UDP port 7460, or if it has left, take it out of `peers`")
)

// IsOddOneOut reports whether a node should suspect its own key, given how many others refuse it and how many share it.
func IsOddOneOut(refusers, sharers int) bool { return refusers > sharers+1 }

// A joiner exchanges all known reports with other nodes, each in the background and one at a time.
type joiner struct {
	exchange func(netip.Addr) error

	mutex       sync.Mutex
	attempts    map[netip.Addr]*attempt
	beaconJoins int // the running attempts that a beacon caused
}

type attempt struct {
	running  bool
	finished time.Time
	err      error
}

func newJoiner(exchange func(netip.Addr) error) *joiner {
	return &joiner{exchange: exchange, attempts: map[netip.Addr]*attempt{}}
}

// A trigger is why an address is worth an exchange.
type trigger int

const (
	triggerMember trigger = iota
	triggerPeer
	triggerBeacon
)

// Sync exchanges reports with a known member.
func (j *joiner) Sync(address netip.Addr) { j.start(address, triggerMember) }

// JoinPeer exchanges reports with one of the config's peers, unless that was tried a moment ago.
func (j *joiner) JoinPeer(address netip.Addr) { j.start(address, triggerPeer) }

// FollowBeacon does the same for a beacon's sender, unless too many such exchanges are under way.
func (j *joiner) FollowBeacon(address netip.Addr) { j.start(address, triggerBeacon) }

func (j *joiner) start(address netip.Addr, why trigger) {
	byBeacon := why == triggerBeacon
	j.mutex.Lock()
	defer j.mutex.Unlock()
	j.forget()

	last := j.attempts[address]
	if last == nil {
		last = new(attempt)
	}
	tooSoon := why != triggerMember && last.recent()
	tooMany := byBeacon && j.beaconJoins >= maxBeaconJoins
	if last.running || tooSoon || tooMany {
		return
	}
	last.running, j.attempts[address] = true, last
	if byBeacon {
		j.beaconJoins++
	}

	go func() {
		err := j.exchange(address)
		if err != nil && !errors.Is(err, ErrOtherKey) {
			err = ErrUnreachable
		}
		j.mutex.Lock()
		defer j.mutex.Unlock()
		*last = attempt{finished: time.Now(), err: err}
		if byBeacon {
			j.beaconJoins--
		}
	}()
}

func (a *attempt) recent() bool {
	if errors.Is(a.err, ErrUnreachable) {
		return time.Since(a.finished) < retryAfter
	}
	return time.Since(a.finished) < rejoinAfter
}

func (j *joiner) forget() {
	maps.DeleteFunc(j.attempts, func(_ netip.Addr, a *attempt) bool {
		return !a.running && time.Since(a.finished) > forgetAttemptsAfter
	})
}

// Failures returns the nodes with which the latest exchange failed.
func (j *joiner) Failures() map[netip.Addr]error {
	j.mutex.Lock()
	defer j.mutex.Unlock()
	j.forget()

	failures := map[netip.Addr]error{}
	for address, last := range j.attempts {
		if last.err != nil {
			failures[address] = last.err
		}
	}
	return failures
}
