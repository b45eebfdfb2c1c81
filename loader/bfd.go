package loader

import (
	"cmp"
	"fmt"
	"math"
	"math/rand/v2"
	"net/netip"
	"slices"
	"time"

	"github.com/xdplb/xdplb/loader/table"
)

// MaxBFDSessions is how many routers the dataplane can answer.
const MaxBFDSessions = int(bpfBfdLimitMAX_BFD_SESSIONS)

// BFDEnds identify a BFD session. The addresses have no zone.
type BFDEnds struct {
	Router netip.Addr    `json:"router"`
	Local  netip.Addr    `json:"local"`
	Link   table.Ifindex `json:"link"`
}

// BFDSettings say how the dataplane answers a router.
type BFDSettings struct {
	// Interval is the shortest that it agrees to.
	Interval   time.Duration `json:"intervalNanoseconds"`
	Multiplier uint8         `json:"multiplier"`
	Multihop   bool          `json:"multihop"`
}

// A BFDState is this end's state of a session, as RFC 5880 names it.
type BFDState string

// The states.
const (
	BFDDown BFDState = "down"
	BFDInit BFDState = "init"
	BFDUp   BFDState = "up"
)

// A BFDSession is one router's session, and how it stands.
type BFDSession struct {
	BFDEnds
	BFDSettings
	State BFDState `json:"state"`
	// DetectionTime is how long the router takes to miss this node. It is zero unless the session is up.
	DetectionTime time.Duration `json:"detectionTimeNanoseconds"`
	// Answered counts the router's packets that were, and Rejected those that were invalid or came too fast.
	Answered uint64 `json:"answered"`
	Rejected uint64 `json:"rejected"`
	// Failures counts how often it has ceased to be up.
	Failures uint64 `json:"failures"`
}

// SetBFD makes these the only sessions. One that is there already, as from an earlier agent, goes on undisturbed.
// Only one goroutine may call it.
func (d *Dataplane) SetBFD(sessions map[BFDEnds]BFDSettings) error {
	present := map[BFDEnds]bpfBfdSession{}
	err := visitEntries(d.maps.Bfd, func(key bpfBfdKey, session bpfBfdSession) { present[key.ends()] = session })
	if err != nil {
		return fmt.Errorf("read the BFD sessions: %w", err)
	}
	for ends := range present {
		if _, stays := sessions[ends]; !stays {
			_ = d.maps.Bfd.Delete(ends.key()) // It can only be missing.
		}
	}

	for ends, settings := range sessions {
		session, found := present[ends]
		if found && session.settings() == settings {
			continue
		}
		if !found {
			session = newBFDSession()
		}
		session.Interval, session.Multiplier, session.Multihop = uint32(settings.Interval.Microseconds()), settings.Multiplier, settings.Multihop
		if err := d.maps.Bfd.Put(ends.key(), &session); err != nil {
			return fmt.Errorf("add a BFD session with %s: %w", ends.Router, err)
		}
	}
	return nil
}

func newBFDSession() bpfBfdSession {
	const firstSourcePort = 49152 // RFC 5881, 4
	return bpfBfdSession{
		Discriminator: 1 + rand.Uint32N(math.MaxUint32),
		SourcePort:    swapPort(firstSourcePort + rand.N[uint16](math.MaxUint16-firstSourcePort+1)),
		State:         uint8(bpfBfdStateBFD_DOWN),
	}
}

// BFD returns the sessions, in the order of their routers.
func (d *Dataplane) BFD() ([]BFDSession, error) {
	now, sessions := Now(), []BFDSession{}
	err := visitEntries(d.maps.Bfd, func(key bpfBfdKey, raw bpfBfdSession) { sessions = append(sessions, raw.decode(key, now)) })
	slices.SortFunc(sessions, func(a, b BFDSession) int { return cmp.Or(a.Router.Compare(b.Router), cmp.Compare(a.Link, b.Link)) })
	return sessions, err
}

func (raw bpfBfdSession) decode(key bpfBfdKey, now KernelTime) BFDSession {
	session := BFDSession{
		BFDEnds: key.ends(), BFDSettings: raw.settings(), State: BFDDown,
		Answered: raw.Answered, Rejected: raw.Rejected, Failures: raw.Failures,
	}
	// The programs find out that the router has fallen silent only when it speaks again.
	expired := now > KernelTime(raw.HeardAt+raw.DetectionTime)
	switch state := bpfBfdState(raw.State); {
	case state == bpfBfdStateBFD_UP && expired:
		session.Failures++
	case state == bpfBfdStateBFD_UP:
		session.State, session.DetectionTime = BFDUp, time.Duration(raw.Multiplier)*time.Duration(raw.DesiredTx)*time.Microsecond
	case state == bpfBfdStateBFD_INIT && !expired:
		session.State = BFDInit
	}
	return session
}

func (raw bpfBfdSession) settings() BFDSettings {
	return BFDSettings{Interval: time.Duration(raw.Interval) * time.Microsecond, Multiplier: raw.Multiplier, Multihop: raw.Multihop}
}

func (e BFDEnds) key() *bpfBfdKey {
	return &bpfBfdKey{Router: encodeAddress(e.Router), Local: encodeAddress(e.Local), Ifindex: uint32(e.Link)}
}

func (key bpfBfdKey) ends() BFDEnds {
	return BFDEnds{Router: key.Router.decode(), Local: key.Local.decode(), Link: table.Ifindex(key.Ifindex)}
}
