package admin

import (
	"fmt"
	"net/netip"

	"github.com/xdplb/xdplb/loader/table"
)

// Masters is what a client has learnt about one service's.
type Masters struct {
	Service table.ServiceID `json:"service"`
	// Known are the masters, and From the machines that have lately told of them.
	Known []netip.Addr `json:"known"`
	From  []netip.Addr `json:"from"`
	// Former are the config's peers that have left, and Strangers the machines that answer under another key.
	Former    []netip.Addr `json:"former,omitempty"`
	Strangers []netip.Addr `json:"strangers,omitempty"`
	// Problem is empty if all is well.
	Problem string `json:"problem,omitempty"`
	Remedy  string `json:"remedy,omitempty"`
}

// Summary is a short line for people, to go below the service's backends.
func (m Masters) Summary() string {
	if len(m.Known) == 0 {
		return fmt.Sprintf("Masters: none learnt: %s", m.Problem)
	}
	return fmt.Sprintf("Masters: %d learnt, %d answering", len(m.Known), len(m.From))
}

// Warning returns the line for a Problem, or nil. A client that has never learnt anything has none, since its peers may run no agent.
func (m Masters) Warning() error {
	if m.Problem == "" || len(m.Known) == 0 {
		return nil
	}
	return fmt.Errorf("the masters of %s: %s: %s", m.Service, m.Problem, m.Remedy)
}
