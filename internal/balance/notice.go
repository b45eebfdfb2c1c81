// Package balance decides how to even out a service's open connections: which backends new ones pass over, and
// which to close when an operator asks for that. It has no I/O and no clock.
package balance

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/xdplb/xdplb/control/printable"
	"github.com/xdplb/xdplb/loader/table"
)

const (
	// Heartbeat is how often a member sends a notice in any case.
	Heartbeat = 2 * time.Second
	// Pace is how often it does while its counts are acted on.
	Pace = 250 * time.Millisecond
	// noticeLifetime allows for two that are lost.
	noticeLifetime = 3*Heartbeat + time.Second
	// OrderLifetime is how long an order stands unless it is given again, so that none outlives its command for long.
	OrderLifetime = 3 * time.Second

	// A notice that goes beyond these is no sound member's.
	maxEntries, maxCount, maxTextSize = 64 * 128, 1 << 24, 300
)

// A Stamp is a time by one member's own clock, which outlasts its agents.
type Stamp time.Duration

// A Notice is what a member tells the others of its connections. It is a wire format: add fields, and change none.
type Notice struct {
	Member   table.MemberID `json:"member"`
	Instance table.Instance `json:"instance"`
	Stamp    Stamp          `json:"stamp"`
	Counts   []Count        `json:"counts,omitempty"`
	// Avoiding has the backends that its dataplane passes over on somebody's order.
	Avoiding []Target `json:"avoiding,omitempty"`
	// Failure is why it can't count its connections or, while an order stands, could not close them.
	Failure string `json:"failure,omitempty"`
	// Orders are those of the commands that run on its node.
	Orders []Order `json:"orders,omitempty"`
}

// A Target is one backend of one service.
type Target struct {
	Service table.ServiceID `json:"service"`
	Backend table.MemberID  `json:"backend"`
}

// A Count is a member's connections to one backend: its sockets or UDP flows if that is its own, and else its flows under NAT.
type Count struct {
	Target
	Open int `json:"open"`
	// Own counts those among them whose clients are on the same node, and so would come back to it.
	Own int `json:"own,omitempty"`
	// Closed counts all that its agent has closed on an order.
	Closed int `json:"closed,omitempty"`
}

// An Order is what `xdplb rebalance` or `xdplb drain --close` wants of the members at present.
type Order struct {
	// Command tells one run of a command from another.
	Command uint32    `json:"command"`
	Avoid   []Target  `json:"avoid,omitempty"`
	Close   []Closing `json:"close,omitempty"`
	// Release has the node that gives the order, if it is drained, let go of the VIPs that its flows keep there.
	Release bool `json:"release,omitempty"`
}

// A Closing tells one member to close some of the connections of one of its Counts.
type Closing struct {
	Target
	By table.Instance `json:"by"`
	// Basis is the stamp of the notice that had the count. See Ledger.Due.
	Basis Stamp `json:"basis"`
	Count int   `json:"count"`
	// WithOwn includes the connections of its own clients.
	WithOwn bool `json:"withOwn,omitempty"`
}

// Encode returns the notice as it is sent.
func (n Notice) Encode() []byte {
	body, err := json.Marshal(n)
	if err != nil {
		panic(err) // A Notice has no field that can fail to encode.
	}
	return body
}

// DecodeNotice returns a notice that is safe to compute with and to print. Its sender has the key, but may be
// broken or of another version.
func DecodeNotice(body []byte) (n Notice, err error) {
	if err := json.Unmarshal(body, &n); err != nil {
		return Notice{}, fmt.Errorf("a member sent malformed counts: %s", printable.Line(err.Error(), maxTextSize))
	}
	entries := len(n.Counts) + len(n.Avoiding)
	for _, order := range n.Orders {
		entries += 1 + len(order.Avoid) + len(order.Close)
	}
	absurd := func(c Count) bool { return min(c.Own, c.Closed, c.Open-c.Own) < 0 || c.Open > maxCount }
	if entries > maxEntries || slices.ContainsFunc(n.Counts, absurd) {
		return Notice{}, errors.New("a member sent counts that can't be true")
	}
	n.Failure = printable.Line(n.Failure, maxTextSize)
	return n, nil
}

func (n Notice) closings() (all []Closing) {
	for _, order := range n.Orders {
		all = append(all, order.Close...)
	}
	return all
}

func (n Notice) count(target Target) Count {
	if i := slices.IndexFunc(n.Counts, func(c Count) bool { return c.Target == target }); i >= 0 {
		return n.Counts[i]
	}
	return Count{Target: target}
}
