package advertise

import (
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/xdplb/xdplb/internal/bgp"
	"github.com/xdplb/xdplb/loader"
)

// bfdPatience is how long BFD may be down beside an established session. A router sends one packet a second
// until it is up, and some begin only once BGP is.
const bfdPatience = 5 * time.Second

// A BFDResponder is the dataplane's part in BFD.
type BFDResponder interface {
	SetBFD(map[loader.BFDEnds]loader.BFDSettings) error
	BFD() ([]loader.BFDSession, error)
}

// bfdSessions keeps the dataplane answering the neighbours that have bfd, and no others.
type bfdSessions struct {
	dataplane BFDResponder
	// present are the dataplane's, as last read. They are nil until then.
	present []loader.BFDSession
}

func (b *bfdSessions) follow(neighbours []*neighbour) error {
	wanted, allLocated := map[loader.BFDEnds]loader.BFDSettings{}, true
	for _, n := range neighbours {
		status := n.status()
		allLocated = allLocated && status.Located
		if n.BFD.IsSet() && status.Ends.Router.IsValid() {
			wanted[loader.BFDEnds(status.Ends)] = loader.BFDSettings{Interval: n.BFD.Interval, Multiplier: n.BFD.Multiplier, Multihop: n.Multihop}
		}
	}
	if b.present != nil && len(b.present)+len(wanted) == 0 {
		return nil
	}

	present, err := b.dataplane.BFD()
	if err != nil {
		return err
	}
	b.present = present
	inForce := map[loader.BFDEnds]loader.BFDSettings{}
	for _, session := range present {
		inForce[session.BFDEnds] = session.BFDSettings
		// An earlier agent's session may be what keeps the routes, so it stays until it is known to be nobody's.
		if _, isWanted := wanted[session.BFDEnds]; !isWanted && !allLocated {
			wanted[session.BFDEnds] = session.BFDSettings
		}
	}
	if maps.Equal(wanted, inForce) {
		return nil
	}
	return b.dataplane.SetBFD(wanted)
}

// between returns the session with those ends, or one that is down.
func (b *bfdSessions) between(ends bgp.Ends) loader.BFDSession {
	if i := slices.IndexFunc(b.present, func(s loader.BFDSession) bool { return s.BFDEnds == loader.BFDEnds(ends) }); i >= 0 {
		return b.present[i]
	}
	return loader.BFDSession{State: loader.BFDDown}
}

// bfdProblem is for an established session.
func (n *neighbour) bfdProblem(now time.Time, status bgp.Status) bgp.Problem {
	switch {
	case !status.Terms.Graceful:
		return bgp.Problem{Cause: "it does not offer graceful restart, so the routes end with the agent", Remedy: "turn that on, as a helper, on the router"}
	case now.Sub(n.bfdLastUp) < bfdPatience || now.Sub(status.Since) < bfdPatience:
		return bgp.Problem{}
	case status.Ends.Link != n.Link:
		return bgp.Problem{Cause: fmt.Sprintf("its BFD does not arrive on %q, where the dataplane is", n.Interface), Remedy: "route it through there, or remove `bfd`"}
	default:
		return bgp.Problem{
			Cause:  "BFD is down, so it would be slow to notice this node's death",
			Remedy: "turn on BFD for this neighbour on the router, active and without authentication, or remove `bfd`",
		}
	}
}
