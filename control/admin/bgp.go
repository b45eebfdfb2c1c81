package admin

import (
	"fmt"
	"net/netip"
	"time"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/loader"
)

// A BGPSession is how this node stands with one neighbour.
type BGPSession struct {
	// Neighbor is what the config calls it.
	Neighbor  string `json:"neighbor"`
	Interface string `json:"interface"`
	// Router and Local are the session's addresses, once they are known.
	Router netip.Addr `json:"router,omitzero"`
	Local  netip.Addr `json:"local,omitzero"`

	Established bool `json:"established"`
	// These are of an established session.
	Since           time.Time     `json:"since,omitzero"`
	RemoteAS        config.AS     `json:"remoteAS,omitempty"`
	HoldTime        time.Duration `json:"holdTimeNanoseconds,omitempty"`
	GracefulRestart bool          `json:"gracefulRestart,omitempty"`
	Announced       []netip.Addr  `json:"announced,omitempty"`

	// Drops counts the established sessions that have ended unasked.
	Drops uint64 `json:"drops"`
	// BFD is nil unless the config asks for it.
	BFD *loader.BFDSession `json:"bfd,omitempty"`
	// Problem is empty if all is well.
	Problem string `json:"problem,omitempty"`
	Remedy  string `json:"remedy,omitempty"`
}

// Name returns the router's address, or failing that what the config calls it.
func (s BGPSession) Name() string {
	if s.Router.IsValid() {
		return s.Router.String()
	}
	return s.Neighbor
}

// Warning returns the line for a session that has a Problem, or nil.
func (s BGPSession) Warning() error {
	if s.Problem == "" {
		return nil
	}
	return fmt.Errorf("BGP neighbour %s: %s: %s", s.Name(), s.Problem, s.Remedy)
}
