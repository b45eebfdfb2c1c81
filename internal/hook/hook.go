// Package hook makes one call of a notify hook: it runs the user's command, or posts to the user's URL.
package hook

import (
	"context"
	"errors"
	"fmt"
	"net/netip"

	"github.com/xdplb/xdplb/control/config"
)

// A State is this node's part in a VIP.
type State string

// The states.
const (
	Holder  State = "holder"
	Standby State = "standby"
)

// A Notice is what a hook is told. Its JSON is public: add fields, and change none.
type Notice struct {
	VIP   netip.Addr `json:"vip"`
	State State      `json:"state"`
	// Node is this node's own address on the VIP's interface. It is zero while that is missing.
	Node     netip.Addr `json:"node"`
	Hostname string     `json:"hostname"`
}

// maxShownOutput is how much of a failed hook's answer goes into the error.
const maxShownOutput = 160

// Call tells the hook, and returns once that has ended, its timeout has passed or ctx has ended.
func (h Host) Call(ctx context.Context, hook config.Notify, notice Notice) error {
	ctx, cancel := context.WithTimeout(ctx, hook.Timeout)
	defer cancel()

	call := h.run
	if hook.URL != "" {
		call = h.post
	}
	err := call(ctx, hook, notice)
	if err != nil && errors.Is(ctx.Err(), context.DeadlineExceeded) {
		return fmt.Errorf("it took longer than its `timeout` of %s", hook.Timeout)
	}
	return err
}
